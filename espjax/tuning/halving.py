"""Successive halving: short runs of every trial, longer ones of the best, and a fresh rerun."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from espjax import presets
from espjax.errors import InputError
from espjax.experiment import Experiment, classes
from espjax.runs import Runs
from espjax.store import files
from espjax.store.folder import Busy, Folder, Shard
from espjax.store.settings_data import essence, same
from espjax.store.tuning import BEST, TuningFolder, rung_name
from espjax.store.waves import WaveRecord
from espjax.sweeps.space import Point
from espjax.training.execution import execute
from espjax.training.machine import Machine
from espjax.training.progress import Progress
from espjax.training.request import Request, settings_data
from espjax.training.schedule import Schedule
from espjax.training.trainer import Options
from espjax.tuning.ranking import leaders, ranked, why_no_winner
from espjax.tuning.study import Study

_POLL_SECONDS = 1.0
_HEAD = "# The winner of a tuning. It was not chosen on these seeds.\n"


class Tuned(NamedTuple):
    """What a tuning found."""

    experiment: Experiment  # the winner, at the full budget
    settings: dict[str, Any]  # its values of the tuned settings
    runs: Runs  # the winner, trained again on fresh seeds. Report these
    trials: pd.DataFrame  # a row per trial and rung, each rung's best first


def run(study: Study, folder: TuningFolder | None, options: Options, shard: Shard) -> Tuned:
    (machine := Machine.local()).check_allocation()
    if folder is None or not folder.exists():
        study.check_memory(machine, options.progress)
    with contextlib.ExitStack() as claim:
        if folder is not None:
            study.resume(folder.record())  # errors come before the folder is touched
            with folder.locks.exclusive():
                claim.enter_context(folder.locks.claim(shard))
        study.store(folder)
        return _Halving(study, folder, options, shard).run()


@dataclasses.dataclass
class _Halving:
    study: Study
    folder: TuningFolder | None
    options: Options
    shard: Shard

    def run(self) -> Tuned:
        study, tables = self.study, [self._first_rung()]
        while True:
            if len(tables) == len(study.record.rungs):
                tables[-1] = self._with_stored_winner_first(tables[-1])
            trials = pd.concat(tables, ignore_index=True)
            if self.folder is not None:
                self.folder.save_trials(trials)
            if failure := why_no_winner(trials, len(study.record.rungs)):
                raise InputError(failure)
            if len(tables) == len(study.record.rungs):
                return self._rerun(int(tables[-1]["trial"][0]), trials)
            survivors = leaders(tables[-1], study.search.survivors(len(tables[-1])))
            tables.append(self._rung(len(tables), survivors, _places(tables[-1])))

    def _first_rung(self) -> pd.DataFrame:
        """Its trials come in several rounds with TPE, or if their number has been raised."""
        study = self.study
        table = self._rung(0, range(len(study.draws)))
        while study.draw_round(_places(table)):
            study.store(self.folder)
            table = self._rung(0, range(len(study.draws)))
        if reasons := list(study.skipped.values()):
            self._say(f"Invalid combinations were skipped ({len(reasons):,}). First: {reasons[0]}")
        return table

    def _rung(
        self, rung: int, trials: Sequence[int], earlier: dict[int, int] | None = None
    ) -> pd.DataFrame:
        search, steps, draws = self.study.search, self.study.record.rungs[rung], self.study.draws
        request = self.study.request((draws[trial] for trial in trials), steps)
        what = f"{len(trials):,} trial{'s' * (len(trials) != 1)} of {steps:,} steps"
        runs, ids = self._train(rung_name(rung), what, request)
        # The area is a mean over the evenly spaced evaluations, without the early ones.
        ends = runs.curves.groupby("run")["step"].transform("max")
        spaced = runs.curves["step"] > ends / (2 * request.experiments[0].loop.evaluations)
        runs_of = dict(zip(trials, ids, strict=True))
        table = ranked(runs.curves[spaced], runs_of, list(search.ranges), search.objective, earlier)
        return pd.DataFrame({"rung": rung, "steps": steps}, table.index).join(table)

    def _with_stored_winner_first(self, rung: pd.DataFrame) -> pd.DataFrame:
        """After an extension, the earlier winner stays unless another trial has beaten it."""
        if self.folder is None:
            return rung
        with self.folder.locks.exclusive():
            stored = _stored_winner(self.folder, self.study, leaders(rung, 1))
        return rung.sort_values(
            "trial", key=lambda t: t != stored, kind="stable", ignore_index=True
        )

    def _rerun(self, winner: int, trials: pd.DataFrame) -> Tuned:
        study = self.study
        point = study.point(study.draws[winner])
        (best,) = Request([study.experiment], [(0, point)], study.seeds).resolved
        if self.folder is not None:
            study.store(self.folder)  # this stops a process whose tuning has since been extended
            _make_way(self.folder, study, winner, best)
        rerun = Request([best], [(0, {})], study.fresh_seeds)
        runs, _ = self._train(BEST, f"trial {winner} on fresh seeds", rerun)
        if self.folder is not None:
            try:
                self.folder.save_winner(sweep_file(study, best, point))
            except InputError as error:
                self._say(f"There is no {self.folder.sweep_file.name}: {error}")
        return Tuned(best, {path: best.setting(path) for path in point}, runs, trials)

    def _train(self, stage: str, what: str, request: Request) -> tuple[Runs, list[list[int]]]:
        self._say(f"{stage}: {what}.")
        callback = self.options.callback
        options = dataclasses.replace(
            self.options,
            callback=(lambda rows: callback(rows.assign(stage=stage))) if callback else None,
            keep_buffer=self.options.keep_buffer and stage == BEST,
        )
        folder = None if self.folder is None else self.folder.stage(stage)
        schedule, waves = _finish_stage(request, folder, options, self.shard)
        return Runs(schedule.plan, waves, schedule.experiment, schedule.group_of), schedule.ids

    def _say(self, line: str) -> None:
        Progress(0, self.options.progress).say(line)


def _places(rung: pd.DataFrame) -> dict[int, int]:
    return dict(zip(rung["trial"], rung["place"], strict=True))


def _stored_winner(folder: TuningFolder, study: Study, trials: list[int]) -> int | None:
    """The one of these trials whose rerun the folder holds, if any."""
    if not folder.stage(BEST).has("plan.json"):
        return None
    stored = folder.stage(BEST).plan().settings(0)
    request = study.request((study.draws[trial] for trial in trials), study.record.rungs[-1])
    for trial, config in zip(trials, request.configs, strict=True):
        if all(same(stored[path], data) for path, data in config.settings.items()):
            return trial
    return None


def _make_way(folder: TuningFolder, study: Study, winner: int, best: Experiment) -> None:
    """Clear away what an extension has outdated: another winner, or a file with fewer seeds."""
    with folder.locks.exclusive():
        if not folder.stage(BEST).has("plan.json"):
            return
        seeds = [seed for _, seed in folder.stage(BEST).plan().runs]
        if _stored_winner(folder, study, [winner]) is None:
            folder.retire_winner()
        elif seeds != study.fresh_seeds and folder.sweep_file.exists():
            texts = sweep_file(study, best, study.point(study.draws[winner]), seeds)
            if files.read(folder.sweep_file, str) == texts[folder.sweep_file.name]:  # not edited
                folder.sweep_file.unlink()


def _finish_stage(
    request: Request, folder: Folder | None, options: Options, shard: Shard
) -> tuple[Schedule, Sequence[WaveRecord]]:
    """Train this shard's share, and then any share that no process holds, until all are done.

    So a shard waits only for live processes, and never for a task that is queued or pre-empted.
    """
    if folder is None:
        return execute(request, None, options, shard)
    machine, looks = Machine.local(), 0
    while (schedule := Schedule(request, folder, machine, shard)).unfinished:
        left = {Shard.parse(wave.shard) for wave in schedule.unfinished}
        if free := left - set(folder.running_shards()):
            nearest = min(free, key=lambda other: (other.number - shard.number) % shard.total)
            with contextlib.suppress(Busy):  # another process took it first
                execute(request, folder, options, nearest)
                continue
        looks += 1  # each look reads the folder, so they get rarer during a long wait
        time.sleep(_POLL_SECONDS * min(10, 1 + looks // 10))
    folder.merge_curves()  # a kill may have come just before the last merge
    return schedule, folder.waves()


def sweep_file(
    study: Study, best: Experiment, point: Point, seeds: list[int] | None = None
) -> dict[str, str]:
    """The winner as a sweep file, after any text files that it names. Maps names to texts."""
    import tomli_w

    given, data = study.fixed | point, settings_data(best)

    def written(path: str) -> Any:
        if essence(data[path]) is data[path]:
            return "none" if data[path] is None else data[path]
        if not isinstance(given.get(path), str | os.PathLike):  # a path, as of demonstrations
            raise InputError(f"{path} is an object of your own, which a file cannot hold.")
        return os.fspath(given[path])

    def rebuilt(changes: Point) -> Experiment:
        return presets.preset(best.name, best.env.name, variant=study.variant, changes=changes)

    changes = {path: written(path) for path in ["loop.steps", *given]}
    plain = settings_data(rebuilt(changes))
    changes |= {path: written(path) for path in data if data[path] != plain.get(path)}
    again = rebuilt(changes)
    if settings_data(again) != data or again.made_of != classes(best.agent, best.loop):
        raise InputError("no preset and settings make this experiment.")
    top = {"algorithm": best.name, "env": best.env.name, "variant": study.variant}
    table: dict[str, Any] = {key: value for key, value in top.items() if value is not None}
    table |= {"seeds": seeds or study.fresh_seeds, "steps": changes.pop("loop.steps"), "set": {}}
    texts = {}
    for path, value in changes.items():
        if isinstance(value, str) and value.startswith("@"):  # it would be read as a file's name
            texts[f"{BEST}.{path}.txt"], value = value, f"@{BEST}.{path}.txt"
        part, _, name = path.partition(".")
        table["set"].setdefault(part, {})[name] = value
    return texts | {f"{BEST}.toml": _HEAD + tomli_w.dumps(table)}
