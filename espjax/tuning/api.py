"""A tuning, from a Python call or from a TOML file. docs/tuning.md gives the file's format."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from espjax import api
from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.store.text import expand
from espjax.store.tuning import TuningFolder
from espjax.sweeps.api import Subject, SweepFile, read_table
from espjax.training.machine import Machine
from espjax.training.request import seed_list
from espjax.training.trainer import Options
from espjax.tuning import halving
from espjax.tuning.search import OPTIONS, Search
from espjax.tuning.study import Study


def tune(
    experiment: Experiment,
    ranges: Mapping[str, Any],
    seeds: int | Iterable[int] = 1,
    steps: int | None = None,
    out: api.Location | None = None,
    **options: Any,
) -> halving.Tuned:
    """Find the best settings by successive halving, and train them again on fresh seeds.

    Every trial gets a short run, and the best go on to longer ones. Each of these rungs trains from
    scratch, because a paused long run would be judged before its schedules had ended. A rung is
    left out if it would drop no trial, or if it is a default one that is too short to train.

    Ties go to the other objective, and then to the place in the rung before. Trials that are still
    tied go on together. A combination of settings that is not valid is skipped. If every trial
    diverges, or all have the same returns throughout, there is no winner and an error says so.

    Args:
        experiment: What to tune. If it holds objects of your own, there is no `best.toml`.
        ranges: Like `{"agent.learning_rate": {"low": 1e-5, "high": 0.1, "log": True},
            "agent.discount": [0.9, 0.99]}`. A range includes both ends, and gives integers for a
            setting that takes them. If there are at most `trials` combinations, all are tried.
            The environment's parameters, the budget and the evaluation cannot be tuned.
        seeds: The seeds of every trial, or their count. The fresh seeds follow the highest.
        steps: The budget of the last rung and of the winner.
        out: A folder, in which the same call resumes, and one with more `trials` or `fresh_seeds`
            goes on. It stores the draws, so another version of Optuna changes nothing. A shard
            that has done its share takes over any other share that no live process holds.
        **options: Those of a tuning file, such as `trials`, `objective`, `keep` and `sampler`, and
            those of `train`. `keep` rounds up, and keeps at least two trials. `"tpe"` draws the
            first rung in three rounds. A callback's rows have a column `stage`, and `keep_buffer`
            applies only to the winner's rerun.

    Returns:
        The winning `experiment` and `settings`, its `runs` on fresh seeds, and a table of `trials`.
    """
    search = Search.read(ranges, {name: options.pop(name) for name in OPTIONS if name in options})
    example, fixed = api.prepared(experiment, None), {} if steps is None else {"loop.steps": steps}
    study = Study(Subject(example, example.set), fixed, search, seed_list(seeds))
    return run_study(study, out, **options)


def run_study(
    study: Study, out: api.Location | None = None, *, shard: str | None = None, **options: Any
) -> halving.Tuned:
    folder = None if out is None else TuningFolder(out)
    return halving.run(study, folder, Options(**options), api.shard_of(out, shard))


@dataclasses.dataclass(frozen=True)
class TuningFile:
    """The contents of a tuning file, so it can be sent to a task."""

    sweep: SweepFile
    search: Search

    @classmethod
    def read(cls, path: Path) -> "TuningFile":
        table = read_table(path)
        for name in (name for name in ("grid", "sample") if name in table):
            raise InputError(f"{path} has a [{name}], and a tuning takes ranges under [tune].")
        sweep = SweepFile.from_table(table, path, also=("tune", *OPTIONS))
        if len(sweep.algorithms) > 1 or len(sweep.envs) > 1:
            raise InputError("A tuning is of one algorithm on one env; write a file for each pair.")
        options = {name: table[name] for name in OPTIONS if name in table}
        return cls(sweep, Search.read(expand(table.get("tune", {}), path.parent), options))

    def study(self) -> Study:
        (subject,), sweep = self.sweep.subjects(), self.sweep
        return Study(subject, sweep.fixed, self.search, sweep.seeds, sweep.variant)

    def check(self, out: Path, machine: Machine) -> None:
        """Raise what tuning into `out` on this machine would raise, and write nothing."""
        study = self.study()
        study.resume(TuningFolder(out).record())
        study.check_memory(machine)

    def run(self, out: Path, **options: Any) -> halving.Tuned:
        return run_study(self.study(), out, **options)
