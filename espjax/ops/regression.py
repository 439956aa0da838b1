"""Least squares that follows a stream of batches, with each weight kept in a range."""

import chex
import flax.struct
import jax
import jax.numpy as jnp

_LEAST_SHARE = 1e-4  # of a batch in the moments: they forget over some 10,000 batches
_ERROR_SHARE = 0.01  # the same for the error, which must forget the first poor weights soon
_MOMENTUM = 0.95
_GAIN, _ROUNDING = 0.01, 1e-6  # what the intercept must save: of the error, and of the targets


class Regression(flax.struct.PyTreeNode):
    """The normal equations of all batches so far, and weights that take a step on each.

    A step is one product of a small matrix and a vector. A solve would be a library call per
    update, could not keep to ranges, and would fail where inputs are collinear.

    The last input is an intercept, which counts only if it is needed. Inputs that add up to a
    constant, such as one-hot ones, would otherwise lose an arbitrary part of their weights to it.
    """

    fits: jax.Array  # [2, inputs], the weights without the intercept and with it
    velocity: jax.Array  # [2, inputs]
    errors: jax.Array  # [2], mean squared, of recent batches
    products: jax.Array  # [inputs, inputs + 1], the mean of x [x, y]ᵀ
    batches: jax.Array  # []

    @classmethod
    def start(cls, weights: jax.Array) -> "Regression":
        fits, size = jnp.stack([weights, weights]), len(weights)
        return cls(fits, 0 * fits, jnp.zeros(2), jnp.zeros((size, size + 1)), jnp.zeros(()))

    @property
    def weights(self) -> jax.Array:
        explained = jnp.sum(self.fits[0] * self.products[:, -1])
        needed = self.errors[1] < (1 - _GAIN) * self.errors[0] - _ROUNDING * explained
        return jnp.where(needed, self.fits[1], self.fits[0])

    @property
    def squared_error(self) -> jax.Array:
        return self.errors.min()

    def add(
        self, inputs: jax.Array, targets: jax.Array, low: jax.Array, high: jax.Array
    ) -> "Regression":
        """After one more batch.

        Args:
            inputs: [batch, inputs].
            targets: [batch].
            low: [inputs], the least that each weight may be.
            high: [inputs], the most.
        """
        chex.assert_rank([inputs, targets], [2, 1])
        share = 1 / (self.batches + 1)
        joined = jnp.column_stack([inputs, targets])
        seen = jnp.matmul(inputs.T, joined, precision="highest") / len(targets)
        products = self.products + jnp.maximum(share, _LEAST_SHARE) * (seen - self.products)

        gram, size = products[:, :-1], jnp.sqrt(jnp.diagonal(products) + 1e-30)
        slope = products[:, -1] - jnp.sum(gram * self.fits[:, None], axis=-1)
        # Gershgorin's bound on the curvature, in units where every input has size one.
        curvature = size * jnp.sum(jnp.abs(gram) / size, axis=1) + 1e-30
        fits = jnp.clip(self.fits + _MOMENTUM * self.velocity + slope / curvature, low, high)
        fits = fits.at[0, -1].set(0)

        errors = jnp.mean((targets - jnp.sum(inputs * fits[:, None], axis=-1)) ** 2, axis=1)
        errors = self.errors + jnp.maximum(share, _ERROR_SHARE) * (errors - self.errors)
        return Regression(fits, fits - self.fits, errors, products, self.batches + 1)
