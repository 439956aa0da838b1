"""Running moments of steps, which keep a network's numbers near 1 in any units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from espjax import ops
from espjax.networks.own import with_statistics
from espjax.types import PyTree, Scalar, Spec

_PRIOR_COUNT = 0.01  # of unit variance, so that a feature not yet seen has a scale
_LONGEST_DISCOUNT = 0.99


class Units(NamedTuple):
    """GVFs = centre + spread × outputs, and Q = weights · GVFs + bias + rest × an output."""

    centre: jax.Array  # [features]
    spread: jax.Array  # [features]
    weights: jax.Array  # [features]
    bias: jax.Array  # []
    rest: Scalar


def added(params: PyTree, spec: Spec, features: int = 0, center: bool = False) -> PyTree:
    """`params` with empty moments. Those of `signals` are of the features, then the reward."""

    def prior(size: int) -> ops.Moments:
        return ops.Moments.empty((size,)).replace(count=jnp.float32(_PRIOR_COUNT))

    entries = {"signals": prior(features + 1)}
    if len(spec.observation_shape) == 1 and spec.afterstate is None:
        entries["observations"] = prior(spec.observation_shape[0])
    if center:
        entries["endings"] = ops.Moments.empty((features,))
    return with_statistics(params, **entries)


def normalizing(params: PyTree, spec: Spec) -> PyTree:
    """`params` with empty moments of observations alone, unless those are single indices."""
    shape = spec.observation_shape
    return with_statistics(params, observations=ops.Moments.empty(shape)) if shape else params


def tracking(params: PyTree, signals: jax.Array, endings: jax.Array | None = None) -> PyTree:
    """`endings` is 1 - γ of each step and feature, where a termination has γ = 0."""
    moments, given = params["statistics"], {"signals": signals, "endings": endings}
    return with_statistics(params, **{k: moments[k].add(given[k]) for k in given if k in moments})


def of_sum(mean_square: jax.Array, discount: Scalar) -> jax.Array:
    """The size of a discounted sum of independent terms.

    The predictions' own spread would feed back on itself through their targets.
    """
    variance = mean_square / (1 - jnp.minimum(discount, _LONGEST_DISCOUNT) ** 2)
    return jnp.sqrt(jax.lax.stop_gradient(variance))


def of_values(params: PyTree, discount: Scalar) -> jax.Array:
    signals = params["statistics"]["signals"]
    return of_sum(signals.variance[-1] + signals.mean[-1] ** 2, discount)


def of_gvfs(params: PyTree, discounts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The centre of each GVF, which is the constant with no mean TD error, and its spread."""
    moments = jax.lax.stop_gradient(params["statistics"])
    mean, variance = moments["signals"].mean[:-1], moments["signals"].variance[:-1]
    if (endings := moments.get("endings")) is None:
        return jnp.zeros_like(mean), of_sum(variance + mean**2, discounts)
    centre = mean / jnp.maximum(endings.mean, 1e-3)
    return centre, of_sum(variance + centre**2 * endings.variance, discounts)
