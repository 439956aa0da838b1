"""The plan of a folder: its runs, their settings, and the waves in which they train."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from espjax.errors import StoreError
from espjax.store import files
from espjax.store.code import Code
from espjax.store.settings_data import (
    RETIRED,
    Data,
    Settings,
    differences,
    essence,
    without_modules,
)
from espjax.store.upgrade.plans import upgraded

FORMAT = 4


class Base(NamedTuple):
    """An algorithm on an environment, with every setting resolved."""

    algorithm: str
    env: str
    settings: Settings
    # The `name` of the preset that it came from, and the paths that the user `changed`, if any.
    preset: Mapping[str, Any] = {}


class Config(NamedTuple):
    """A base, with the values that its swept settings take."""

    base: int
    settings: Settings


class Wave(NamedTuple):
    """Runs that are in memory together, advance in step and are stored together.

    Once it has begun it keeps its width and network, so that a resume repeats its arithmetic.
    """

    runs: list[int]
    width: int  # how many runs share a vmap
    device: str  # the kind of machine for which that width was chosen
    shard: str  # the shard that trains it, as I/N
    network: str = "plain"  # or "fused", the GPU kernel; or "fused, then plain"
    lengthened: Sequence[int] = ()  # the smaller budgets at which it finished before


@dataclasses.dataclass(frozen=True)
class Plan:
    bases: list[Base] = dataclasses.field(default_factory=list)
    configs: list[Config] = dataclasses.field(default_factory=list)
    runs: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # by id: config, seed
    waves: list[Wave] = dataclasses.field(default_factory=list)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    device: str = ""
    withdrawn: frozenset[int] = frozenset()  # unfinished runs that are no longer asked for
    code: list[Code] = dataclasses.field(default_factory=list)  # of the configs that have begun

    @functools.cached_property
    def ids(self) -> list[int]:
        """The runs that count: all but the withdrawn."""
        return [run for run in range(len(self.runs)) if run not in self.withdrawn]

    @functools.cached_property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(path for config in self.configs for path in config.settings))

    @functools.cached_property
    def wave_from(self) -> dict[int, Wave]:
        """The waves by their first runs, for which their folders are named."""
        return {wave.runs[0]: wave for wave in self.waves}

    @functools.cached_property
    def code_index(self) -> dict[int, int]:
        """For each config whose code is known, its place in `code`."""
        return {config: index for index, code in enumerate(self.code) for config in code.configs}

    def code_of(self, config: int) -> Code | None:
        return self.code[self.code_index[config]] if config in self.code_index else None

    def with_wave(self, changed: Wave) -> "Plan":
        waves = self.wave_from | {changed.runs[0]: changed}
        return dataclasses.replace(self, waves=list(waves.values()))

    def settings(self, config: int) -> Settings:
        base, own = self.configs[config]
        return self.bases[base].settings | own

    def identity(self, config: int) -> Settings:
        """The settings that decide the numbers of a config's runs, as plain data by path.

        The names are under `algorithm` and `env`, without modules. `code_of` gives the rest.
        """
        base = self.bases[self.configs[config].base]
        settings = {path: essence(data) for path, data in self.settings(config).items()}
        settings.pop("loop.snapshots", None)  # Keeping policies changes no result.
        for path, idle in RETIRED.items():
            if settings.get(path, idle) == idle:
                settings.pop(path, None)
        names = {"algorithm": base.algorithm, "env": base.env}
        return settings | {key: without_modules(name) for key, name in names.items()}

    def lengthened(self, run: int) -> tuple[int, ...]:
        """The smaller budgets at which a run finished before.

        Its schedules then ran to those ends, so it is not the run that its last budget gives.
        """
        return self._lengthened.get(run, ())

    @functools.cached_property
    def _lengthened(self) -> dict[int, tuple[int, ...]]:
        longer = (wave for wave in self.waves if wave.lengthened)
        return {run: tuple(wave.lengthened) for wave in longer for run in wave.runs}

    def config_of(self, run: int) -> Config:
        return self.configs[self.runs[run][0]]

    def budget(self, run: int) -> int:
        """The run's `loop.steps`."""
        base, own = self.config_of(run)
        return own.get("loop.steps") or self.bases[base].settings["loop.steps"]

    @property
    def varied(self) -> list[str]:
        """The columns that tell apart the experiments of one algorithm on one environment."""
        return self.swept + ["lengthened_from"] * bool(self._lengthened)

    def describe(self, runs: Iterable[int]) -> pd.DataFrame:
        """A row per run: its id, algorithm, environment, seed and `varied` columns."""

        def row(run: int) -> list[Any]:
            config, seed = self.runs[run]
            base, own = self.bases[self.configs[config].base], self.configs[config].settings
            swept = (own.get(path, base.settings.get(path)) for path in self.swept)
            earlier = [list(self.lengthened(run))] if self._lengthened else []
            return [run, base.algorithm, base.env, seed, *map(_cell, [*swept, *earlier])]

        return pd.DataFrame(
            map(row, runs), columns=["run", "algorithm", "env", "seed", *self.varied]
        )

    def including(
        self, bases: Sequence[Base], configs: Sequence[Config], seeds: Sequence[int]
    ) -> tuple["Plan", list[list[int]]]:
        """The plan with these runs added, and their ids [config][seed].

        Existing runs keep their ids. New ones are in no wave yet.
        """
        swept = list(dict.fromkeys([*self.swept, *(p for c in configs for p in c.settings)]))
        all_bases, places = self._including_bases(bases, swept)

        def identity(base: int, settings: Settings) -> tuple:
            return base, *(_cell(essence(settings.get(path))) for path in swept)

        known = {identity(c.base, self.settings(i)): i for i, c in enumerate(self.configs)}
        all_configs, ids = list(self.configs), {run: i for i, run in enumerate(self.runs)}
        wanted = []
        for base, own in configs:
            settings = bases[base].settings | own
            config = known.setdefault(identity(places[base], settings), len(all_configs))
            if config == len(all_configs):
                values = {path: settings[path] for path in swept if path in settings}
                all_configs.append(Config(places[base], values))
            wanted.append([ids.setdefault((config, seed), len(ids)) for seed in seeds])
        _check_namesakes(all_bases, all_configs, swept)
        withdrawn = self.withdrawn.difference(*wanted)
        grown = dataclasses.replace(self, bases=all_bases, configs=all_configs, runs=list(ids))
        return dataclasses.replace(grown, withdrawn=withdrawn), wanted

    def _including_bases(
        self, bases: Sequence[Base], swept: Sequence[str]
    ) -> tuple[list[Base], list[int]]:
        stored = {base[:2]: base for base in self.bases}
        asked = {base[:2]: base for base in bases}
        if asked.keys() - stored.keys() and stored.keys() - asked.keys():
            held, new = (", ".join(map(" on ".join, pairs)) for pairs in (stored, asked))
            raise StoreError(f"This folder holds {held}, not {new}. Choose another folder.")
        for pair in (pair for pair in asked if pair in stored):
            if lines := differences(stored[pair].settings, asked[pair].settings, swept):
                raise StoreError(
                    f"This folder holds {' on '.join(pair)} with other settings or code:\n{lines}\n"
                    "Only seeds and swept values can be added. Restore what differs, or "
                    "choose another folder."
                )
        merged = stored | {pair: base for pair, base in asked.items() if pair not in stored}
        return list(merged.values()), [list(merged).index(base[:2]) for base in bases]

    def to_json(self) -> str:
        fields = {
            "format": FORMAT,
            "versions": self.versions,
            "device": self.device,
            "experiments": [base._asdict() for base in self.bases],
        }
        waves = [wave._asdict() for wave in self.waves]
        lists: dict[str, Any] = {"configs": self.configs, "runs": self.runs, "waves": waves}
        lists["withdrawn"] = sorted(self.withdrawn)
        lists["code"] = [code._asdict() for code in self.code]
        # The long lists take a line each, so that the settings above them stay readable.
        tail = "".join(f',\n  "{name}": {json.dumps(rows)}' for name, rows in lists.items())
        return f"{json.dumps(fields, indent=2).removesuffix(chr(10) + '}')}{tail}\n}}\n"

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        data = upgraded(files.versioned(text, FORMAT, "folder"))
        plan = cls(
            [Base(**base) for base in data["experiments"]],
            [Config(*config) for config in data["configs"]],
            [(config, seed) for config, seed in data["runs"]],
            [Wave(**w | {"lengthened": tuple(w.get("lengthened", ()))}) for w in data["waves"]],
            data["versions"],
            data["device"],
            frozenset(data["withdrawn"]),
            [Code(**code) for code in data["code"]],
        )
        if not plan._is_consistent():
            raise ValueError("its runs, waves and settings do not agree")
        return plan

    def _is_consistent(self) -> bool:
        placed, ids = [run for wave in self.waves for run in wave.runs], range(len(self.runs))
        return (
            len(placed) == len(set(placed).intersection(ids))
            and self.code_index.keys() <= {*range(len(self.configs))}
            and all(wave.runs and wave.width > 0 for wave in self.waves)
            # This also checks that every index is in range.
            and all(self.budget(run) > 0 for run in ids)
        )


def _check_namesakes(bases: list[Base], configs: list[Config], swept: list[str]) -> None:
    """Refuse two different swept objects with one name, since results tell them apart by name."""
    seen: dict[tuple, Data] = {}
    for (base, own), path in itertools.product(configs, swept):
        if isinstance(data := own.get(path, bases[base].settings.get(path)), dict):
            first = seen.setdefault((base, path, data["object"]), data)
            if lines := differences({path: first}, {path: data}):
                raise StoreError(
                    f"Two swept values have one name:\n{lines}\nIf you have edited it since this "
                    "folder began, restore it or choose another folder. Else name them apart."
                )


def _cell(data: Data) -> Any:
    if isinstance(data, dict):
        return data["object"]
    return json.dumps(data) if isinstance(data, list) else data
