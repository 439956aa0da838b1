"""Learning a table from samples. An entry is a state for V, or a state and an action for Q.

Args:
    entries: [time, ...], the entry that each step visited.
    rewards: [time, ...].
    weight: how much each step counts; it broadcasts to `entries`.
"""

import jax
import jax.numpy as jnp

from espjax.ops.losses import discounted_sums, td_target
from espjax.types import Scalar


def table_step(
    table: jax.Array,
    visits: jax.Array,
    entries: jax.Array,
    errors: jax.Array,
    rate: Scalar,
    weight: jax.Array | None = None,
    averaging: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Apply entry += α w error for a batch. Returns the new table and the new visits.

    Where a batch holds an entry several times, it moves towards those samples' weighted mean by
    1 - Π(1 - α w), which is as far as one step after another would take it. Adding the steps up
    would overshoot, and a plain write would keep only one.

    Args:
        table: [entries, ...].
        visits: [entries], the total weight of earlier samples.
        entries: [batch], the entry of each sample.
        errors: [batch, ...], each target minus its entry.
        rate: α.
        weight: [batch], w.
        averaging: make each step at least 1/visits, so that at α = 0 an entry is its sample mean.
    """
    weight = jnp.ones(len(entries)) if weight is None else weight
    visits = visits.at[entries].add(weight)
    total = _entry_totals(entries, weight, len(table))
    log_kept = _entry_totals(entries, jnp.log1p(-jnp.minimum(rate * weight, 1)), len(table))
    step = -jnp.expm1(log_kept)
    if averaging:
        step = jnp.maximum(step, total / visits[entries])
    share = jnp.where(weight > 0, step * weight / total, 0)
    return table.at[entries].add(jnp.einsum("b,b...->b...", share, errors)), visits


def monte_carlo_estimate(
    entries: jax.Array,
    rewards: jax.Array,
    done: jax.Array,
    discount: Scalar,
    size: int,
    weight: Scalar = 1.0,
) -> jax.Array:
    """The mean return after every visit to each entry: [size], 0 where there was none.

    Args:
        done: [time, ...], true on the last step of each episode.
        size: the number of entries.
    """
    return _means(entries, discounted_sums(rewards, discount, done), weight, size)


def td_estimate(
    entries: jax.Array,
    rewards: jax.Array,
    next_entries: jax.Array,
    terminated: jax.Array,
    discount: Scalar,
    start: jax.Array,
    sweeps: int | jax.Array,
    weight: Scalar = 1.0,
) -> jax.Array:
    """Batch TD(0): each sweep sets every entry to the mean of its targets r + γ V(next).

    Args:
        next_entries: [time, ...], the entry that each step led to.
        terminated: [time, ...].
        start: [entries], the first guess, which entries without a visit keep.
    """

    def sweep(_: jax.Array, values: jax.Array) -> jax.Array:
        errors = td_target(rewards, discount, terminated, values[next_entries]) - values[entries]
        return values + _means(entries, errors, weight, len(start))

    return jax.lax.fori_loop(0, sweeps, sweep, jnp.asarray(start, jnp.float32))


def _means(entries: jax.Array, values: jax.Array, weight: Scalar, size: int) -> jax.Array:
    counts = jnp.zeros(size).at[entries].add(weight)
    return jnp.zeros(size).at[entries].add(weight * values) / jnp.where(counts > 0, counts, 1)


def _entry_totals(entries: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """For each sample, the sum of `values` over the samples of its entry."""
    if len(entries) ** 2 < size:  # a small batch should not pay for a large table
        return jnp.where(entries[:, None] == entries, values, 0).sum(axis=1)
    return jnp.zeros(size).at[entries].add(values)[entries]
