"""The settings that a sweep tries: every point of a grid, with every random sample."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from espjax import settings
from espjax.errors import InputError, unknown
from espjax.settings import Rule
from espjax.store.values import to_data
from espjax.training.request import MOST_RUNS

Point = dict[str, Any]
_KINDS = ("uniform", "log_uniform", "choice")
_DIGITS = 6  # draws are rounded, so that they are readable and the same on every machine


@dataclasses.dataclass(frozen=True)
class Distribution:
    """The values from which one setting is drawn."""

    kind: str  # one of `_KINDS`
    values: list[Any]  # the choices, or the two ends of a range

    def quantile(self, share: float, integer: bool) -> Any:
        """The value below which this share of the draws lie. An integer range has both its ends."""
        if self.kind == "choice":
            return self.values[int(share * len(self.values))]
        low, high = self.values
        first, last = (math.ceil(low), math.floor(high) + 1) if integer else (low, high)
        logarithmic = self.kind == "log_uniform"
        value = first * (last / first) ** share if logarithmic else first + share * (last - first)
        return min(max(math.floor(value), low), high) if integer else rounded(value, low, high)


@dataclasses.dataclass(frozen=True)
class Space:
    grid: dict[str, list[Any]]
    sampled: dict[str, Distribution]
    count: int = 1
    seed: int = 0

    @classmethod
    def read(cls, grid: Any = None, sample: Any = None) -> "Space":
        """Check a `[grid]` and a `[sample]` table, either of which may be missing."""
        axes = {} if grid is None else paths("grid", grid)
        if grid is not None and not axes and sample is None:
            raise InputError(
                "The grid is empty; give a setting's values, as in "
                "agent.discount = [0.9, 0.99], or leave the grid out."
            )
        space = cls({path: distinct_values(path, values) for path, values in axes.items()}, {})
        return space if sample is None else space._with_sample(paths("sample", sample))

    @property
    def paths(self) -> list[str]:
        return [*self.grid, *self.sampled]

    def only(self, known: Collection[str]) -> "Space":
        """The space over these settings alone."""
        sampled = {path: drawn for path, drawn in self.sampled.items() if path in known}
        grid = {path: values for path, values in self.grid.items() if path in known}
        return Space(grid, sampled, self.count if sampled else 1, self.seed)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.grid.values())) * self.count

    def points(self, is_integer: Callable[[str], bool]) -> list[Point]:
        columns = [self._draws(path, is_integer(path)) for path in self.sampled]
        samples = list(zip(*columns, strict=True)) or [()]
        return [
            dict(zip(self.paths, (*values, *sample), strict=True))
            for values in itertools.product(*self.grid.values())
            for sample in samples
        ]

    def _draws(self, path: str, integer: bool) -> list[Any]:
        # Each setting has its own stream, so more draws or more settings keep the earlier values.
        stream = random.Random(f"{self.seed} {path}")
        return [self.sampled[path].quantile(stream.random(), integer) for _ in range(self.count)]

    def _with_sample(self, table: dict[str, Any]) -> "Space":
        if "count" not in table:
            raise InputError("The sample needs a count, such as count = 20.")
        count = Rule(int, low=1, high=MOST_RUNS).read("sample.count", table.pop("count"))
        seed = Rule(int, low=0).read("sample.seed", table.pop("seed", 0))
        sampled: dict[str, Distribution] = {}
        for key, values in table.items():
            path, distribution = _distribution(key, values)
            if path in sampled or path in self.grid:
                raise InputError(f"{path} is swept twice; keep one list or distribution of it.")
            sampled[path] = distribution
        if not sampled:
            raise InputError(
                "The sample draws no setting; add one, as in "
                "agent.learning_rate = { log_uniform = [1e-5, 1e-2] }."
            )
        return Space(self.grid, sampled, count, seed)


def paths(name: str, table: Any) -> dict[str, Any]:
    """A table's values by their full paths, whether its keys are nested or hold dots."""
    if not isinstance(table, Mapping):
        raise InputError(f"{name} must be a table of settings, not {table!r}.")
    flat: dict[str, Any] = {}
    for key, value in table.items():
        part = settings.flatten({key: value})
        if not part:
            raise InputError(f"{name}.{key} is empty; give it a value or remove it.")
        for path in part.keys() & flat.keys():
            raise InputError(f"{name} gives {path} twice; keep one.")
        flat |= part
    return flat


def rounded(value: float, low: float, high: float) -> float:
    return min(max(float(f"{value:.{_DIGITS}g}"), low), high)


def check_regular(path: str, value: Any) -> None:
    """Refuse a ragged list, which no setting can take."""
    try:
        np.shape(value if isinstance(value, list) else ())
    except ValueError as error:
        raise InputError(f"{path} = {value!r} mixes items of different shapes.") from error


def _listed(path: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values):
        raise InputError(
            f"{path} = {values!r} is not a list of values to sweep; put it in brackets, "
            "or set it once, under [set]."
        )
    listed = list(itertools.islice(values, MOST_RUNS + 1))
    if not listed:
        raise InputError(f"{path} has an empty list of values; give at least one.")
    return listed


def distinct_values(path: str, values: Any) -> list[Any]:
    listed, seen = _listed(path, values), set()
    for value in listed:
        check_regular(path, value)
        name = data["object"] if isinstance(data := to_data(value), dict) else repr(data)
        if name in seen:
            raise InputError(
                f"{path} lists {name} twice. A value that is itself a list needs brackets of its "
                "own, as in [[64, 64], [128]]; your own objects need distinct names."
            )
        seen.add(name)
    return listed


def _distribution(key: str, values: Any) -> tuple[str, Distribution]:
    path, _, kind = key.rpartition(".")
    if "." not in path:
        raise InputError(
            f"The sample's {key} needs a distribution: {{ uniform = [LOW, HIGH] }}, "
            "{ log_uniform = [LOW, HIGH] } or { choice = [A, B, C] }."
        )
    if (kind := kind.replace("-", "_")) not in _KINDS:
        raise unknown(f"distribution of {path}:", kind, _KINDS)
    if kind == "choice":
        return path, Distribution(kind, distinct_values(key, values))
    rule = Rule(float, above=0) if kind == "log_uniform" else Rule(float)
    ends = [rule.read(key, end) for end in _listed(key, values)]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise InputError(f"{key} = {values!r} is not a range [LOW, HIGH] with LOW below HIGH.")
    return path, Distribution(kind, ends)
