"""Working on parts of a batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from espjax.types import PyTree

_BITS = np.arange(32, dtype=np.uint32)


def map_where(fn: Callable[..., PyTree], mask: jax.Array, otherwise: PyTree, block: int) -> PyTree:
    """`where(mask, fn(*indices), otherwise)`, paying only for blocks of true entries.

    A GPU's host waits to learn how many those are. With afterstates that is far cheaper than
    computing every entry: in Tug-of-War about one action in 280 is legal.

    Args:
        fn: from one [block] array of indices for each axis of `mask`, to [block, ...].
        mask: booleans, of any shape.
        otherwise: shaped like `mask`, with any further axes of `fn`'s result. Both may be trees.
        block: how many entries `fn` gets at once.
    """
    ranks = jnp.cumsum(mask.ravel())
    search = "compare_all" if mask.size * block <= 2**14 else "scan_unrolled"

    def fill(number: jax.Array, result: PyTree) -> PyTree:
        # Past the last true entry, the search lands outside the array and the write is dropped.
        places = jnp.searchsorted(ranks, number * block + jnp.arange(1, block + 1), method=search)
        new = fn(*jnp.unravel_index(places, mask.shape))
        return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), result, new)

    blocks = (across_runs(jnp.max, ranks[-1]) + block - 1) // block
    flat = jax.tree.map(lambda x: x.reshape(mask.size, *x.shape[mask.ndim :]), otherwise)
    filled = jax.lax.fori_loop(0, blocks, fill, flat)
    return jax.tree.map(lambda x, like: x.reshape(like.shape), filled, otherwise)


def across_runs(reduce: Callable[[jax.Array], jax.Array], values: jax.Array) -> jax.Array:
    """`reduce`, such as `jnp.any`, of these values and of those in every `vmap` around the call.

    All runs get the one result, so a `cond` or a loop that it steers stays a real one.
    """
    reduced = jax.custom_batching.custom_vmap(lambda values: reduce(values))
    reduced.def_vmap(lambda _, __, values: (across_runs(reduce, values), False))
    return reduced(values)


def pack(images: jax.Array) -> jax.Array:
    """A batch as flat rows, booleans at 32 to a word. Gathering those is many times faster."""
    rows = images.reshape(len(images), -1)
    if rows.dtype != bool:
        return rows
    bits = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % 32))).reshape(len(rows), -1, 32)
    return jnp.sum(bits.astype(jnp.uint32) << _BITS, axis=-1, dtype=jnp.uint32)


def unpack(rows: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """The inverse of `pack`, given the shape and dtype of one image."""
    if like.dtype == bool:
        rows = (rows[..., None] >> _BITS & 1).reshape(len(rows), -1)[:, : like.size] > 0
    return rows.reshape(len(rows), *like.shape)
