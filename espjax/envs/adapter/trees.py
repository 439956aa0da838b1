"""Small operations on observations and states, which may be any pytrees."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from espjax.errors import InputError
from espjax.types import PyTree


def where(condition: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def cast(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` with the dtypes of `like`. No result is weakly typed, as that would recompile."""
    return jax.tree.map(lambda array, model: jnp.asarray(array).astype(model.dtype), tree, like)


def same_shapes(one: PyTree, other: PyTree) -> bool:
    def shapes(tree: PyTree) -> tuple:
        return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

    return shapes(one) == shapes(other)


def equal(one: PyTree, other: PyTree) -> jax.Array:
    if not same_shapes(one, other):
        return jnp.bool_(False)
    return jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, one, other))).all()


def common_types(env: Any, reset: PyTree, stepped: PyTree) -> PyTree:
    """The shapes of an (observation, state) pair, with dtypes that hold a reset's and a step's."""
    name = type(env).__name__
    structure: Any = jax.tree.structure(reset)
    if structure != jax.tree.structure(stepped):
        raise InputError(
            f"{name} resets to the observation and state {structure}, but steps to "
            f"{jax.tree.structure(stepped)}; give both the same parts."
        )

    def common(path: Any, one: Any, other: Any) -> jax.ShapeDtypeStruct:
        if one.shape != other.shape:
            part = ("observation", "state")[path[0].idx] + jax.tree_util.keystr(path[1:])
            raise InputError(
                f"{name}'s {part} has shape {one.shape} after a reset, but {other.shape} after a "
                "step; give both the same."
            )
        same = one.dtype == other.dtype
        return jax.ShapeDtypeStruct(one.shape, one.dtype if same else jnp.result_type(one, other))

    return jax.tree.map_with_path(common, reset, stepped)


def depends_on(fn: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """Whether the result of `fn` is computed from its arguments. Only their shapes are read.

    `vmap` batches exactly the values that depend on its inputs, and it calls a custom rule only
    for a batched value. So we trace `fn` under `vmap`, and see whether such a rule is called.
    """
    calls = []
    watched = jax.custom_batching.custom_vmap(lambda result: result)

    @watched.def_vmap
    def note(_: int, batched: list[PyTree], result: PyTree) -> tuple[PyTree, PyTree]:
        calls.append(any(jax.tree.leaves(batched)))
        return result, batched[0]

    pairs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), arguments)
    jax.eval_shape(jax.vmap(lambda *arguments: watched(fn(*arguments))), *pairs)
    return any(calls)
