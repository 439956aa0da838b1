"""A sweep, from a Python call or from a TOML file. docs/sweeps.md gives the file's format."""

import collections
import dataclasses
import functools
import itertools
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from espjax import api, presets, settings
from espjax.errors import InputError, unknown
from espjax.experiment import Experiment
from espjax.loops import Pace
from espjax.runs import Runs
from espjax.store.folder import Folder, Shard
from espjax.store.settings_data import differences, same
from espjax.store.text import expand, read_text
from espjax.sweeps.space import Point, Space, check_regular, paths
from espjax.training import tracing
from espjax.training.limits import checked_schedule
from espjax.training.machine import Machine
from espjax.training.request import Request, check_size, seed_list, settings_data

_TABLES = ("set", "grid", "sample")
_KEYS = ("algorithm", "env", "variant", "seeds", "steps", *_TABLES)
_DEEPEST = 24  # levels of nested tables and lists


class Subject(NamedTuple):
    """What is swept: an algorithm on an environment, before any setting is changed."""

    example: Experiment  # shows which settings exist. Its values need not be valid together
    build: Callable[[Point], Experiment]  # makes the checked experiment with some changes


def sweep(
    experiment: Experiment | Sequence[Experiment],
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    steps: int | None = None,
    out: api.Location | None = None,
    *,
    sample: Mapping[str, Any] | None = None,
    shard: str | None = None,
    **options: Any,
) -> Runs:
    """Train every combination of the grid's values, the sample's draws and the seeds.

    Args:
        experiment: One experiment, or a list, such as a method and its ablations. Each takes those
            swept settings that it has.
        grid: The values of each swept setting, like `{"agent.discount": [0.9, 0.99]}`.
        seeds: A count, which starts from 0, or the seeds themselves.
        steps: Environment steps for each run, in place of `loop.steps`.
        out: A folder to store the runs in. The same call then resumes them.
        sample: Settings to draw at random, like
            `{"count": 20, "agent.learning_rate": {"log_uniform": [1e-5, 1e-2]}}`.
        shard: `"I/N"` trains one of N shares of the runs, into the same `out`.
        **options: As for `train`.

    Returns:
        The runs, with the seeds of each setting next to each other.
    """
    listed: Any = experiment if isinstance(experiment, list | tuple) else [experiment]
    examples = [api.prepared(each, None) for each in listed]
    fixed = {} if steps is None else {"loop.steps": steps}
    subjects = [Subject(example, example.set) for example in examples]
    request = make_request(subjects, fixed, Space.read(grid, sample), seed_list(seeds))
    return api.run_request(request, out, shard=shard, **options)


def make_request(
    subjects: Sequence[Subject], fixed: Point, space: Space, seeds: Sequence[int]
) -> Request:
    """Every run of a sweep. Each fixed or swept setting applies to the subjects that have it."""
    known = check_known([subject.example for subject in subjects], fixed, space.paths)
    spaces = [space.only(own) for own in known]
    check_size(sum(own.size for own in spaces), len(seeds))
    experiments, points = [], []
    for (example, build), own, has in zip(subjects, spaces, known, strict=True):
        points.append(own.points(functools.partial(is_integer, example)))
        # The fixed settings may be valid only together with the swept ones.
        first = {path: value for path, value in fixed.items() if path in has} | points[-1][0]
        try:
            experiments.append(build(first))
        except InputError as error:
            raise InputError(f"{example.name} on {example.env.name}: {error}") from error
    # A folder holds one experiment for each algorithm and environment, with changes to it.
    namesakes = collections.defaultdict(list)
    for index, experiment in enumerate(experiments):
        namesakes[experiment.name, experiment.env.name].append(index)
    changes = []
    for base, indices in enumerate(namesakes.values()):
        ablated = _ablations([experiments[index] for index in indices])
        for index, own_values in zip(indices, ablated, strict=True):
            changes += [(base, own_values | point) for point in points[index]]
    return Request([experiments[indices[0]] for indices in namesakes.values()], changes, seeds)


def _ablations(experiments: Sequence[Experiment]) -> list[Point]:
    """For experiments with the same names, each one's values of the settings that differ."""
    if len(experiments) == 1:
        return [{}]
    first, stored = experiments[0], [settings_data(experiment) for experiment in experiments]
    name = f"{first.name} on {first.env.name}"
    every = dict.fromkeys(path for own in stored for path in own)
    differing = [p for p in every if not all(same(own.get(p), stored[0].get(p)) for own in stored)]
    points = []
    for experiment in experiments:
        own = experiment.settings
        points.append({path: own[path] for path in differing if path in own})
        alike = own.keys() == first.settings.keys() and len(points[-1]) == len(differing)
        if not (alike and _same_programs(first.set(points[-1]), experiment)):
            raise InputError(
                f"Two experiments are called {name}, but differ in more than their settings. Give "
                'each its own name, as in experiment.replace(algorithm="mine").'
            )
    if any(not differences(*pair) for pair in itertools.combinations(stored, 2)):
        raise InputError(f"{name} is listed twice with the same settings; keep one.")
    return points


def _same_programs(one: Experiment, other: Experiment) -> bool:
    first, second = tracing.of(one), tracing.of(other)
    return first is second or first.digest(Pace()) == second.digest(Pace())


def check_known(
    examples: Sequence[Experiment], fixed: Point, swept: Collection[str]
) -> list[set[str]]:
    """The settings that each example has. A path that none of them has is refused."""
    if not examples:
        raise InputError("There is nothing to sweep; give at least one experiment.")
    known = [set(example.settings) for example in examples]
    # A baseline that ignores features trains once, and not again for each set of features.
    if any(example.agent.uses_features for example in examples):
        for example, own in zip(examples, known, strict=True):
            if not example.agent.uses_features:
                own.discard("env.features")
    for path in [*fixed, *swept]:
        if path in ("algorithm", "env", "variant", "seeds", "steps", "trials"):
            raise InputError(f"{path} is not a setting; in a file it goes above the first [table].")
        if not any(path in own for own in known):
            raise unknown("setting", path, set().union(*known))
        if path in fixed and path in swept:
            raise InputError(f"{path} is both set and swept; keep one of the two.")
    return known


def is_integer(experiment: Experiment, path: str) -> bool:
    part, _, name = path.partition(".")
    holder = experiment.env.params if part == "env" else getattr(experiment, part)
    rule = settings.rule_of(holder, name)
    return rule is not None and rule.kind in (int, tuple)


@dataclasses.dataclass(frozen=True)
class SweepFile:
    """The contents of a sweep file and of the files that it names, so it can be sent to a task."""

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
        """Check a parsed file. `also` lists further keys to allow, which the caller reads."""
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

    def check(self, out: Path, machine: Machine) -> None:
        """Raise what training into `out` on this machine would raise, and write nothing."""
        checked_schedule(self.request(), Folder(out), machine, Shard())

    def run(self, out: Path, **options: Any) -> Runs:
        return api.run_request(self.request(), out, **options)

    def subjects(self) -> list[Subject]:
        """Each algorithm on each environment, starting from that pair's own preset."""

        def build(algorithm: str, env: str, changes: Point) -> Experiment:
            return presets.preset(algorithm, env, variant=self.variant, changes=changes)

        return [
            Subject(presets.blank(*pair), functools.partial(build, *pair))
            for pair in itertools.product(self.algorithms, self.envs)
        ]


def read_table(path: Path) -> dict[str, Any]:
    """Parse a TOML file. The message of a syntax error quotes its line."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip() if place else ""
        message = f"{path} is not valid TOML: {error}."
        if re.search(r"\d,\d", line):
            message += " A number has no commas, as in 100_000 or 0.99."
        raise InputError(f"{message}\n  {line!r:.200}" if line else message) from error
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
