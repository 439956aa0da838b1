"""A pytree as named arrays, which is how it is stored."""

from typing import Any

import jax
import numpy as np

from espjax.errors import StoreError
from espjax.store.checkpoints import Arrays
from espjax.store.upgrade.arrays import retyped, upgraded
from espjax.types import PyTree


def named_leaves(tree: PyTree) -> dict[str, jax.Array]:
    """A tree's leaves by path. Random keys become their data."""
    return {_name(path): _key_data(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def to_arrays(tree: PyTree) -> Arrays:
    """A tree's leaves by path, as NumPy arrays."""
    return {name: np.asarray(leaf) for name, leaf in named_leaves(tree).items()}


def from_arrays(arrays: Arrays, like: PyTree) -> PyTree:
    """Rebuild a tree with the structure and shapes of `like`. Any mismatch is refused."""
    wanted = {
        _name(path): jax.eval_shape(_key_data, leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(like)
    }
    if not wanted.keys() <= arrays.keys():
        arrays = upgraded(arrays, wanted)

    def restore(path: Any, leaf: Any) -> Any:
        name, is_key = _name(path), _is_key(leaf)
        shape, stored = wanted[name].shape, retyped(name, arrays.get(name), wanted[name])
        if stored is None or stored.shape != shape:
            found = "nothing" if stored is None else f"shape {stored.shape}"
            raise StoreError(
                f"The stored weights are for another network or environment: {name} needs "
                f"shape {shape}, and the folder has {found}."
            )
        return (
            jax.random.wrap_key_data(jax.device_put(stored), dtype=leaf.dtype) if is_key else stored
        )

    return jax.tree.map_with_path(restore, like)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
