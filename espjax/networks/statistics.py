"""The running statistics that networks read, and that no gradient moves.

They let a network work with numbers near 1, whatever the units of the task. They are
`params["statistics"]`, so that a target network or a stored policy takes its own along.
"""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp

from espjax import ops
from espjax.types import PyTree, Scalar, Spec

_LIMIT = 10
_LONGEST_DISCOUNT = 0.99


class Scale(NamedTuple):
    """A network's output stands for centre + spread × output."""

    centre: Scalar = 0.0
    spread: Scalar = 1.0

    def __call__(self, outputs: jax.Array) -> jax.Array:
        return self.centre + self.spread * outputs

    @property
    def unit(self) -> jax.Array:
        """What errors are divided by. It stays above zero, and above the rounding of the centre."""
        unit = jnp.maximum(self.spread, 1e-3 * jnp.abs(self.centre))
        return jnp.where(unit > 0, unit, 1.0)

    @property
    def inverse(self) -> jax.Array:
        """1 / spread, or 0 for a quantity that has never varied."""
        return jnp.where(self.spread > 0, 1 / self.spread, 0.0)


class Statistics(flax.struct.PyTreeNode):
    """A field is None where the agent's settings do not need it."""

    observations: ops.Moments | None = None
    limit: jax.Array | None = None  # [], at which their standard scores are cut
    signals: ops.Moments | None = None  # of each feature, and last of the reward
    endings: ops.Moments | None = None  # of 1 - γ for each feature, with γ = 0 at a termination
    gvf_limits: jax.Array | None = None  # [2, features], the least and most that GVFs can be
    gaps: ops.Moments | None = None  # of squared differences between actions: GVFs, and last Q
    lead: ops.Moments | None = None  # of the best action's Q less the next best's
    regression: ops.Regression | None = None  # of rewards on features
    summable: jax.Array | None = None  # [features], 1 for those that the regression may use
    # The mutable collections of the user's module, such as batch norm's, for each network.
    collections: dict[str, PyTree] = flax.struct.field(default_factory=dict)
    # Images of bits or bytes have no units, and are then read as they are.
    keeps_pixels: bool = flax.struct.field(pytree_node=False, default=False)

    @classmethod
    def of(cls, params: PyTree) -> "Statistics":
        return params.get("statistics") or cls()

    def standardize(self, observations: jax.Array) -> jax.Array:
        """Observations [batch, ...] as a network reads them."""
        if self.observations is None or self._keeps(observations):
            return observations
        return self.observations.standardize(observations, self.limit)

    def with_observations(self, observations: jax.Array) -> "Statistics":
        if self.observations is None or self._keeps(observations):
            return self
        samples = observations.reshape(-1, *self.observations.mean.shape)
        return self.replace(observations=self.observations.add(samples))

    def value_scale(self, discount: Scalar) -> Scale:
        """The units of returns."""
        if self.signals is None:
            return Scale()
        signals = self.signals
        return Scale(0.0, size_of_sum(signals.variance[-1] + signals.mean[-1] ** 2, discount))

    def gvf_scale(self, discounts: jax.Array) -> Scale:
        """The units of each GVF. With `endings`, it centres on the constant with no TD error."""
        if self.signals is None:
            return Scale(jnp.zeros_like(discounts), jnp.ones_like(discounts))
        signals, endings = jax.lax.stop_gradient((self.signals, self.endings))
        mean, variance = signals.mean[:-1], signals.variance[:-1]
        if endings is None:
            return Scale(jnp.zeros_like(mean), size_of_sum(variance + mean**2, discounts))
        centre = mean / jnp.maximum(endings.mean, 1e-3)
        return Scale(centre, size_of_sum(variance + centre**2 * endings.variance, discounts))

    def _keeps(self, observations: jax.Array) -> bool:
        is_image = observations.ndim > 2 and observations.dtype in (jnp.bool, jnp.uint8)
        return self.keeps_pixels and is_image


def with_statistics(params: PyTree, **fields: Any) -> PyTree:
    """`params` with other values in some fields of its statistics."""
    return params | {"statistics": Statistics.of(params).replace(**fields)}


def standardizing(params: PyTree, spec: Spec, features: int = 0) -> PyTree:
    """`params` with empty moments of observations, of features and of rewards."""
    shape = spec.observation_shape
    if (shape or not spec.num_states) and spec.afterstate is None:
        moments = ops.Moments.empty(shape[-1:] if len(shape) == 3 else shape)  # by channel
        params = with_statistics(
            params, observations=moments, limit=jnp.float32(_LIMIT), keeps_pixels=True
        )
    return with_statistics(params, signals=ops.Moments.empty((features + 1,)))


def normalizing(params: PyTree, spec: Spec) -> PyTree:
    """`params` with empty moments of observations alone, unless those are single indices."""
    if not spec.observation_shape:
        return params
    moments = ops.Moments.empty(spec.observation_shape)
    return with_statistics(params, observations=moments, limit=jnp.float32(_LIMIT))


def size_of_sum(mean_square: jax.Array, discount: Scalar) -> jax.Array:
    """The size of a discounted sum of independent terms.

    The spread of the predictions themselves would not do, as it feeds back through their targets.
    """
    variance = mean_square / (1 - jnp.minimum(discount, _LONGEST_DISCOUNT) ** 2)
    return jnp.sqrt(jax.lax.stop_gradient(variance))
