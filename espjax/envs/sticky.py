"""Sticky actions (Machado et al., 2018), which MinAtar has and gymnax's port of it lacks."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from espjax.envs.traits import KeepsTraits
from espjax.types import PyTree


class StickyState(NamedTuple):
    env_state: PyTree
    last_action: jax.Array  # [], as the game took it; an episode starts with 0, which does nothing


class StickyActions(KeepsTraits):
    """With this chance the game repeats its last action, whatever the agent chose."""

    def __init__(self, env: Any, chance: float) -> None:
        super().__init__(env)
        self.chance = chance

    def reset(self, key: jax.Array, params: PyTree = None) -> tuple[PyTree, StickyState]:
        observation, state = self._env.reset(key, params)
        return observation, StickyState(state, jnp.int32(0))

    def step(
        self, key: jax.Array, state: StickyState, action: jax.Array, params: PyTree = None
    ) -> tuple:
        own_key, key = jax.random.split(key)
        action = jnp.where(jax.random.uniform(own_key) < self.chance, state.last_action, action)
        observation, inner, reward, terminated, truncated, info = self._env.step(
            key, state.env_state, action, params
        )
        moved = StickyState(inner, jnp.where(terminated | truncated, 0, action))
        return observation, moved, reward, terminated, truncated, info


@functools.cache  # environments compare by identity, so a second would compile everything again
def joined(env: Any, chance: float) -> Any:
    """`env` with sticky actions, or unchanged if their chance is 0."""
    return StickyActions(env, chance) if chance else env


def parted(env: Any) -> tuple[Any, float]:
    """The environment without sticky actions, and their chance. The inverse of `joined`."""
    return (env._env, env.chance) if isinstance(env, StickyActions) else (env, 0.0)
