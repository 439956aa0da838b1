"""Telling a time limit from the end of the task, in code written for any version of gymnax.

Before gymnax 1, `is_terminal` and the flag that `step_env` returns included the time limit, and
many people still write the flag that way. Only `max_steps_in_episode` is treated as a time limit.
A horizon under any other name counts as a rule of the task.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment, EnvParams

from espjax.envs.adapter import trees
from espjax.envs.wrapping import defines, is_built_in, rebuilt
from espjax.settings import LARGEST_INT
from espjax.types import PyTree

BRIEF_EPISODE = 10_000  # steps that an evaluation always allows, unless it is told otherwise
_LIMIT = "max_steps_in_episode"
_PLACEHOLDER = EnvParams.max_steps_in_episode  # one step, the default in gymnax's base class


@dataclasses.dataclass(frozen=True)
class TimeLimit:
    """How an environment that keeps gymnax's `step` applies its time limit."""

    counted: bool  # its `is_truncated` says when the limit is reached
    in_flag: bool  # the flag of its `step_env` may be set by the limit too
    ignores_placeholder: bool  # it ends episodes itself, and only inherits a limit of one step

    @classmethod
    def of(
        cls, env: Any, key: jax.Array, state: PyTree, action: Any, params: PyTree
    ) -> "TimeLimit":
        """Find this out by tracing `step_env` with these arguments."""
        has_limit, own_rule = hasattr(params, _LIMIT), defines(env, "is_truncated")
        has_clock = has_limit and hasattr(state, "time")
        if is_built_in(env):
            return cls(own_rule or has_clock, has_limit and _is_old(env), False)

        def flag(key: jax.Array, state: PyTree, action: Any, params: PyTree = params) -> jax.Array:
            return jnp.asarray(modernized(env).step_env(key, state, action, params)[3])

        flag_under = functools.partial(flag, key, state, action)
        in_flag = has_limit and _may_include_limit(env, params, flag_under)
        inherited = has_clock and not own_rule and _inherits_limit(params)
        arrays = jax.tree.map(jnp.asarray, (key, state, action))
        return cls(own_rule or has_clock, in_flag, inherited and trees.depends_on(flag, *arrays))

    def flags(
        self,
        env: Any,
        flag: jax.Array,
        state: PyTree,
        params: PyTree,
        flag_under: Callable[[PyTree], jax.Array],  # the same step's flag, under other parameters
    ) -> tuple[jax.Array, jax.Array]:
        """Terminated and truncated, given the flag and the state that `step_env` returned."""
        truncated = env.is_truncated(state, params) if self.counted else jnp.bool_(False)
        if self.ignores_placeholder:
            truncated &= params.max_steps_in_episode != _PLACEHOLDER
        if not self.in_flag:
            return flag, truncated
        if _is_old(env):
            at_limit = env.is_terminal(state, params)
            ends_anyway = env.is_terminal(state, _with_limit(params, LARGEST_INT))
        else:
            ends_anyway = flag_under(_with_later_limit(params))
            at_limit = ~ends_anyway
        if not self.counted:
            truncated = flag & at_limit
        return flag & (jnp.logical_not(truncated) | ends_anyway), truncated


def modernized(env: Any) -> Any:
    """`env`, with the `is_terminated` that gymnax's `discount` now calls."""
    return rebuilt(env, is_terminated=env.is_terminal) if _is_old(env) else env


def declared(params: PyTree) -> Any:
    """The time limit, or the largest integer if there is none or only gymnax's placeholder."""
    limit = getattr(params, _LIMIT, LARGEST_INT)
    if not _inherits_limit(params):
        return limit
    return limit + (limit == _PLACEHOLDER) * (LARGEST_INT - _PLACEHOLDER)


def is_regular(env: Any, state: PyTree) -> bool:
    """Whether episodes are truncated at `max_steps_in_episode` and at no other time."""
    own = defines(env, "is_truncated") or defines(env, "step")
    return isinstance(env, Environment) and hasattr(state, "time") and not own


def _may_include_limit(env: Any, params: PyTree, flag_under: Callable[[PyTree], jax.Array]) -> bool:
    """Whether the flag may depend on the limit, and can be computed again under a later one."""
    if not (dataclasses.is_dataclass(params) or isinstance(params, tuple)):
        return False
    if _is_old(env):
        return True
    if isinstance(getattr(params, _LIMIT), jax.Array):
        return trees.depends_on(lambda n: flag_under(_with_limit(params, n)), jnp.int32(0))

    # A static limit cannot be followed through a trace, and it may size the state's arrays.
    def start(params: PyTree) -> PyTree:
        return jax.eval_shape(lambda: jax.tree.leaves(env.reset_env(jax.random.key(0), params)))

    return trees.same_shapes(start(params), start(_with_later_limit(params)))


def _with_later_limit(params: PyTree) -> PyTree:
    limit, far = getattr(params, _LIMIT), LARGEST_INT // 2  # which leaves room to add to it
    # A static limit may size a temporary array, so it only doubles.
    later = jnp.int32(far) if isinstance(limit, jax.Array) else min(2 * limit, far)
    return _with_limit(params, later)


def _with_limit(params: Any, limit: Any) -> PyTree:
    if isinstance(params, tuple):
        return params._replace(**{_LIMIT: limit})  # type: ignore[attr-defined]
    return dataclasses.replace(params, **{_LIMIT: limit})


def _is_old(env: Any) -> bool:
    """Whether it was written for gymnax 0.0.9, whose `is_terminal` includes the time limit."""
    return defines(env, "is_terminal") and not defines(env, "is_terminated")


def _inherits_limit(params: PyTree) -> bool:
    """Whether only gymnax's base class declares the limit."""
    owners = (kind for kind in type(params).__mro__ if _LIMIT in inspect.get_annotations(kind))
    return next(owners, None) is EnvParams
