"""ESP-Table (Lin, Lam and Fern, 2021): a table of GVFs, and a table that combines them."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from espjax import ops
from espjax.agents.esp import check_features, features_of
from espjax.agents.tabular import TableState, Tabular, report, state_indices
from espjax.settings import setting
from espjax.types import Info, Scalar, Spec, Transition


class ESPTable(Tabular):
    """Q(s, a) = Σ_i C_i(Q_F(s, a)_i), where C_i interpolates a table over quantised GVFs.

    One table over all features at once would be empty between the GVFs of any two actions,
    which is where an explanation looks. `initial_value` and `initial_table` are of GVFs.

    It has no target tables. Keep `resolution` near the smallest GVFs that matter, and
    `gvf_discount` equal to `discount` unless the features have their own.
    """

    uses_features: ClassVar[bool] = True
    explains: ClassVar[bool] = True
    gvf_epsilon: ClassVar[float] = 0.0

    gvf_discount: Scalar = setting(
        0.99, "The discount of GVFs, for features without one of their own.", low=0, high=1
    )
    combiner_learning_rate: Scalar = setting(0.3, "The combiner's learning rate.", low=0, high=1)
    resolution: Scalar = setting(
        1.0, "The combiner's table has a level at 0, at ± this, and at its doublings.", above=0
    )
    levels: int = setting(
        12,
        "Levels of the combiner's table on each side of 0; it is flat beyond.",
        static=True,
        low=1,
        high=64,
    )

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> TableState:
        state = super().init(key, spec)
        combiner = self._as_declared(spec, jnp.zeros((len(spec.features), 2 * self.levels + 1)))
        return state.replace(params=state.params | {"combiner": combiner})

    def gvfs(
        self, state: TableState, observation: jax.Array, action: jax.Array | None = None
    ) -> jax.Array:
        """The GVFs of every action [..., actions, features], or of one [..., features]."""
        if action is None:
            return state.params["table"][state_indices(state.spec, observation)]
        return self.lookup(state, observation, action)

    def combiner_layers(self, state: TableState) -> list[tuple[jax.Array, jax.Array]]:
        """The combiner as a ReLU network, which has exact integrated gradients.

        Each level has a unit that turns on away from zero and adds the change in slope there.
        """
        table, middle = state.params["combiner"], self.levels
        distances = self._levels()[middle:]
        sides = jnp.stack([table[:, middle:], table[:, middle::-1]], axis=1)  # outwards from 0
        bends = jnp.diff(jnp.diff(sides) / jnp.diff(distances), prepend=0, append=0)
        signs = jnp.repeat(jnp.array([[1.0, -1.0]]), len(distances), axis=1)
        hidden = jnp.kron(jnp.eye(len(table)), signs), -jnp.tile(distances, 2 * len(table))
        return [hidden, (bends.reshape(-1, 1), table[:, middle].sum(keepdims=True))]

    @ops.in_32_bits
    def update(self, state: TableState, batch: Transition) -> tuple[TableState, Info]:
        """Move the GVFs towards F + γ Q_F(s', a'), and the combiner towards r + β Q(s', a')."""
        next_q = self.q_values(state, batch.next_observation, batch.next_mask)
        next_gvfs = self.lookup(state, batch.next_observation, next_q.argmax(axis=-1))
        discounts = self.gvf_discounts(state.spec, batch)
        gvfs = self.lookup(state, batch.observation, batch.action)
        errors = ops.gvf_target(features_of(batch), discounts, batch.terminated, next_gvfs) - gvfs
        target = ops.td_target(batch.reward, self.discount, batch.terminated, next_q.max(axis=-1))

        q = self.combine(state, gvfs)
        gvf_loss = report(batch, q, jnp.sqrt(jnp.mean(errors**2, axis=-1)))["loss"]
        info = report(batch, q, target - q) | {"gvf_loss": gvf_loss}
        moved = self.move(state, batch, errors)
        # Fitted where the GVFs now stand, or C would take the blame for their lag.
        gvfs = self.lookup(moved, batch.observation, batch.action)
        return self._fit(moved, gvfs, target, batch.weight), info

    def gvf_discounts(self, spec: Spec, steps: Transition | None = None) -> jax.Array:
        """The discount of each feature: [features], or [..., features] for these steps."""
        return spec.gvf_discounts(self.gvf_discount, steps)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_features(self, spec)

    def table_shape(self, spec: Spec) -> tuple[int, ...]:
        return *super().table_shape(spec), len(spec.features)

    def combine(self, state: TableState, entries: jax.Array) -> jax.Array:
        return jnp.sum(self._shares(entries) * state.params["combiner"], axis=(-2, -1))

    def _fit(
        self, state: TableState, gvfs: jax.Array, target: jax.Array, weight: jax.Array | None
    ) -> TableState:
        """Spread each error over the levels that gave it. A level takes at most a mean error."""
        table = state.params["combiner"]
        errors = (target - self.combine(state, gvfs)).reshape(-1, 1, 1)
        shares = self._shares(gvfs).reshape(-1, *table.shape)
        shares = shares if weight is None else shares * weight.reshape(-1, 1, 1)
        step = jnp.sum(shares * errors, axis=0) / jnp.maximum(shares.sum(axis=0), 1)
        rate = self.combiner_learning_rate * self.rate_fraction(state) / len(table)
        moved = self._as_declared(state.spec, table + rate * step)
        return state.replace(params=state.params | {"combiner": moved})

    def _as_declared(self, spec: Spec, table: jax.Array) -> jax.Array:
        """A feature's row is a line if it declares its weight, and monotone if its sign."""
        for row, feature in enumerate(spec.features):
            if feature.weight is not None:
                table = table.at[row].set(feature.weight * self._levels())
            elif feature.sign:
                rising = feature.sign * table[row]
                between = jax.lax.cummax(rising) + jax.lax.cummin(rising, reverse=True)
                table = table.at[row].set(feature.sign * between / 2)
        return table

    def _levels(self) -> jax.Array:
        positive = self.resolution * jnp.array([2.0**level for level in range(self.levels)])
        return jnp.concatenate([-positive[::-1], jnp.zeros(1), positive])

    def _shares(self, gvfs: jax.Array) -> jax.Array:
        """How much of each GVF goes to each level: [..., features, levels]."""
        levels = self._levels()
        passed = jnp.clip((gvfs[..., None] - levels[:-1]) / jnp.diff(levels), 0, 1)
        return -jnp.diff(passed, prepend=1, append=0)
