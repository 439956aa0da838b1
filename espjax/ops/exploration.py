"""Choosing actions from their values.

Args:
    key: a JAX random key.
    values: [..., actions], -inf for an illegal action.
    epsilon: ε, the chance of a random action.
"""

import chex
import jax
import jax.numpy as jnp

from espjax.types import Scalar

_FEW_ACTIONS = 64


def linear_schedule(start: Scalar, end: Scalar, progress: Scalar, span: Scalar = 1.0) -> jax.Array:
    """A value that moves in a straight line, and then stays.

    Args:
        start: the value at a progress of 0.
        end: the value from `span` on.
        progress: how far training has come, usually from 0 to 1.
        span: the progress at which `end` is reached.
    """
    return jnp.where(
        progress < span, start + (end - start) * progress / jnp.maximum(span, 1e-9), end
    )


def select(values: jax.Array, action: jax.Array) -> jax.Array:
    """The value of one action, as a masked sum: the gradient of a gather is a slow scatter.

    Args:
        action: [...], as is the result.
    """
    chosen = jnp.arange(values.shape[-1]) == action[..., None]
    return jnp.sum(jnp.where(chosen, values, 0), axis=-1)


def best(values: jax.Array) -> jax.Array:
    """The best action [...]. XLA's own `argmax` is not vectorised, which many actions feel."""
    count = values.shape[-1]
    if count <= _FEW_ACTIONS:
        return jnp.argmax(values, axis=-1)
    highest = values == values.max(axis=-1, keepdims=True)
    places = jnp.where(highest, jnp.arange(count, dtype=jnp.float32), count)
    return places.min(axis=-1).astype(jnp.int32) % count  # 0 if a value is NaN


def epsilon_greedy(key: jax.Array, values: jax.Array, epsilon: Scalar) -> jax.Array:
    """With chance ε any legal action, else a best one: [...]. Ties are broken at random."""
    noise = jax.random.uniform(key, (*values.shape[:-1], values.shape[-1] + 1))
    explores = noise[..., :1] < epsilon
    highest = values == values.max(axis=-1, keepdims=True)
    allowed = jnp.where(explores, values != -jnp.inf, highest)
    return best(jnp.where(allowed, noise[..., 1:], -1.0))


def soft_value(greedy: jax.Array, mean: jax.Array, epsilon: Scalar) -> jax.Array:
    """The value of an ε-greedy policy.

    Args:
        greedy: [...], the best action's value.
        mean: [...], the mean value of the legal actions.
        epsilon: ε.
    """
    chex.assert_equal_shape([greedy, mean])
    return greedy + epsilon * (mean - greedy)


def epsilon_chances(values: jax.Array, epsilon: Scalar) -> jax.Array:
    """The chance that `epsilon_greedy` takes each action: [..., actions]."""
    legal, highest = values != -jnp.inf, values == values.max(axis=-1, keepdims=True)
    random, greedy = (among / among.sum(axis=-1, keepdims=True) for among in (legal, highest))
    return soft_value(greedy, random, epsilon)


def boltzmann(key: jax.Array, values: jax.Array, temperature: Scalar) -> jax.Array:
    """An action [...], with chance proportional to exp(value / temperature).

    Args:
        temperature: above 0. The lower it is, the greedier.
    """
    return jax.random.categorical(key, (values - values.max(axis=-1, keepdims=True)) / temperature)


def draw(key: jax.Array, chances: jax.Array) -> jax.Array:
    """One action from one uniform number, so that a key gives the same action for similar chances.

    Args:
        chances: [actions], which need not sum to 1.
    """
    cumulative = jnp.cumsum(chances)
    return best(cumulative > jax.random.uniform(key, dtype=chances.dtype) * cumulative[-1])
