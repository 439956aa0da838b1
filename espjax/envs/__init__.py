"""Environments: the gymnax adapter, feature sets, other suites, and environments of our own."""

from espjax.envs import features, loading, suites  # noqa: F401  # before anything imports gymnax
from espjax.envs.adapter import Env, EnvBatch
from espjax.envs.registry import is_known, make, names

__all__ = ["Env", "EnvBatch", "features", "is_known", "make", "names", "suites"]
