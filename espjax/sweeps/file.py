"""A sweep as a TOML file. docs/sweeps.md gives the format."""

import dataclasses
import functools
import itertools
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espjax import presets
from espjax.errors import InputError, unknown
from espjax.experiment import Experiment
from espjax.store.text import expand, read_text
from espjax.sweeps.api import Subject, make_request
from espjax.sweeps.space import Point, Space, check_regular, paths
from espjax.training.request import Request, seed_list

_TABLES = ("set", "grid", "sample")
_KEYS = ("algorithm", "env", "variant", "seeds", "steps", *_TABLES)
_DEEPEST = 24  # tables and lists within each other


@dataclasses.dataclass(frozen=True)
class SweepFile:
    """What a file says, as plain data. It no longer depends on that file or those it names."""

    algorithms: list[str]
    envs: list[str]
    variant: str | None
    seeds: list[int]
    fixed: Point
    space: Space

    @classmethod
    def read(cls, path: Path) -> "SweepFile":
        table = read_table(path)
        if "tune" in table:
            raise InputError(f"{path} has a [tune] table; run it with `espjax tune`.")
        return cls.from_table(table, path)

    @classmethod
    def from_table(cls, table: dict[str, Any], path: Path, also: Sequence[str] = ()) -> "SweepFile":
        """`also` are keys that the caller reads."""
        for key in (key for key in table if key not in (*_KEYS, *also)):
            if key.partition(".")[0] in ("agent", "loop"):
                raise InputError(f"{path} has {key} settings at its top; put them under [set].")
            raise unknown(f"key in {path}:", key, (*_KEYS, *also))
        own = {name: expand(table.get(name), path.parent) for name in _TABLES}
        fixed = {} if own["set"] is None else paths("set", own["set"])
        if "steps" in table and fixed.setdefault("loop.steps", table["steps"]) != table["steps"]:
            raise InputError(f"{path} gives both steps and loop.steps; keep one.")
        for name, value in fixed.items():
            check_regular(name, value)
        if not isinstance(variant := table.get("variant"), str | None):
            raise InputError(f'variant = {variant!r} is not one name, such as "paper".')
        return cls(
            _names(table, "algorithm", "dqn"),
            _names(table, "env", "CartPole-v1"),
            variant,
            seed_list(table.get("seeds", 1)),
            fixed,
            Space.read(own["grid"], own["sample"]),
        )

    def request(self) -> Request:
        return make_request(self.subjects(), self.fixed, self.space, self.seeds)

    def subjects(self) -> list[Subject]:
        """Each algorithm on each environment, starting from that pair's own preset."""

        def build(algorithm: str, env: str, changes: Point) -> Experiment:
            return presets.preset(algorithm, env, variant=self.variant, changes=changes)

        return [
            Subject(presets.blank(*pair), functools.partial(build, *pair))
            for pair in itertools.product(self.algorithms, self.envs)
        ]


def read_table(path: Path) -> dict[str, Any]:
    """A TOML file's top table. An error quotes the line."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip() if place else ""
        hint = " A number has no commas, as in 100_000 or 0.99." * bool(re.search(r"\d,\d", line))
        quoted = f"\n  {line!r:.200}" * bool(line)
        raise InputError(f"{path} is not valid TOML: {error}.{hint}{quoted}") from error
    _check_depth(path, table)
    return table


def _check_depth(path: Path, value: Any, keys: tuple[str, ...] = ()) -> None:
    if len(keys) > _DEEPEST:
        raise InputError(
            f"{path}: {'.'.join(keys[:4]):.60}... is nested more than {_DEEPEST} deep; a setting "
            "has a path such as agent.discount."
        )
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_depth(path, item, (*keys, str(key)))


def _names(table: dict[str, Any], key: str, example: str) -> list[str]:
    given = table.get(key)
    names: list[Any] = given if isinstance(given, list) else [given]
    if not (names and all(isinstance(name, str) for name in names)):
        problem = f"{key} is missing" if given is None else f"{key} = {given!r} is not a name"
        raise InputError(
            f'{problem}; write {key} = "{example}", or a list of names, above the first [table].'
        )
    return names
