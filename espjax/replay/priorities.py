"""Sampling in proportion to priorities (Schaul et al., 2016), in logarithmic time."""

import flax.struct
import jax
import jax.numpy as jnp

from espjax import ops
from espjax.types import Scalar

_BRANCHES = 16  # a wide tree is shallow: a few vector operations, not many scalar ones
_TOP_ROWS = 512  # For this few rows, summing afresh is quicker than keeping a tree.


class Priorities(flax.struct.PyTreeNode):
    """A sum tree. A parent is summed again from its children, so rounding never builds up."""

    levels: tuple[jax.Array, ...]  # leaves first, each [parents, branches]
    highest: jax.Array  # [], the largest priority so far, which new transitions get

    @classmethod
    def empty(cls, size: int) -> "Priorities":
        levels: list[jax.Array] = []
        while size > _TOP_ROWS or not levels:
            size = -(-size // _BRANCHES)
            levels.append(jnp.zeros((size, _BRANCHES)))
        return cls(tuple(levels), jnp.ones(()))

    def set(self, indices: jax.Array, priorities: jax.Array) -> "Priorities":
        """An index that is given twice takes the larger priority, in whatever order threads run."""
        levels, values = [], priorities
        for level in self.levels:
            indices, branch = jnp.divmod(indices, _BRANCHES)
            levels.append(level.at[indices, branch].set(0).at[indices, branch].max(values))
            values = _row_sums(levels[-1][indices])
        return Priorities(tuple(levels), jnp.maximum(self.highest, priorities.max()))

    def sample(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Indices, drawn with replacement, and their priorities."""
        # In (0, 1], so the first running sum to reach a draw belongs to a child with weight.
        first, *draws = 1 - jax.random.uniform(key, (len(self.levels) + 1, count))
        top = _row_sums(self.levels[-1])
        # They must never fall, whatever the rounding.
        totals = jax.lax.cummax(jnp.where(top > 0, jnp.cumsum(top), 0))
        indices = jnp.searchsorted(totals, first * totals[-1], method="scan_unrolled")
        up_to = jnp.triu(jnp.ones((_BRANCHES, _BRANCHES)))
        for level, draw in zip(reversed(self.levels), draws, strict=True):
            children = level.at[indices].get(mode="promise_in_bounds")
            sums = jnp.matmul(children, up_to, precision="highest")
            branch = _row_sums(jnp.float32(sums < draw[:, None] * sums[:, -1:])).astype(jnp.int32)
            indices = indices * _BRANCHES + branch
        # From `children`: a second read of the leaves would make XLA copy them before `set`.
        return indices, ops.select(children, branch)


def _row_sums(rows: jax.Array) -> jax.Array:
    return jnp.matmul(rows, jnp.ones(_BRANCHES), precision="highest")


def importance_weights(priorities: jax.Array, correction: Scalar) -> jax.Array:
    """(N P(i))^-β over its largest value in the batch: at β = 1 they undo the sampling's bias."""
    return (priorities.min() / priorities) ** correction
