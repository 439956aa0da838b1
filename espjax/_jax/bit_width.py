"""Agents work in 32 bits, even in JAX's 64-bit mode. That mode is left to the environment."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from espjax.types import PyTree

_NARROWER = {np.dtype(f"{kind}8"): np.dtype(f"{kind}4") for kind in "fiu"}
Function = TypeVar("Function", bound=Callable)


def narrowed(tree: PyTree) -> PyTree:
    """With 32-bit arrays in place of any 64-bit ones."""

    def narrow(leaf: Any) -> Any:
        dtype = _NARROWER.get(getattr(leaf, "dtype", None))  # type: ignore[arg-type]
        return leaf if dtype is None else leaf.astype(dtype)

    return jax.tree.map(narrow, tree) if jax.enable_x64.value else tree


def in_32_bits(fn: Function) -> Function:
    """`fn` as it would run outside 64-bit mode."""

    @functools.wraps(fn)
    def narrow(*arguments: Any, **options: Any) -> Any:
        if not jax.enable_x64.value:
            return fn(*arguments, **options)
        arguments, options = narrowed((arguments, options))
        with jax.enable_x64(False):
            return fn(*arguments, **options)

    return cast(Function, narrow)
