"""Gymnax wrappers that add to the reward. The original stays in `info["true_reward"]`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from espjax.envs.traits import KeepsTraits, traits_of
from espjax.errors import InputError
from espjax.settings import Rule
from espjax.types import PyTree, Scalar, Transition


class ShapedState(NamedTuple):
    env_state: PyTree
    observation: PyTree  # the latest one, kept because gymnax does not pass it to `step`


class ShapedReward(KeepsTraits):
    """Adds a bonus to every reward. Such a bonus can change which policy is best.

    Args:
        env: a gymnax environment.
        bonus: takes one `Transition`, with observations as `env` gives them, and gives a number.
    """

    def __init__(self, env: Any, bonus: Callable[[Transition], Scalar]) -> None:
        super().__init__(env)
        self.bonus = bonus

    def reset(self, key: jax.Array, params: PyTree = None) -> tuple[PyTree, ShapedState]:
        observation, state = self._env.reset(key, params)
        return observation, ShapedState(state, observation)

    def step(
        self, key: jax.Array, state: ShapedState, action: jax.Array, params: PyTree = None
    ) -> tuple:
        observation, inner, reward, terminated, truncated, info = self._env.step(
            key, state.env_state, action, params
        )
        out_of_time = jnp.logical_and(truncated, traits_of(self).finite_horizon)
        ended = jnp.logical_or(terminated, out_of_time)
        cut = jnp.logical_and(truncated, ~ended)
        step = Transition(state.observation, action, reward, info["final_observation"], ended, cut)
        bonus = jnp.asarray(self.bonus(step))
        if bonus.size != 1:
            raise InputError(f"A step's bonus has shape {bonus.shape}; return one number.")
        shaped, info = reward + bonus.reshape(()), {"true_reward": reward} | info
        return observation, ShapedState(inner, observation), shaped, terminated, truncated, info


class PotentialShaping(ShapedReward):
    """Adds γ Φ(s') - Φ(s), which leaves the best policy as it was (Ng et al., 1999).

    Φ is 0 after a termination, but not after a time limit.

    Args:
        env: a gymnax environment.
        potential: Φ, of one observation.
        discount: γ. An agent with another discount is refused.
    """

    def __init__(self, env: Any, potential: Callable[[PyTree], Scalar], discount: float) -> None:
        self.shaping_discount = discount = Rule(float, low=0, high=1).read("discount", discount)

        def difference(step: Transition) -> Scalar:
            # Values bootstrap across a time limit, so there the potential has to stay.
            after = jnp.where(step.terminated, 0.0, potential(step.next_observation))
            return discount * after - potential(step.observation)

        super().__init__(env, difference)
