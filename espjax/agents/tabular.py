"""Agents that keep a value for every state and action: Q-learning, Sarsa and Monte Carlo."""

import dataclasses
import math
from typing import Any, ClassVar

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from espjax import ops, settings
from espjax._jax.keys import as_threefry
from espjax.agents.base import AgentState, BatchKind, over_batch
from espjax.agents.value_based import ValueBased
from espjax.errors import InputError
from espjax.settings import setting
from espjax.types import Info, Scalar, Spec, Transition


@dataclasses.dataclass(frozen=True)
class _TableRule(settings.Rule):
    """Any array, as a flat tuple of numbers: that hashes, and a run folder stores it as data."""

    def read(self, path: str, value: Any) -> tuple[float, ...] | None:
        flat = value if value is None or isinstance(value, str) else np.ravel(np.array(value, "O"))
        numbers = super().read(path, flat)
        return None if numbers is None else tuple(numbers.tolist())


_TABLE = _TableRule(
    np.ndarray,
    "First values for each state, or each state and action, added to agent.initial_value.",
    optional=True,
)


class TableState(AgentState):
    """`params["table"]` is [states, actions, ...]; `optimizer_state` counts its visits."""

    key: jax.Array  # for Sarsa's next actions, folded with the update's number


class Tabular(ValueBased):
    """Q(s, a) += α (target - Q(s, a)). A variant gives the `target`.

    With prioritised replay, importance weights are scaled by the batch's largest. In a small batch
    they correct too little, and values in a random environment are biased.
    """

    learning_rate: Scalar = setting(0.3, "The learning rate at the start.", low=0, high=1)
    averaging: bool = setting(False, "An entry's Nth visit has a learning rate of at least 1/N.")
    initial_value: Scalar = setting(0.0, "The first value of every entry of the table.")
    initial_table: tuple[float, ...] | None = flax.struct.field(
        pytree_node=False, default=None, metadata={"rule": _TABLE}
    )

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> TableState:
        self.validate(spec)
        shape = self.table_shape(spec)
        table = jnp.full(shape, self.initial_value, jnp.float32)
        if self.initial_table is not None:
            table += np.array(self.initial_table, np.float32).reshape(self._given_shape(spec))
        key = as_threefry(key)
        return TableState.start(spec, {"table": table}, jnp.zeros(shape[:2]), key=key)

    def q_values(
        self, state: TableState, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        def values(batch: jax.Array, legal: jax.Array | None) -> jax.Array:
            q = self.combine(state, state.params["table"][state_indices(state.spec, batch)])
            return q if legal is None else jnp.where(legal, q, -jnp.inf)

        return over_batch(values, state.spec, observation, mask)

    @ops.in_32_bits
    def update(self, state: TableState, batch: Transition) -> tuple[TableState, Info]:
        """One step on transitions with any leading axes, which `info["td_error"]` keeps."""
        q = self.lookup(state, batch.observation, batch.action)
        error = self.target(state, batch) - q
        return self.move(state, batch, error), report(batch, q, error)

    def target(self, state: TableState, batch: Transition) -> jax.Array:
        """What the entry of each transition moves towards."""
        raise NotImplementedError

    def table_shape(self, spec: Spec) -> tuple[int, ...]:
        return spec.num_states, spec.num_actions

    def combine(self, state: TableState, entries: jax.Array) -> jax.Array:
        """Q from the table.

        Args:
            entries: [...], with a last axis of features in a table of GVFs.
        """
        return entries

    def lookup(self, state: TableState, observation: jax.Array, action: jax.Array) -> jax.Array:
        """The entries of these observations and actions: [...]."""
        return state.params["table"][state_indices(state.spec, observation), action]

    def move(self, state: TableState, batch: Transition, errors: jax.Array) -> TableState:
        """Move the entries that the batch visited along their errors, and count the update.

        Args:
            errors: each transition's target minus its entry.
        """
        table, visits = state.params["table"], state.optimizer_state
        entries = state_indices(state.spec, batch.observation) * table.shape[1] + batch.action
        moved, counted = ops.table_step(
            table.reshape(-1, *table.shape[2:]),
            visits.ravel(),
            entries.ravel(),
            errors.reshape(-1, *table.shape[2:]).astype(table.dtype),
            self.learning_rate * self.rate_fraction(state),
            None if batch.weight is None else batch.weight.ravel(),
            self.averaging,
        )
        return state.replace(
            params=state.params | {"table": moved.reshape(table.shape)},
            optimizer_state=counted.reshape(visits.shape),
            updates=state.updates + 1,
        )

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if not spec.num_states or spec.state_index is None:
            raise InputError(
                f"{type(self).__name__} keeps a table of states, but this environment's are not "
                f"discrete; use {'esp_dqn' if self.uses_features else 'dqn'}, or an environment "
                "that has num_states and state_index, such as GridWorld-v0."
            )
        if self.initial_table is not None:
            self._given_shape(spec)

    def _given_shape(self, spec: Spec) -> tuple[int, ...]:
        """The shape in which `initial_table` broadcasts over the table."""
        shape, size = self.table_shape(spec), np.size(self.initial_table)  # type: ignore[arg-type]
        for given in (shape, (shape[0], 1, *shape[2:])):
            if math.prod(given) == size:
                return given
        raise InputError(
            f"agent.initial_table has {size} numbers; give an array of shape {shape}, or "
            f"{(shape[0], *shape[2:])} for all actions alike."
        )


class QLearning(Tabular):
    """Q-learning: it learns the greedy policy's values, whichever policy acted."""

    def target(self, state: TableState, batch: Transition) -> jax.Array:
        """r + γ max Q(s', ·)."""
        best = self.q_values(state, batch.next_observation, batch.next_mask).max(axis=-1)
        return ops.td_target(batch.reward, self.discount, batch.terminated, best)


class Sarsa(Tabular):
    """Sarsa: it learns the values of the policy that it follows, exploration included."""

    def target(self, state: TableState, batch: Transition) -> jax.Array:
        """r + γ Q(s', a'). A rollout [time, environments] holds most a'; the others are drawn."""
        key = jax.random.fold_in(ops.fast_key(state.key), state.updates)
        action = self.act(state, key, batch.next_observation, batch.next_mask)
        if batch.reward.ndim == 2:
            action = ops.next_actions(batch.action, batch.done, action)
        value = self.lookup(state, batch.next_observation, action)
        return ops.td_target(batch.reward, self.discount, batch.terminated, value)


class MonteCarlo(Tabular):
    """Every-visit Monte-Carlo control, on whole episodes [time, environments]."""

    batches: ClassVar[tuple[BatchKind, ...]] = ("episodes",)

    learning_rate: Scalar = setting(0.01, "The learning rate at the start.", low=0, high=1)
    averaging: bool = setting(True, "An entry's Nth visit has a learning rate of at least 1/N.")

    def target(self, state: TableState, batch: Transition) -> jax.Array:
        """The return to the end of the episode, even where a time limit ended it."""
        chex.assert_rank(batch.reward, 2)
        return ops.discounted_sums(batch.reward, self.discount, batch.done)


def state_indices(spec: Spec, observation: jax.Array) -> jax.Array:
    assert spec.state_index is not None
    index = jax.vmap(spec.state_index)
    return over_batch(lambda batch, _: index(batch), spec, observation)


def report(batch: Transition, q: jax.Array, error: jax.Array) -> Info:
    loss = ops.td_loss(error.ravel(), None if batch.weight is None else batch.weight.ravel())
    return {"loss": loss, "q_value": q.mean(), "td_error": error}
