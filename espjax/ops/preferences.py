"""The Bradley-Terry model of preferences between segments (Christiano et al., 2017).

A label is the probability that the first of a pair is better: 1, 0, or 0.5 for a tie.

Args:
    rewards: [..., 2, length], of the two segments of each pair.
    valid: [..., 2, length], false after the end of a segment's episode.
"""

import chex
import jax
import jax.numpy as jnp

from espjax.types import Scalar


def preference_logits(rewards: jax.Array, valid: jax.Array) -> jax.Array:
    """The first segment's return minus the second's: [...]."""
    chex.assert_axis_dimension(rewards, -2, 2)
    returns = jnp.where(valid, rewards, 0).sum(axis=-1)
    return returns[..., 0] - returns[..., 1]


def preference_loss(logits: jax.Array, labels: jax.Array, lapse: Scalar = 0.0) -> jax.Array:
    """The cross-entropy of each label.

    Args:
        logits: [...], from `preference_logits`.
        labels: [...], the probability that the first segment is better.
        lapse: the probability that the judge answers at random.
    """

    def log_probability(logits: jax.Array) -> jax.Array:
        return jnp.logaddexp(jnp.log1p(-lapse) + jax.nn.log_sigmoid(logits), jnp.log(lapse / 2))

    return -labels * log_probability(logits) - (1 - labels) * log_probability(-logits)


def preference_disagreement(logits: jax.Array) -> jax.Array:
    """The variance of an ensemble's predicted labels: [...].

    Args:
        logits: [members, ...].
    """
    return jax.nn.sigmoid(logits).var(axis=0)


def oracle_preferences(rewards: jax.Array, valid: jax.Array) -> jax.Array:
    """The labels of a judge who knows the true rewards: [...]."""
    gap = preference_logits(rewards, valid)
    # The same rewards in another order are a tie, whatever their sums round to.
    rounding = 1e-6 * jnp.where(valid, jnp.abs(rewards), 0).sum(axis=(-2, -1))
    return jnp.where(jnp.abs(gap) <= rounding, 0.5, gap > 0)
