"""Acting on Q-values."""

from typing import Any

import jax
import jax.numpy as jnp

from espjax import ops
from espjax.agents.base import UNPLANNED, Agent
from espjax.errors import InputError
from espjax.settings import setting
from espjax.types import Scalar, Spec

_USUAL_UPDATES = 10_000


class ValueBased(Agent):
    """An agent whose policy follows from `q_values`. A subclass adds `init` and `update`."""

    exploration: str = setting(
        "epsilon_greedy",
        "How to explore: by random actions, or by a softmax of Q.",
        choices=("epsilon_greedy", "boltzmann"),
    )
    exploration_fraction: Scalar = setting(
        0.2, "The share of training over which exploration falls to its last level.", low=0
    )
    epsilon_start: Scalar = setting(
        1.0, "ε, the chance of a random action, at the start.", low=0, high=1
    )
    epsilon_end: Scalar = setting(
        0.05, "ε, the chance of a random action, at the end.", low=0, high=1
    )
    temperature_start: Scalar = setting(1.0, "Boltzmann exploration's first temperature.", above=0)
    temperature_end: Scalar = setting(0.05, "Boltzmann exploration's last temperature.", above=0)

    def q_values(
        self, state: Any, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        """The value of each action, -inf for an illegal one: [..., actions]."""
        raise NotImplementedError

    def act(
        self, state: Any, key: jax.Array, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        choose = ops.boltzmann if self.exploration == "boltzmann" else ops.epsilon_greedy
        values = self.q_values(state, observation, mask)
        return choose(ops.fast_key(key), values, self.exploration_level(state))

    def chances(self, state: Any, values: jax.Array) -> jax.Array:
        """How likely `act` is to take each action.

        Args:
            values: [..., actions], their Q-values.
        """
        if self.exploration == "boltzmann":
            return jax.nn.softmax(values / self.exploration_level(state))
        return ops.epsilon_chances(values, self.exploration_level(state))

    def exploration_level(self, state: Any) -> jax.Array:
        """ε or the temperature, as far as it has fallen."""
        start, end = {
            "epsilon_greedy": (self.epsilon_start, self.epsilon_end),
            "boltzmann": (self.temperature_start, self.temperature_end),
        }[self.exploration]
        planned = jnp.where(
            state.planned_updates == UNPLANNED, _USUAL_UPDATES, state.planned_updates
        )
        return ops.linear_schedule(start, end, state.updates / planned, self.exploration_fraction)

    def greedy(
        self, state: Any, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        return ops.best(self.q_values(state, observation, mask))

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if not spec.discrete:
            raise InputError(
                f"{type(self).__name__} compares the values of discrete actions, but this "
                "environment's actions are continuous; use ppo, sac or trpo."
            )
