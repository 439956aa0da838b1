"""Environments: the gymnax adapter, feature sets, and environments of our own."""

from espjax.envs import features, loading  # noqa: F401  # before anything imports gymnax
from espjax.envs.adapter import Env, EnvBatch
from espjax.envs.registry import make, names

__all__ = ["Env", "EnvBatch", "features", "make", "names"]
