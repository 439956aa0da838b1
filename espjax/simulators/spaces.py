"""The spaces of Gymnasium and of gymnax, as parts that each hold one array."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from espjax.errors import InputError

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")


class Part(NamedTuple):
    """A space that holds no others."""

    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    kind: str

    @classmethod
    def of(cls, space: Any) -> "Part":
        names = [kind.__name__ for kind in type(space).__mro__]
        if not (known := [name for name in names if name in _KINDS]):
            raise InputError(
                f"A space must be a {', '.join(_KINDS)}, Dict or Tuple, and not {names[0]}; "
                "wrap the environment so that it has one of those."
            )
        return cls(space, tuple(space.shape), np.dtype(space.dtype), known[0])

    @property
    def is_choice(self) -> bool:
        """Whether each entry is one of a few whole numbers, and not a place in a Box."""
        return self.kind != "Box"

    @property
    def bounds(self) -> list[np.ndarray]:
        """The lowest and highest values [size]. A Box's may be traced, and then cannot be read."""
        space = self.space
        if self.kind == "Box":
            low, high = space.low, space.high
        elif self.kind == "MultiBinary":
            low, high = 0, 1
        else:
            low = np.asarray(getattr(space, "start", 0), int)
            high = low + np.asarray(space.n if self.kind == "Discrete" else space.nvec, int) - 1
        return [np.broadcast_to(np.asarray(end, float), self.shape).ravel() for end in (low, high)]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def parts(space: Any) -> list[Part]:
    """The parts in JAX's order, in which a dictionary's keys are sorted."""
    inside = _inside(space)
    return (
        [part for each in inside.values() for part in parts(each)] if inside else [Part.of(space)]
    )


def bounds(space: Any) -> np.ndarray:
    """The lowest and the highest value of each entry: [2, entries]."""
    return np.hstack([part.bounds for part in parts(space)])


def size(space: Any) -> int:
    return sum(part.size for part in parts(space))


def is_whole(space: Any) -> np.ndarray:
    """Which entries are whole numbers."""
    return np.hstack([[part.dtype.kind != "f"] * part.size for part in parts(space)])


def names(space: Any, prefix: str = "") -> list[str]:
    """What to call each entry of a Dict or a Tuple, by the keys that lead to it."""
    if inside := _inside(space):
        return [name for key, each in inside.items() for name in names(each, f"{prefix}{key} ")]
    count = size(space)
    return [f"{prefix}{index}" for index in range(count)] if count > 1 else [prefix.rstrip()]


def split(space: Any, value: Any) -> list[Any]:
    """The array that `value` holds for each part."""
    if not (inside := _inside(space)):
        return [value]
    return [array for key, each in inside.items() for array in split(each, value[key])]


def unflattened(space: Any, vector: Any, cast: Callable[[Any, np.dtype], Any]) -> Any:
    """A value of the space from all of its numbers [..., entries], each part `cast` to its type."""

    def arrays() -> Iterator[Any]:
        start = 0
        for part in parts(space):
            array = vector[..., start : (start := start + part.size)]
            yield cast(array.reshape(vector.shape[:-1] + part.shape), part.dtype)

    return nested(space, arrays())


def nested(space: Any, arrays: Iterator[Any]) -> Any:
    """The inverse of `split`."""
    if not (inside := _inside(space)):
        return next(arrays)
    values = {key: nested(each, arrays) for key, each in inside.items()}
    return values if isinstance(space.spaces, Mapping) else tuple(values.values())


def is_single(space: Any) -> bool:
    """Whether it is one choice, as a Discrete is."""
    return not is_nest(space) and (part := Part.of(space)).is_choice and part.shape == ()


def is_box(space: Any) -> bool:
    return not is_nest(space) and not Part.of(space).is_choice


def is_nest(space: Any) -> bool:
    """Whether it is a Dict or a Tuple. Gymnasium's OneOf holds spaces too, but is neither."""
    return hasattr(space, "spaces") and type(space).__name__ != "OneOf"


def _inside(space: Any) -> dict[Any, Any]:
    if not is_nest(space):
        return {}
    held = space.spaces
    return (
        {key: held[key] for key in sorted(held)}
        if isinstance(held, Mapping)
        else dict(enumerate(held))
    )
