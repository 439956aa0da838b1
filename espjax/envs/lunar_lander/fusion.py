"""Keeps XLA from repeating work."""

from typing import TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


def once(tree: Tree) -> Tree:
    """Return `tree` unchanged, but make XLA compute each of its arrays only once.

    On a CPU, XLA repeats a chain of cheap operations in every kernel that needs its result, even
    across an `optimization_barrier`. It never repeats a division, so we divide by a 1 that it
    cannot optimise away. Values must be finite, and integers below 2**24.
    """

    def stored(value: jax.Array) -> jax.Array:
        number = value.astype(jnp.float32)
        return (number / (0 * number + 1)).astype(value.dtype)

    return jax.tree.map(stored, tree)
