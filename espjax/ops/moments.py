"""Running mean and variance."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp


class Moments(flax.struct.PyTreeNode):
    """The mean and variance of all samples so far."""

    mean: jax.Array  # [*shape]
    variance: jax.Array  # [*shape]
    count: jax.Array  # []

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        """Before any sample.

        Args:
            shape: of one sample.
        """
        return cls(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(()))

    def add(self, batch: jax.Array) -> "Moments":
        """With more samples, by the pairwise rule of Chan et al.

        Args:
            batch: [samples, *shape].
        """
        batch, count = jnp.asarray(batch, self.mean.dtype), self.count + len(batch)
        share = len(batch) / count
        shift = batch.mean(axis=0) - self.mean
        within = (1 - share) * self.variance + share * batch.var(axis=0)
        return Moments(self.mean + share * shift, within + share * (1 - share) * shift**2, count)

    def standardize(self, values: jax.Array, limit: Any = 10) -> jax.Array:
        """Standard scores [..., *shape], cut at ±`limit` so that a rare value swamps nothing.

        An entry that has never varied scores 0.
        """
        mean, variance = jax.lax.stop_gradient((self.mean, self.variance))
        variance += (1e-5 * mean) ** 2  # Anything less may be rounding.
        scores = (values - mean) * jnp.where(variance > 0, jax.lax.rsqrt(variance), 0)
        return jnp.clip(scores, -limit, limit)
