"""The options that load a folder's runs and pick one of them."""

import dataclasses
import functools
import json
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from espjax.cli import output
from espjax.errors import InputError, StoreError
from espjax.store.text import expand

if TYPE_CHECKING:
    from espjax.experiment import Experiment
    from espjax.explanations.explainer import Features
    from espjax.runs import Run, Runs

Seed = Annotated[int | None, typer.Option(metavar="S", help="The run with this seed.")]
RunId = Annotated[
    int | None, typer.Option("--run", metavar="ID", help="The run with this id in curves.csv.")
]
Snapshot = Annotated[
    int | None, typer.Option(metavar="N", help="The policy as it was kept at this training step.")
]
EpisodeNumber = Annotated[
    int, typer.Option("--episode", metavar="N", min=0, help="Each number is another episode.")
]
FeatureSet = Annotated[
    str | None,
    typer.Option(
        "--features", metavar="SET", help="The features: a set's name, or module:attribute."
    ),
]
Opponents = Annotated[
    list[str] | None,
    typer.Option(
        "--opponent", metavar="DIR[:RUN]", help="Tug-of-War against these frozen runs, or a player."
    ),
]
ChangedCode = Annotated[
    bool,
    typer.Option("--changed-code", help="Run the stored weights though your code has changed."),
]

_MOST_LISTED = 10
_OF_OPPONENT = "env.opponent", "env.policy", "env.pool"


@dataclasses.dataclass(frozen=True)
class Source:
    """A run folder, with the options that say how to load its runs."""

    folder: Path
    imports: Sequence[str] = ()
    step: int | None = None
    feature_set: str | None = None
    opponents: Sequence[str] = ()
    changed_code: bool = False

    @property
    def options(self) -> list[str]:
        """The options that change what is measured, as words of a command line."""
        given = [("--step", self.step), ("--features", self.feature_set)]
        given += [("--opponent", opponent) for opponent in self.opponents]
        words = [str(word) for pair in given if pair[1] is not None for word in pair]
        return words + ["--changed-code"] * self.changed_code

    def command(self, name: str, *more: object) -> str:
        """Another espjax command on the same runs, to suggest to the user."""
        imports = output.import_options(self.imports)
        words = name, os.fspath(self.folder), *map(str, more), *self.options, *imports
        return shlex.join(["espjax", *words])

    @functools.cached_property
    def features(self) -> "Features":
        from espjax.store.values import resolve

        if self.feature_set is None or ":" not in self.feature_set:
            return self.feature_set
        found = resolve("--features", self.feature_set)
        return found() if callable(found) else found

    @functools.cached_property
    def runs(self) -> "Runs":
        runs = self._load(self.folder)
        if self.opponents:
            return self._against_opponents(runs)
        if all(base.settings.get("env.opponent") == "pool" for base in runs.plan.bases):
            raise InputError(
                f"The runs of {self.folder} trained against frozen ones, which it does not hold; "
                "name their folder with --opponent DIR, or one of its runs with DIR:RUN."
            )
        return runs

    def _load(self, folder: Path | str) -> "Runs":
        from espjax import api

        return api.load(folder, imports=self.imports, check_code=not self.changed_code)

    def _against_opponents(self, runs: "Runs") -> "Runs":
        from espjax import presets, selfplay
        from espjax.envs.tug_of_war.opponents import PLAYERS
        from espjax.runs import Runs
        from espjax.store.settings_data import without_code
        from espjax.training.request import restore

        plan, (first, *others) = runs.plan, self.opponents
        built_in = not others and first in (*PLAYERS, "mixed")
        opponent = first if built_in else [r for each in self.opponents for r in self._frozen(each)]

        @functools.cache
        def rebuild(config: int) -> "Experiment":
            base, stored = plan.bases[plan.configs[config].base], plan.settings(config)
            blank = presets.blank(base.algorithm, base.env, imports=self.imports)
            own = {path: value for path, value in stored.items() if path not in _OF_OPPONENT}
            own = without_code(own) if self.changed_code else own
            return selfplay.against(restore(blank, own, self.imports), opponent)

        return Runs(plan, runs.waves, rebuild)

    def _frozen(self, text: str) -> list["Run"]:
        folder, colon, run = text.rpartition(":")
        if not (colon and run.isdecimal()):
            return list(self._load(text))
        runs = self._load(folder)
        return [runs[runs.ids.index(matching(runs, None, int(run))[0])]]


class Choice(NamedTuple):
    run: "Run"
    label: str  # distinguishes it from the other runs of its folder


def choose(
    runs: "Runs", seed: int | None, run_id: int | None, step: int | None, favoured: str = ""
) -> Choice:
    """The run that was asked for. By default, the first that has trained without diverging.

    Where there is a choice, algorithms whose names start with `favoured` come first.
    """
    asked = matching(runs, seed, run_id)
    algorithms = zip(asked, runs.plan.describe(asked)["algorithm"], strict=True)
    asked = [each for each, name in algorithms if name.startswith(favoured)] or asked
    if seed is not None and len(asked) > 1:
        lines = [f"  --run {each}: {_label(runs, each)}" for each in asked[:_MOST_LISTED]]
        lines += ["  and more, in curves.csv"] * (len(asked) > _MOST_LISTED)
        raise InputError(f"{len(asked)} runs have seed {seed}; pick one:\n" + "\n".join(lines))

    curves = runs.curves if step is None else runs.curves[runs.curves["step"] <= step]
    diverged = curves[curves["diverged"].astype(bool)].groupby("run")["step"].min()
    sound = [each for each in asked if each not in diverged.index]
    if not sound:
        others = f"All {len(asked)} runs diverged. " if len(asked) > 1 else ""
        raise StoreError(
            f"{others}Run {asked[0]} ({_label(runs, asked[0])}) diverged by step "
            f"{diverged[asked[0]]:,}: its values have blown up. Pick another with --seed, an "
            "earlier snapshot with --step, or train with a lower agent.learning_rate."
        )
    started = {each for wave in runs.waves for each in wave.runs}
    chosen = next((each for each in sound if each in started), sound[0])
    run = runs.at(runs.ids.index(chosen), step)
    if len(asked) > 1:
        skipped = f", leaving out {len(asked) - len(sound)} that diverged" * (sound != asked)
        flag = "--seed" if len(runs.plan.configs) == 1 else "--run"
        print(
            f"This is the first of {len(sound)} runs{skipped}; {flag} picks another.",
            file=sys.stderr,
        )
    return Choice(run, f"{_label(runs, chosen)}, trained for {run.step:,} steps")


def read_observation(text: str) -> Any:
    """The numbers of `--observation`: a list as in `--set`, JSON, or `@FILE` for either."""
    from espjax.settings import split_list

    source = expand(text)
    items = None if source.lstrip().startswith("[") else split_list("--observation", source)
    try:
        if items is None:
            return json.loads(source)
        return [float(item.replace("\N{MINUS SIGN}", "-")) for item in items]
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--observation {text:.60} is not a list of numbers, such as 0,0.5,-0.1,2: {error}."
        ) from error


def matching(runs: "Runs", seed: int | None, run_id: int | None) -> list[int]:
    """The ids of the runs that fit `--seed` and `--run`. There is at least one."""
    if run_id is not None and run_id not in runs.ids:
        has_gaps = runs.ids[-1] >= len(runs)
        listed = output.some(runs.ids) if has_gaps else f"0 to {runs.ids[-1]}"
        raise InputError(f"There is no run {run_id}; this folder has runs {listed}.")
    seeds = {each: runs.plan.runs[each][1] for each in (runs.ids if run_id is None else [run_id])}
    if found := [each for each in seeds if seed in (None, seeds[each])]:
        return found
    listed = output.some(sorted(set(seeds.values())))
    holder = "This folder" if run_id is None else f"Run {run_id}"
    raise InputError(f"{holder} has no seed {seed}, only {listed}.")


def _label(runs: "Runs", run: int) -> str:
    config, seed = runs.plan.config_of(run), runs.plan.runs[run][1]
    base = runs.plan.bases[config.base]
    changes = (f"{path}={value}" for path, value in config.settings.items())
    return ", ".join([f"{base.algorithm} on {base.env}", *changes, f"seed {seed}"])
