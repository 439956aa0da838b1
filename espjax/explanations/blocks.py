"""Calling a compiled function on any number of rows."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from espjax.types import PyTree, Spec

# Any batch is cut into blocks of one of two sizes, which bounds both memory and compilations.
_SMALL_BLOCK, _LARGE_BLOCK = 16, 4096
_NUMBERS_IN_A_BLOCK = 2**19


def in_blocks(fn: Callable[..., PyTree], spec: Spec, shared: tuple, *rows: Any) -> PyTree:
    """`fn(*shared, *rows)` for any number of rows, gathered on the host."""
    count = len(rows[0])
    size, shared = _block_size(spec, count), jax.device_put(shared)  # once, not for each block

    def block(start: int) -> PyTree:
        def cut(array: np.ndarray) -> np.ndarray:
            if not count:
                return np.zeros((size, *array.shape[1:]), array.dtype)
            return array[np.minimum(np.arange(start, start + size), count - 1)]

        return fn(*shared, *jax.tree.map(cut, rows))

    running = block(0)
    results = jax.tree.map(lambda part: np.empty((count, *part.shape[1:]), part.dtype), running)
    for start in range(0, count, size):
        # The next block is computed while this one is copied.
        done, running = running, block(start + size) if start + size < count else None
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(done), strict=True):
            whole[start : start + size] = np.asarray(part)[: count - start]
    return results


def _block_size(spec: Spec, count: int) -> int:
    width = math.prod(spec.observation_shape) + spec.num_actions + len(spec.features)
    large = min(_LARGE_BLOCK, max(_SMALL_BLOCK, _NUMBERS_IN_A_BLOCK // width))
    return large if count > large // 4 else _SMALL_BLOCK
