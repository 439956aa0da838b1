"""Resetting only those environments of a batch whose episodes ended."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from espjax._jax.batches import map_where
from espjax.types import PyTree

_BLOCKS = 4  # more of them would each cost more to start than they save


def only_where_done(
    reset: Callable[..., PyTree], done: jax.Array, given: tuple, final: PyTree
) -> PyTree:
    """`reset(*given)` if `done`, else `final`.

    Under `vmap` that would reset the whole batch. This gathers the ended episodes and resets a
    quarter of the batch at a time, which pays where a reset costs much, as in rigid-body physics.
    """

    @jax.custom_batching.custom_vmap
    def one(done: jax.Array, given: tuple, final: PyTree) -> PyTree:
        return jax.lax.cond(done, lambda: reset(*given), lambda: final)

    @one.def_vmap
    def batch(size: int, batched: Any, done: jax.Array, given: tuple, final: PyTree) -> tuple:
        def whole(array: jax.Array, has_rows: bool) -> jax.Array:
            return array if has_rows else jnp.broadcast_to(array, (size, *array.shape))

        def fresh(row: jax.Array) -> PyTree:
            return reset(*jax.tree.map(lambda x, has: x[row] if has else x, given, batched[1]))

        done, final = jax.tree.map(whole, (done, final), (batched[0], batched[2]))
        result = map_where(jax.vmap(fresh), done, final, -(-size // _BLOCKS))
        return result, jax.tree.map(lambda _: True, result)

    return one(done, given, final)
