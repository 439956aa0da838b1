"""Environments: the gymnax adapter, feature sets, other suites, and environments of our own."""

import importlib
from types import ModuleType

from espjax.envs import features, loading, suites  # noqa: F401  # `loading` must import gymnax first
from espjax.envs.adapter.env import Env, EnvBatch
from espjax.envs.registry import is_known, make, names

__all__ = ["Env", "EnvBatch", "features", "is_known", "make", "names", "suites"]


def __getattr__(name: str) -> ModuleType:
    """Our own environments are imported when they are first used."""
    if name in ("grid_map", "grid_world", "lunar_lander", "tug_of_war"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
