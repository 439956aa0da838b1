"""Between an observation as the environment gives it and the one array that agents read."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from espjax.errors import InputError
from espjax.types import PyTree

Shape = tuple[int, ...] | None  # of a function's result, or None if that is an observation


@dataclasses.dataclass(frozen=True)
class ObservationLayout:
    """How an observation becomes the agents' array.

    A plain array keeps its shape. The parts of a nest are flattened and joined in JAX's order, in
    which a dictionary's keys are sorted.
    """

    structure: Any
    parts: tuple[jax.ShapeDtypeStruct, ...]
    dtype: np.dtype  # of the agents' array

    @classmethod
    def of(cls, like: PyTree, binary: bool = False) -> "ObservationLayout":
        leaves, structure = jax.tree.flatten(like)
        parts = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        dtype = jnp.result_type(*(part.dtype for part in parts))
        if dtype.itemsize > 4 or not all(np.can_cast(part.dtype, dtype) for part in parts):
            dtype = np.dtype(np.float32)
        return cls(structure, parts, np.dtype(bool) if binary else dtype)

    @property
    def like(self) -> PyTree:
        """The shapes and types of one observation, as the environment gives it."""
        return jax.tree.unflatten(self.structure, self.parts)

    @property
    def is_array(self) -> bool:
        return jax.tree_util.treedef_is_leaf(self.structure)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the agents' array."""
        return self.parts[0].shape if self.is_array else (sum(part.size for part in self.parts),)

    @property
    def rounded(self) -> list[int]:
        """The indices of the parts whose values the dtype of the agents' array may round."""
        exact = (self.dtype == bool or np.can_cast(part.dtype, self.dtype) for part in self.parts)
        return [index for index, is_exact in enumerate(exact) if not is_exact]

    def encode(self, observation: PyTree) -> jax.Array:
        """The agents' array, for one observation."""
        parts = [jnp.asarray(part).astype(self.dtype) for part in jax.tree.leaves(observation)]
        return parts[0] if self.is_array else jnp.concatenate([part.ravel() for part in parts])

    def decode(self, array: Any) -> PyTree:
        """The inverse of `encode`."""
        ends, flat = np.cumsum([part.size for part in self.parts]), array.ravel()
        leaves = (
            flat[end - part.size : end].reshape(part.shape).astype(canonicalize_dtype(part.dtype))
            for part, end in zip(self.parts, ends, strict=True)
        )
        return jax.tree.unflatten(self.structure, leaves)

    def reader(self, name: str, fn: Callable | None, shape: Shape) -> Callable | None:
        """A function of the environment's own observation, adapted to take the agents' array."""
        if fn is None or (self.is_array and self.parts[0].dtype == self.dtype):
            return fn
        return _Reader(self, name, fn, shape)

    def joined(self, given: Any) -> Any:
        """An observation or a batch from the user, as one array [..., *shape] of any dtype.

        It may be given as the environment gives it, or already as the agents' array.
        """
        arrays = self._arrays(given)
        if len(arrays) == 1:
            return arrays[0]
        if _is_traced(arrays):
            return jnp.concatenate(arrays, axis=-1, dtype=self.dtype)
        return np.concatenate(arrays, axis=-1)

    def rows(self, given: Any) -> PyTree:
        """What `joined` takes, in the environment's own form with a single batch axis."""
        arrays = self._arrays(given)
        if len(arrays) < len(self.parts):
            arrays = jnp.split(arrays[0], np.cumsum([part.size for part in self.parts])[:-1], -1)
        typed = zip(arrays, self.parts, strict=True)
        leaves = (array.reshape(-1, *part.shape).astype(part.dtype) for array, part in typed)
        return jax.tree.unflatten(self.structure, leaves)

    def typed(self, array: Any) -> Any:
        """`array` in the dtype that training saw. That matters, as networks divide uint8 by 255."""
        with np.errstate(invalid="ignore", over="ignore"):
            typed = array.astype(self.dtype, copy=False)
        if self.dtype.kind in "biu" and not _is_traced(array) and (typed != array).any():
            raise InputError(
                f"The observation holds {array[typed != array][0]}, but this environment's are "
                f"{self.dtype.name}; give it as the environment does, unscaled."
            )
        return typed

    def _arrays(self, given: Any) -> list[Any]:
        """A list of the flattened parts, or of the agents' array alone if that was given."""
        xp = jnp if _is_traced(given) else np
        if self.is_array or hasattr(given, "dtype"):
            return self._as_array(xp, given)
        # A Python list or tuple may hold the parts, whole observations, or the agents' numbers.
        listed = _if_valid(self._from_observations, xp, given)
        parts_first = type(given) is type(self.like) and _if_valid(self._from_parts, xp, given)
        if parts_first and listed:
            raise InputError(
                "This may be a list of observations, or one whose parts are batches; give each "
                "part as one array [batch, ...]."
            )
        others = None if parts_first else listed or _if_valid(self._as_array, xp, given)
        return others or self._from_parts(xp, given)

    def _from_observations(self, xp: Any, given: Any) -> list[Any]:
        items = given if isinstance(given, list | tuple) else ()
        if not items or any(jax.tree.structure(item) != self.structure for item in items):
            raise InputError("This is not a list of observations.")
        each = [self._from_parts(xp, item) for item in items]
        return [xp.stack(part) for part in zip(*each, strict=True)]

    def _as_array(self, xp: Any, given: Any) -> list[Any]:
        array = numbers("The observation", given, xp)
        _leading("The observation", array, self.shape)
        return [array]

    def _from_parts(self, xp: Any, given: Any) -> list[Any]:
        paths = [path for path, _ in jax.tree.leaves_with_path(self.like)]
        try:
            same = jax.tree.structure(given) == self.structure
            leaves = jax.tree.leaves(given) if same else [part_at(given, path) for path in paths]
            if isinstance(self.like, list | tuple) and len(given) != len(self.like):
                raise IndexError
        except (LookupError, AttributeError, TypeError):
            raise InputError(
                f"The observation lacks the parts {self.structure} that this environment's have; "
                f"give one like that, or the {self.shape[0]} numbers as an array."
            ) from None
        rows, batches = [], set()
        for path, leaf, part in zip(paths, leaves, self.parts, strict=True):
            name = f"observation{jax.tree_util.keystr(path)}"
            array = numbers(name, leaf, xp)
            batches.add(leading := _leading(name, array, part.shape))
            rows.append(array.reshape(*leading, math.prod(part.shape)))
        if len(batches) > 1:
            raise InputError(f"The observation's parts are batches of shapes {sorted(batches)}.")
        return rows


@dataclasses.dataclass(frozen=True)
class _Reader:
    """What `ObservationLayout.reader` returns. Unlike a closure, it compares by value."""

    layout: ObservationLayout
    name: str
    fn: Callable
    shape: Shape

    def __call__(self, array: jax.Array, *more: jax.Array) -> jax.Array:
        observation = self.layout.decode(array)
        return call_user(self.name, lambda seen: self.fn(seen, *more), observation, self.shape)


def call_user(
    name: str,
    fn: Callable,
    observation: PyTree,
    shape: Shape,
    hint: Callable[[Exception], str] = lambda _: "",
) -> jax.Array:
    """The user's `fn(observation)` as an array of this shape.

    Errors call the function `name`. If it fails, `hint` may give a sentence on why.
    """
    try:
        result = fn(observation)
    except (LookupError, AttributeError, TypeError) as error:
        why = hint(error)
        if not hasattr(observation, "shape"):
            why += (
                " It gets the observation in parts, as the environment gives it, and not as one "
                f"flat vector: {jax.tree.structure(observation)}."
            )
        if not why:
            raise
        raise InputError(f"{name} raised {error!r}. {why.strip()}") from error
    if shape is None:
        return flattened(result)
    result = jnp.asarray(result)
    if result.size != math.prod(shape):
        raise InputError(f"{name} has shape {result.shape}; give it {shape}.")
    return result.reshape(shape)


def part_at(tree: Any, path: tuple, inside: Callable[[Any], Any] = lambda node: node) -> Any:
    """The part of `tree` at a pytree path. A name may be a key or an attribute."""
    for entry in path:
        name = next(getattr(entry, kind) for kind in ("key", "name", "idx") if hasattr(entry, kind))
        tree = inside(tree)
        tree = (
            tree[name]
            if isinstance(tree, Mapping) or hasattr(entry, "idx")
            else getattr(tree, name)
        )
    return tree


def flattened(observation: PyTree) -> jax.Array:
    """An array as it is, and anything else as one vector."""
    return ObservationLayout.of(observation).encode(observation)


def _if_valid(read: Callable[..., list[Any]], *arguments: Any) -> list[Any] | None:
    with contextlib.suppress(InputError):
        return read(*arguments)
    return None


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def numbers(what: str, value: Any, xp: Any = np) -> Any:
    """`value` as an array, if it is one of real numbers."""
    try:
        array = xp.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} is not an array of numbers: {error}") from error
    if not np.can_cast(array.dtype, np.float64):
        raise InputError(f"{what} holds {array.dtype} values; give an array of numbers.")
    return array


def _leading(what: str, array: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The batch axes of an array that has to end in `shape`."""
    axes = array.ndim - len(shape)
    if axes < 0 or array.shape[axes:] != shape:
        raise InputError(
            f"{what} has shape {array.shape}, but this agent reads {shape}, or a batch of those."
        )
    return array.shape[:axes]
