"""Running mean and variance."""

import flax.struct
import jax
import jax.numpy as jnp


class Moments(flax.struct.PyTreeNode):
    mean: jax.Array  # [*shape]
    variance: jax.Array  # [*shape]
    count: jax.Array  # []

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    def add(self, batch: jax.Array) -> "Moments":
        """Take in [samples, *shape], by the pairwise rule of Chan et al."""
        count = self.count + len(batch)
        share = len(batch) / count
        shift = batch.mean(axis=0) - self.mean
        within = (1 - share) * self.variance + share * batch.var(axis=0)
        return Moments(self.mean + share * shift, within + share * (1 - share) * shift**2, count)

    def standardize(self, values: jax.Array) -> jax.Array:
        """Standard scores, cut at ±10 so that a rare value cannot swamp a network."""
        mean, variance = jax.lax.stop_gradient((self.mean, self.variance))
        return jnp.clip((values - mean) * jax.lax.rsqrt(variance + 1e-8), -10, 10)
