"""Calling the user's functions of an observation, such as `legal_actions` or a feature.

They get it as the environment gives it. One that fits only the agents' flat vector gets that.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax.envs.observations import Layout, flattened
from espjax.errors import InputError
from espjax.types import PyTree

Shape = tuple[int, ...] | None  # of a function's result; None if that is an observation


def call(name: str, fn: Callable, shape: Shape, *observations: PyTree) -> jax.Array:
    """`fn(*observations)` as an array of this shape."""

    def shaped(*observations: PyTree) -> jax.Array:
        if shape is None:
            return flattened(fn(*observations))
        result = jnp.asarray(fn(*observations))
        if result.size != np.prod(shape):
            raise InputError(f"{name} has shape {result.shape}; give it {shape}.")
        return result.reshape(shape)

    try:
        result = shaped(*observations)
    except Exception:
        with contextlib.suppress(Exception):
            return shaped(*map(flattened, observations))
        raise
    if isinstance(observations[0], tuple | list) and _is_ambiguous(shaped, observations):
        raise InputError(
            f"{name} indexes the observation, which may mean its parts or the numbers of all of "
            "them in a row. Unpack the parts first, as in `position, fuel = observation`."
        )
    return result


def of_array(layout: Layout, name: str, fn: Callable | None, shape: Shape) -> Callable | None:
    """Such a function, as one of the agents' array."""
    if fn is None or (layout.is_array and layout.parts[0].dtype == layout.dtype):
        return fn
    return _OfArray(layout, name, fn, shape)


@dataclasses.dataclass(frozen=True)
class _OfArray:
    layout: Layout
    name: str
    fn: Callable
    shape: Shape

    def __call__(self, array: jax.Array, *more: jax.Array) -> jax.Array:
        def read(observation: PyTree) -> Any:
            return self.fn(observation, *more)

        return call(self.name, read, self.shape, self.layout.decode(array))


def _is_ambiguous(fn: Callable, observations: tuple) -> bool:
    """Whether it fits the flat vector too, and there takes other numbers by the same index."""
    indices: list[Any] = []

    class Watched(tuple):
        def __getitem__(self, index: Any) -> Any:
            indices.append(index)
            return super().__getitem__(index)

        def __iter__(self) -> Iterator[PyTree]:
            return map(self.__getitem__, range(len(self)))

    try:
        fn(*map(flattened, observations))
        fn(*map(Watched, observations))
    except Exception:
        return False
    sizes = [sum(map(jnp.size, jax.tree.leaves(part))) for part in observations[0]]
    parts, entries = np.arange(len(sizes)), np.arange(sum(sizes))
    of_parts = (entries[np.isin(parts.repeat(sizes), parts[index])] for index in indices)
    return not all(map(np.array_equal, of_parts, (entries[index].ravel() for index in indices)))
