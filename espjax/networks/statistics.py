"""The running statistics that networks read, and that no gradient moves.

They are `params["statistics"]`, so that a target network or a stored policy takes its own along.
"""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from espjax import ops
from espjax.types import PyTree, Scalar, Spec

_PRIOR_COUNT = 0.01  # samples of unit variance, so that a feature not yet seen has a scale
_LONGEST_DISCOUNT = 0.99


class Statistics(flax.struct.PyTreeNode):
    """A field is None where the agent's settings do not need it."""

    observations: ops.Moments | None = None
    signals: ops.Moments | None = None  # of each feature, and last of the reward
    endings: ops.Moments | None = None  # of 1 - γ for each feature, with γ = 0 at a termination
    regression: ops.Regression | None = None  # of rewards on features
    summable: jax.Array | None = None  # [features], 1 for those that the regression may use
    # The mutable collections of the user's module, such as batch norm's, for each network.
    collections: dict[str, PyTree] = flax.struct.field(default_factory=dict)

    @classmethod
    def of(cls, params: PyTree) -> "Statistics":
        return params.get("statistics") or cls()

    def value_scale(self, discount: Scalar) -> jax.Array:
        """The typical size of a return."""
        assert self.signals
        return size_of_sum(self.signals.variance[-1] + self.signals.mean[-1] ** 2, discount)

    def gvf_scales(self, discounts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each GVF's centre, which is the constant with no mean TD error, and its spread."""
        signals, endings = jax.lax.stop_gradient((self.signals, self.endings))
        assert signals
        mean, variance = signals.mean[:-1], signals.variance[:-1]
        if endings is None:
            return jnp.zeros_like(mean), size_of_sum(variance + mean**2, discounts)
        centre = mean / jnp.maximum(endings.mean, 1e-3)
        return centre, size_of_sum(variance + centre**2 * endings.variance, discounts)


def with_statistics(params: PyTree, **fields: Any) -> PyTree:
    """`params` with other values in some fields of its statistics."""
    return params | {"statistics": Statistics.of(params).replace(**fields)}


def standardizing(params: PyTree, spec: Spec, features: int = 0) -> PyTree:
    """`params` with the first moments of a Q-network: of its signals and of vector observations."""

    def prior(size: int) -> ops.Moments:
        return ops.Moments.empty((size,)).replace(count=jnp.float32(_PRIOR_COUNT))

    if len(spec.observation_shape) == 1 and spec.afterstate is None:
        params = with_statistics(params, observations=prior(spec.observation_shape[0]))
    return with_statistics(params, signals=prior(features + 1))


def normalizing(params: PyTree, spec: Spec) -> PyTree:
    """`params` with the first moments of observations, unless those are single indices."""
    shape = spec.observation_shape
    return with_statistics(params, observations=ops.Moments.empty(shape)) if shape else params


def size_of_sum(mean_square: jax.Array, discount: Scalar) -> jax.Array:
    """The size of a discounted sum of independent terms.

    The spread of the predictions themselves would not do, as it feeds back through their targets.
    """
    variance = mean_square / (1 - jnp.minimum(discount, _LONGEST_DISCOUNT) ** 2)
    return jnp.sqrt(jax.lax.stop_gradient(variance))
