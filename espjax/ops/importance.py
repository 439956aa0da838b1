"""Importance sampling.

Args:
    log_ratios: [..., samples], log p(x) - log q(x) for samples of q.
"""

import chex
import jax
import jax.numpy as jnp


def importance_estimate(
    values: jax.Array, log_ratios: jax.Array, self_normalized: bool = False
) -> jax.Array:
    """E_p[f] as the mean of f p/q: [...].

    Args:
        values: [..., samples], f(x).
        self_normalized: divide by the ratios' sum. That adds a bias, and often lowers variance.
    """
    chex.assert_equal_shape([values, log_ratios])
    if self_normalized:
        return jnp.sum(jax.nn.softmax(log_ratios) * values, axis=-1)
    return jnp.mean(jnp.exp(log_ratios) * values, axis=-1)


def effective_sample_size(log_ratios: jax.Array) -> jax.Array:
    """(Σρ)² / Σρ²: the number of samples if p = q, and 1 if one sample has all the weight."""
    return 1 / jnp.sum(jax.nn.softmax(log_ratios) ** 2, axis=-1)
