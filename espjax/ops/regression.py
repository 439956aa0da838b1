"""Least squares that follows a stream of batches, with each weight kept in a range."""

import chex
import flax.struct
import jax
import jax.numpy as jnp

_LEAST_SHARE = 1e-4  # of a batch in the moments: they forget over some 10,000 batches
_ERROR_SHARE = 0.01  # the same for the error, which must forget the first poor weights soon
_MOMENTUM = 0.95


class Regression(flax.struct.PyTreeNode):
    """The normal equations of all batches so far, and weights that take a step on each.

    A step is one product of a small matrix and a vector. A solve would be a library call per
    update, could not keep to ranges, and would fail where inputs are collinear.
    """

    weights: jax.Array  # [inputs]
    velocity: jax.Array  # [inputs]
    products: jax.Array  # [inputs, inputs + 1], the mean of x [x, y]ᵀ
    squared_error: jax.Array  # [], of recent batches
    batches: jax.Array  # []

    @classmethod
    def start(cls, weights: jax.Array) -> "Regression":
        size = len(weights)
        return cls(
            weights, jnp.zeros(size), jnp.zeros((size, size + 1)), jnp.ones(()), jnp.zeros(())
        )

    def add(
        self,
        inputs: jax.Array,  # [batch, inputs]
        targets: jax.Array,  # [batch]
        low: jax.Array,  # [inputs], the least that each weight may be
        high: jax.Array,  # [inputs]
    ) -> "Regression":
        chex.assert_rank([inputs, targets], [2, 1])
        share = 1 / (self.batches + 1)
        joined = jnp.column_stack([inputs, targets])
        seen = jnp.matmul(inputs.T, joined, precision="highest") / len(targets)
        products = self.products + jnp.maximum(share, _LEAST_SHARE) * (seen - self.products)

        gram, size = products[:, :-1], jnp.sqrt(jnp.diagonal(products) + 1e-30)
        slope = products[:, -1] - jnp.sum(gram * self.weights, axis=1)
        # Gershgorin's bound on the curvature, in units where every input has size one.
        curvature = size * jnp.sum(jnp.abs(gram) / size, axis=1) + 1e-30
        weights = jnp.clip(self.weights + _MOMENTUM * self.velocity + slope / curvature, low, high)

        error = jnp.mean((targets - jnp.sum(inputs * weights, axis=1)) ** 2)
        error = self.squared_error + jnp.maximum(share, _ERROR_SHARE) * (error - self.squared_error)
        return Regression(weights, weights - self.weights, products, error, self.batches + 1)
