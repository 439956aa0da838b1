"""A gated recurrent unit (Cho et al., 2014).

Args:
    params: what `init` gave.
"""

import dataclasses

import jax
import jax.numpy as jnp

from espjax.networks.layers import affine
from espjax.types import PyTree


@dataclasses.dataclass(frozen=True)
class GRU:
    """A gated recurrent unit.

    Its inputs come multiplied by their weights, so that a whole sequence takes one product.
    """

    size: int  # of the memory

    def init(self, key: jax.Array) -> PyTree:
        """New parameters."""
        square = jax.nn.initializers.orthogonal()
        gates = [square(each, (self.size, self.size)) for each in jax.random.split(key, 3)]
        return {"kernel": jnp.hstack(gates), "bias": jnp.zeros(3 * self.size)}

    def __call__(self, params: PyTree, memory: jax.Array, inputs: jax.Array) -> jax.Array:
        """The next memory.

        Args:
            memory: [batch, size].
            inputs: [batch, 3 × size].
        """
        own = jnp.split(affine(memory, params["kernel"], params["bias"]), 3, axis=-1)
        given = jnp.split(inputs, 3, axis=-1)
        reset, keep = jax.nn.sigmoid(given[0] + own[0]), jax.nn.sigmoid(given[1] + own[1])
        return keep * memory + (1 - keep) * jnp.tanh(given[2] + reset * own[2])

    def unroll(
        self, params: PyTree, memory: jax.Array, inputs: jax.Array, done: jax.Array
    ) -> jax.Array:
        """The memory after each step, before any reset: [time, batch, size].

        Args:
            memory: [batch, size], before the first step.
            inputs: [time, batch, 3 × size].
            done: [time, batch], true where the next step starts from an empty memory.
        """

        def step(memory: jax.Array, now: tuple) -> tuple[jax.Array, jax.Array]:
            memory = self(params, memory, now[0])
            return jnp.where(now[1][:, None], 0.0, memory), memory

        return jax.lax.scan(step, memory, (inputs, done))[1]
