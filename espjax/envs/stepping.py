"""One step of a gymnax environment, keeping the final state that gymnax's own reset discards."""

import copy
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment

from espjax.ops.batches import across_runs
from espjax.settings import LARGEST_INT
from espjax.types import PyTree


def innermost(env: Any) -> Any:
    """The environment inside any gymnax wrappers."""
    return innermost(env._env) if "_env" in vars(env) else env


def innermost_state(env: Any, state: PyTree) -> PyTree:
    """Its state. A wrapper that has a state of its own keeps the inner one as `env_state`."""
    while "_env" in vars(env):
        env, state = env._env, getattr(state, "env_state", state)
    return state


@functools.lru_cache(maxsize=64)
def keeping_final_state(env: Any) -> Any:
    """`env` with its wrappers as they were, but whose `step` adds `info["final_state"]`."""
    if "_env" not in vars(env):
        return _Core(env)
    wrapper = object.__new__(type(env))  # `copy` would trip over a wrapper's `__getattr__`
    vars(wrapper).update(vars(env), _env=keeping_final_state(env._env))
    return wrapper


class _Core:
    def __init__(self, env: Any) -> None:
        defines = functools.partial(_defines, env)
        self.own_step = defines("step")
        # Before gymnax 1, `is_terminal` and the flag of `step_env` included the time limit.
        self.old_style = defines("is_terminal") and not defines("is_terminated")
        self.env = copy.copy(env) if self.old_style else env
        if self.old_style:
            self.env.is_terminated = self.env.is_terminal
        self.fresh = jax.jit(lambda key, params: list(self.env.reset_env(key, params)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> tuple:
        step_key, reset_key = jax.random.split(key)
        if self.own_step:
            *result, info = self.env.step(key, state, action, params)
            if _defines(self.env, "step_env"):  # with the key that gymnax's `step` would give it
                info = info | {"final_state": self.env.step_env(step_key, state, action, params)[1]}
            return *result, info

        *final, reward, terminated, info = self.env.step_env(step_key, state, action, params)
        terminated = jnp.asarray(terminated, bool)
        truncated = self.env.is_truncated(final[1], params)
        if self.old_style:
            unlimited = dataclasses.replace(params, max_steps_in_episode=LARGEST_INT)
            terminated &= ~truncated | self.env.is_terminal(final[1], unlimited)
        done = terminated | truncated

        def restarted(fresh: list[PyTree]) -> list[PyTree]:
            return jax.tree.map(lambda a, b: jnp.where(done, a, b).astype(b.dtype), fresh, final)

        def if_needed() -> list[PyTree]:
            """Most steps end no episode in the whole batch, and then a CPU resets nothing."""
            needed = across_runs(jnp.any, done)
            return jax.lax.cond(needed, lambda: restarted(draw()), lambda: final)

        final, draw = jax.tree.map(jnp.asarray, final), lambda: self.fresh(reset_key, params)
        always = functools.partial(restarted, draw())  # drawn out here, where it can be hoisted
        observation, state = jax.lax.platform_dependent(cpu=if_needed, default=always)
        info = info | {"final_observation": final[0], "final_state": final[1]}
        return observation, state, reward, terminated, truncated, info


def _defines(env: Any, method: str) -> bool:
    return getattr(type(env), method, None) not in (None, getattr(Environment, method))


def keeps_time_limit(env: Any) -> bool:
    """Whether episodes are truncated at `max_steps_in_episode` and at no other time."""
    return isinstance(env, Environment) and not (
        _defines(env, "is_truncated") or _defines(env, "step")
    )
