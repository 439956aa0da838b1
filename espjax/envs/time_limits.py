"""Telling a time limit from the end of a task, in code for any version of gymnax.

Before gymnax 1, an environment ended its own episodes: `is_terminal` and the flag of `step_env`
included the limit, under whatever name, and people still write the flag so. Only
`max_steps_in_episode` is known to be a limit. Any other horizon counts as a rule of the task.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment, EnvParams

from espjax.envs.wrapping import defines, is_built_in, rebuilt
from espjax.settings import LARGEST_INT
from espjax.types import PyTree

BRIEF_EPISODE = 10_000  # steps that an evaluation always allows, unless it is told otherwise
_LIMIT = "max_steps_in_episode"


def modernized(env: Any) -> Any:
    """`env`, with the `is_terminated` that gymnax's `discount` now calls."""
    return rebuilt(env, is_terminated=env.is_terminal) if _is_old(env) else env


def flags(
    env: Any,
    flag: jax.Array,
    state: PyTree,
    action: Any,
    params: PyTree,
    flag_under: Callable[[PyTree], jax.Array],  # the same step's flag, under other parameters
) -> tuple[jax.Array, jax.Array]:
    """Terminated and truncated, given the flag and the state that `step_env` returned."""
    limited, truncated = hasattr(params, _LIMIT), jnp.bool_(False)
    natural = _without_limit(env, flag, state, params, flag_under) if limited else flag
    if defines(env, "is_truncated"):
        truncated = env.is_truncated(state, params)
    elif limited and hasattr(state, "time"):
        truncated = env.is_truncated(state, params)
        if _inherits_limit(params) and _ends_by_itself(env, state, action, params):
            truncated &= params.max_steps_in_episode != EnvParams.max_steps_in_episode
    elif natural is not flag:
        truncated = flag & (env.is_terminal(state, params) if _is_old(env) else ~natural)
    return flag if natural is flag else flag & (jnp.logical_not(truncated) | natural), truncated


def declared(params: PyTree) -> Any:
    """The time limit, or the largest integer where there is none but gymnax's placeholder."""
    limit = getattr(params, _LIMIT, LARGEST_INT)
    if not _inherits_limit(params):
        return limit
    return limit + (limit == EnvParams.max_steps_in_episode) * (LARGEST_INT - 1)


def is_regular(env: Any, state: PyTree) -> bool:
    """Whether episodes are truncated at `max_steps_in_episode` and at no other time."""
    own = defines(env, "is_truncated") or defines(env, "step")
    return isinstance(env, Environment) and hasattr(state, "time") and not own


def varies(fn: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """Whether the result can depend on the arguments, of which only the shapes are read."""
    pairs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), arguments)
    try:
        jax.eval_shape(jax.vmap(fn, out_axes=None), *pairs)
    except ValueError:  # `vmap` refuses `out_axes=None` for what depends on them
        return True
    return False


def _without_limit(
    env: Any, flag: jax.Array, state: PyTree, params: PyTree, flag_under: Callable
) -> jax.Array:
    """Whether the task would have ended had there been no limit. `flag`, if that is the same."""

    def limited_to(limit: Any) -> PyTree:
        return dataclasses.replace(params, **{_LIMIT: limit})

    if _is_old(env):
        return env.is_terminal(state, limited_to(LARGEST_INT))
    with contextlib.suppress(TypeError):  # the limit sizes an array, so it cannot be lifted
        if not is_built_in(env) and varies(lambda n: flag_under(limited_to(n)), jnp.int32(0)):
            return flag_under(limited_to(jnp.int32(LARGEST_INT // 2)))  # with room to add to it
    return flag


def _is_old(env: Any) -> bool:
    return defines(env, "is_terminal") and not defines(env, "is_terminated")


def _inherits_limit(params: PyTree) -> bool:
    """Whether the limit is only the base class's field, whose default is a single step."""
    owners = (kind for kind in type(params).__mro__ if _LIMIT in inspect.get_annotations(kind))
    return next(owners, None) is EnvParams


def _ends_by_itself(env: Any, state: PyTree, action: Any, params: PyTree) -> bool:
    def flag(key: jax.Array, state: PyTree, action: jax.Array) -> jax.Array:
        return env.step_env(key, state, action, params)[3]

    return not is_built_in(env) and varies(flag, jax.random.key(0), state, jnp.asarray(action))
