"""What the user asked to train."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from espjax.envs import grid_map, shaping
from espjax.envs.grid_world import GridParams
from espjax.errors import InputError, StoreError
from espjax.experiment import Experiment
from espjax.inputs import with_files_read
from espjax.settings import Rule
from espjax.store.plan import Base, Config, Plan
from espjax.store.settings_data import RETIRED, X64, Settings, differences, is_class, is_code, same
from espjax.store.values import from_data, named, to_data
from espjax.training.tracing import static_values

MOST_RUNS = 1_000_000
TO_LOAD = (
    "Restore what differs. Curves, `status` and `report` need no code. To run the stored weights "
    "with today's code all the same, call load(DIR, check_code=False), or add --changed-code."
)


@dataclasses.dataclass(frozen=True)
class Request:
    """Each experiment, under each set of changes that applies to it, with every seed."""

    experiments: Sequence[Experiment]
    changes: Sequence[tuple[int, Mapping[str, Any]]]  # an index into `experiments`, and settings
    seeds: Sequence[int]

    @functools.cached_property
    def resolved(self) -> list[Experiment]:
        """The experiment of each entry of `changes`."""
        check_size(len(self.changes), len(self.seeds))
        resolved = [self.experiments[base].set(with_files_read(own)) for base, own in self.changes]
        for start in {experiment.loop.goals.start for experiment in resolved}:
            start.check_seeds(self.seeds)
        return resolved

    @functools.cached_property
    def swept(self) -> set[str]:
        return {path for _, changes in self.changes for path in changes}

    @functools.cached_property
    def bases(self) -> list[Base]:
        return [base_of(experiment) for experiment in self.experiments]

    @functools.cached_property
    def configs(self) -> list[Config]:
        objects: dict[int, Any] = {}  # A grid uses each object in many of its points.

        def data(value: Any) -> Any:
            stored = objects.get(id(value)) or to_data(value)
            return objects.setdefault(id(value), stored) if isinstance(stored, dict) else stored

        return [
            Config(base, {path: data(experiment.setting(path)) for path in changes})
            for (base, changes), experiment in zip(self.changes, self.resolved, strict=True)
        ]

    @functools.cached_property
    def groups(self) -> list[int]:
        """A number for each entry, equal for those that can train in step."""

        def kind(base: int, experiment: Experiment) -> tuple:
            leaves, structure = jax.tree.flatten((experiment.agent, experiment.env))
            return base, static_values(structure), structure, *map(type, leaves), experiment.loop

        numbers: dict[tuple, int] = {}
        kinds = map(kind, (base for base, _ in self.changes), self.resolved)
        return [numbers.setdefault(each, len(numbers)) for each in kinds]


def check_size(settings: int, seeds: int) -> None:
    if settings * seeds > MOST_RUNS:
        raise InputError(
            f"{settings:,} settings × {seeds:,} seeds is over the limit of {MOST_RUNS:,} runs."
        )


def settings_data(experiment: Experiment) -> Settings:
    """An experiment's settings, and what else is not in its programs, as a folder stores them."""
    data, env = {path: to_data(v) for path, v in experiment.settings.items()}, experiment.env
    if not dataclasses.is_dataclass(env.params):  # Only the fields of a dataclass are settings.
        data["env.params.class"] = named("parameters", env.params)
    if isinstance(env.gymnax, shaping.ShapedReward | shaping.PotentialShaping):
        data["env.shaping.class"] = {"object": type(env.gymnax).__name__}
    return data | {X64: jax.enable_x64.value}


def base_of(experiment: Experiment) -> Base:
    preset: dict[str, Any] = {}
    if experiment.preset:
        left = experiment.left_to_preset
        changed = [path for path in experiment.settings if path not in left]
        preset = {"name": list(experiment.preset.name), "changed": changed}
    return Base(experiment.name, experiment.env.name, settings_data(experiment), preset)


def default_settings(experiment: Experiment) -> dict[str, Any]:
    """The default of each setting, which a folder is taken to have had if it lacks that setting."""
    parts = {"agent": experiment.agent, "loop": experiment.loop, "env": experiment.env.params}
    return {"env.sticky_actions": 0.0, X64: False} | {  # These two are not fields of a class.
        f"{part}.{name}": default
        for part, holder in parts.items()
        for name, default in _defaults(holder)
    }


def _defaults(holder: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(holder) if dataclasses.is_dataclass(holder) else ():
        if "group" in field.metadata:
            yield from _defaults(getattr(holder, field.name))
        elif field.default is not dataclasses.MISSING:
            yield field.name, field.default


def renamed(plan: Plan, config: int, at_hand: Settings) -> Settings:
    """A config's settings, with the names that its functions and classes have in `at_hand`.

    Where a plan has a record of the code, that decides, and a name may change. A swept object keeps
    its name, which tells it from the others.
    """
    stored = plan.settings(config)
    named = [path for path in stored if is_code(stored[path]) and is_code(at_hand.get(path))]
    free = [path for path in named if config in plan.code_index and path not in plan.swept]
    return stored | {path: at_hand[path] for path in free}


def restore(base: Experiment, stored: Mapping[str, Any], imports: Sequence[str] = ()) -> Experiment:
    """`base` with stored settings. The user's own objects come from it, or from `imports`.

    JAX's mode may differ from the stored one, as agents work in 32 bits in both.
    """
    at_hand, held = base.settings, settings_data(base)
    newer = {p: v for p, v in default_settings(base).items() if p in at_hand and p not in stored}
    changes = {p: value for p, value in newer.items() if held[p] != to_data(value)}
    for path, data in stored.items():
        settable = not (is_class(path) or path == X64 or (path in RETIRED and path not in at_hand))
        if settable and not same(data, held.get(path)):
            changes[path] = from_data(path, data, at_hand.get(path), imports)
            held[path] = to_data(changes[path])
    objects = {path: data for path, data in stored.items() if isinstance(data, dict)}
    if lines := differences(objects, held):
        raise other_experiment(lines)
    if "env.map" in changes and isinstance(base.env.params, GridParams):
        changes["env.map"] = grid_map.as_stored(changes["env.map"])
    return base.set(changes)


def other_experiment(lines: str) -> StoreError:
    return StoreError(f"This folder's runs were trained with other settings:\n{lines}\n{TO_LOAD}")


def seed_list(seeds: int | Iterable[int]) -> list[int]:
    """A count means the seeds from 0."""
    if isinstance(seeds, str | Mapping) or not np.iterable(seeds):
        return list(range(Rule(int, low=1, high=MOST_RUNS).read("seeds", seeds)))
    listed = list(itertools.islice(seeds, MOST_RUNS + 1))  # type: ignore[arg-type]
    if len(listed) > MOST_RUNS:
        raise InputError(f"The list of seeds is over the limit of {MOST_RUNS:,} runs.")
    rule = Rule(int, low=0)
    chosen = [rule.read("seed", seed) for seed in listed]
    if not chosen:
        raise InputError("The list of seeds is empty; give a count, or at least one seed.")
    if repeated := [seed for seed, count in collections.Counter(chosen).items() if count > 1]:
        raise InputError(f"Seed {repeated[0]} is listed twice, and would count twice in results.")
    return chosen
