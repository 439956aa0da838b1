"""What is kept of a wave: its curves, policies and checkpoints."""

import contextlib
import hashlib
import itertools
import json
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from espjax.errors import StoreError
from espjax.store import checkpoints, files, ownership
from espjax.store.checkpoints import Arrays, Rows
from espjax.store.plan import Plan
from espjax.store.settings_data import is_code

_log = logging.getLogger("espjax")
_EDITED = "If you have edited plan.json, undo that"
OF_ANOTHER_PLAN = f"holds other runs or settings than plan.json. {_EDITED}"


class Checkpoint(NamedTuple):
    step: int
    seconds: float  # of training until this step, or NaN if unknown
    carry: Arrays
    curves: pd.DataFrame  # up to this step


class WaveRecord:
    """A wave's curves and policies, in memory. Every array has a row per run."""

    def __init__(self, runs: list[int]) -> None:
        self.runs = runs
        self._curves = pd.DataFrame()
        self._policies: dict[int, Arrays] = {}
        self._budget = 0

    def curves(self) -> pd.DataFrame:
        return self._curves

    def save_curves(self, curves: pd.DataFrame) -> None:
        self._curves = curves

    def last_step(self) -> int:
        """The step of its latest evaluation, or -1."""
        return int(curves["step"].iloc[-1]) if len(curves := self.curves()) else -1

    def policy_steps(self) -> list[int]:
        """The steps at which the agents were kept. The last is the end, if it has come."""
        return sorted(self._policies)

    def policy(self, step: int) -> Arrays:
        return self._policies[step]

    def save_policy(self, step: int, agents: Mapping[str, Rows]) -> None:
        self._policies[step] = {name: rows.joined() for name, rows in agents.items()}

    def checkpoint_steps(self) -> list[int]:
        return []

    def save_checkpoint(
        self, step: int, seconds: float, carry: Mapping[str, Rows], curves: pd.DataFrame
    ) -> None:
        """Do nothing: runs in memory do not outlive their process, so they need no checkpoint."""

    def resume(self) -> Checkpoint | None:
        """The newest sound checkpoint."""
        return None

    def finish(self, plan: Plan) -> None:
        """Mark the wave as done, once its curves and last policy are saved."""
        self._budget = plan.budget(self.runs[0])

    def finished(self, plan: Plan) -> bool:
        """Whether it has had all of its budget, which may have been raised since."""
        return self._budget == plan.budget(self.runs[0])

    def tidy(self) -> None:
        """Remove what a finished wave no longer needs."""


class WaveFolder(WaveRecord):
    """A wave's record on disk, with its checkpoints.

    Its files say whose they are. `runs.json` has a digest of the runs' settings and seeds, and
    the CRC-32 of that file is the wave's mark: the column `wave` of its curves, and the start of
    the zip comment of its policies and checkpoints.
    """

    def __init__(self, path: Path, listing: dict[str, Any]) -> None:
        self.path, self.runs, self._listing = path, listing["runs"], listing
        self._parsed = "", pd.DataFrame()
        if not (_are_counts(self.runs) and self.runs):
            raise ValueError("it has no list of runs")

    @property
    def _mark(self) -> int | None:
        return zlib.crc32(json.dumps(self._listing).encode())

    @staticmethod
    def place(folder: Path, first_run: int) -> Path:
        return folder / "waves" / f"{first_run:06d}"

    @classmethod
    def create(cls, folder: Path, runs: list[int], plan: Plan) -> "WaveFolder":
        # The paths are listed, so that a setting that espjax gains later changes no digest. The
        # name of a function or a class is left out, as it may change while the code stays the same.
        config = plan.runs[runs[0]][0]
        names = {path for path, data in plan.settings(config).items() if is_code(data)}
        paths = sorted(plan.identity(config).keys() - {"loop.steps", *names})
        origin = {"steps": plan.budget(runs[0]), "digest": _digest(plan, runs, paths)}
        wave = cls(cls.place(folder, runs[0]), {"runs": runs, **origin, "of": paths})
        files.write(wave.path / "runs.json", json.dumps(wave._listing))
        return wave

    @staticmethod
    def open(path: Path, make: Callable[[Path, Any], "WaveFolder"]) -> "WaveFolder | None":
        """None if the wave has not begun, though a kill may have left its folder.

        `make` is given the path and the contents of runs.json.
        """
        if all(
            entry.name.startswith(".") or entry.suffix == files.PARTIAL for entry in path.glob("*")
        ):
            return None
        with _advising(path):
            return files.read(_present(path / "runs.json"), lambda s: make(path, json.loads(s)))

    def check(self, plan: Plan) -> None:
        """Refuse a wave of another plan, and one that has lost any of its curves or policies."""
        paths, digest = self._listing.get("of"), self._listing.get("digest")
        if (
            self.path.name != f"{self.runs[0]:06d}"
            or max(self.runs) >= len(plan.runs)
            or (digest and digest != _digest(plan, self.runs, paths or ()))
        ):
            raise damaged(self.path, f"{self.path} {OF_ANOTHER_PLAN}")
        # A job may be writing, so read in the reverse of its order.
        end, curves = self._end(), self.curves()
        if (had := max(end["steps"], self.last_step())) > plan.budget(self.runs[0]):
            fault = f"has had more steps than plan.json says. {_EDITED}: it needs at least {had}"
            raise damaged(self.path, f"{self.path} {fault}")
        with _advising(self.path):
            for step in self.policy_steps():
                self._check_arrays("policy", step)
            if plan.lengthened(self.runs[0]):
                _present(self.path / "finished.json")
            if end["steps"]:
                self._check_end(end, curves)

    def curves(self) -> pd.DataFrame:
        path = self.path / "curves.csv"
        with _advising(self.path):
            return files.read(path, self._whole_curves) if path.exists() else pd.DataFrame()

    def save_curves(self, curves: pd.DataFrame) -> None:
        marked = curves if self._mark is None else curves.assign(wave=self._mark)
        files.write(self._new("curves.csv"), files.to_csv(marked))

    def policy_steps(self) -> list[int]:
        return self._steps("policy")

    def policy(self, step: int) -> Arrays:
        with _advising(self.path):
            return self._load("policy", step)

    def save_policy(self, step: int, agents: Mapping[str, Rows]) -> None:
        self._save("policy", step, agents)

    def checkpoint_steps(self) -> list[int]:
        return self._steps("checkpoint")

    def checkpoint(self, step: int) -> Arrays:
        return self._load("checkpoint", step)

    def save_checkpoint(
        self, step: int, seconds: float, carry: Mapping[str, Rows], curves: pd.DataFrame
    ) -> None:
        text = np.frombuffer(files.to_csv(curves).encode(), np.uint8)
        own = {"curves": Rows(len(text), [text]), "seconds": Rows(1, [np.array([seconds])])}
        self._save("checkpoint", step, {**carry, **own})
        # Keep two checkpoints in case the newer is damaged, and that of an earlier end too.
        had = self.had()
        self._drop([step for step in self.checkpoint_steps() if step > had][:-2])

    def resume(self) -> Checkpoint | None:
        self._drop([])  # Remove half-written files, which may be as large as a checkpoint.
        had = self.had()
        for step in reversed(self.checkpoint_steps()):
            try:
                carry = self.checkpoint(step)
            except StoreError as error:
                aside = self._set_aside(step)
                _log.warning("%s It is now %s; the steps it held are run again.", error, aside)
                continue
            text = carry.pop("curves").tobytes().decode()
            curves = files.from_csv(text) if text.strip() else pd.DataFrame()
            return Checkpoint(step, float(carry.pop("seconds")[0]), carry, curves)
        if had:  # Starting again would replace the finished run with a different one.
            raise StoreError(
                f"{self.path} has lost the checkpoint with which it finished, so it cannot be made "
                f"longer. Restore that from a copy, or go back to {had} steps."
            )
        return None

    def finish(self, plan: Plan) -> None:
        held = {"rows": len(self.curves()), "policies": self.policy_steps()}
        end = {"steps": plan.budget(self.runs[0]), **held}
        files.write(self._new("finished.json"), json.dumps(end))

    def had(self) -> int:
        """The budget with which it last finished, or 0."""
        return self._end()["steps"]

    def finished(self, plan: Plan) -> bool:
        return self.had() == plan.budget(self.runs[0])

    def has_final_state(self) -> bool:
        """Whether it kept the checkpoint of its end. One that is damaged is refused."""
        had, stored = self.had(), self.checkpoint_steps()
        ends = [step for step in self.policy_steps() if step <= had][-1:]
        kept = [step for step in ends if step in stored]
        for step in kept:
            with _advising(self.path):
                self._check_arrays("checkpoint", step)
        return bool(kept)

    def tidy(self) -> None:
        end = max(self.policy_steps(), default=0)
        self._drop([step for step in self.checkpoint_steps() if step < end])

    def _end(self) -> dict[str, Any]:
        path = self.path / "finished.json"
        with _advising(self.path):
            return files.read(path, _end) if path.exists() else {"steps": 0}

    def _check_end(self, end: dict[str, Any], curves: pd.DataFrame) -> None:
        """Check that the rows and policies with which it finished are still there."""
        path = _present(self.path / "curves.csv")
        steps = [step for step in curves["step"].tolist() if step <= end["steps"]]
        kept = [step for step in self.policy_steps() if step <= end["steps"]]
        if len(steps) != end.get("rows") or steps[-1:] < kept[-1:]:
            raise StoreError(f"{path} is damaged: it is cut short.")
        for step in end.get("policies", ()):
            _present(self._file("policy", step))

    def _new(self, name: str) -> Path:
        """The path of a file to write, unless the wave's folder has gone meanwhile."""
        ownership.check()
        if not (self.path / "runs.json").exists():
            raise ownership.lost(self.path)
        return self.path / name

    def _file(self, kind: str, step: int) -> Path:
        return self.path / f"{kind}-{step}.npz"

    def _label(self, kind: str, step: int) -> str:
        return "" if self._mark is None else f"{self._mark} {kind}-{step}"

    def _save(self, kind: str, step: int, arrays: Mapping[str, Rows]) -> None:
        checkpoints.save(self._new(f"{kind}-{step}.npz"), arrays, self._label(kind, step))

    def _load(self, kind: str, step: int) -> Arrays:
        return checkpoints.load(self._file(kind, step), self._label(kind, step))

    def _check_arrays(self, kind: str, step: int) -> None:
        with checkpoints.opened(self._file(kind, step), self._label(kind, step)):
            return

    def _drop(self, steps: list[int]) -> None:
        """Delete these checkpoints, and whatever is half written or half deleted."""
        with files.writing(self.path):
            for path in [self._file("checkpoint", step) for step in steps]:
                path.replace(path.with_name(path.name + files.PARTIAL))
            for path in self.path.glob(f"*{files.PARTIAL}"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _set_aside(self, step: int) -> str:
        names = (self.path / f"damaged-{step}-{count}" for count in itertools.count())
        aside = next(name for name in names if not name.exists())
        with files.writing(aside):
            return self._file("checkpoint", step).rename(aside).name

    def _whole_curves(self, text: str) -> pd.DataFrame:
        if text and text == self._parsed[0]:
            return self._parsed[1]
        table = files.from_csv(text)
        runs = table["run"].tolist()
        if not (runs and text.endswith("\n") and runs == self.runs * (len(runs) // len(self.runs))):
            raise ValueError("it is cut short")
        if set(table.pop("wave") if "wave" in table else [None]) != {self._mark}:
            raise ValueError("it has the curves of other runs")
        words = table.select_dtypes(exclude="number").dtypes
        if list(words.items()) != [("diverged", bool)] or table["step"].dtype != int:
            raise ValueError("a cell is not a number")
        self._parsed = text, table
        return table

    def _steps(self, kind: str) -> list[int]:
        names = (re.fullmatch(rf"{kind}-(\d+)(\.npz)?", path.name) for path in self.path.glob("*"))
        return sorted({int(found[1]) for found in names if found})


def damaged(wave: Path, fault: str) -> StoreError:
    """The error for a fault in a wave's folder, with the ways out."""
    restore = "Else restore the wave" if _EDITED in fault else "Restore it"
    return StoreError(
        f"{fault.removesuffix('.')}. {restore} from a copy; or move waves/{wave.name} and "
        f"curves.csv out of {wave.parent.parent}, and repeat the training command to make them "
        "again."
    )


@contextlib.contextmanager
def _advising(wave: Path) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise damaged(wave, str(error)) from error


def _present(path: Path) -> Path:
    if not path.exists():
        raise StoreError(f"{path.parent} is damaged: {path.name} is missing.")
    return path


def _digest(plan: Plan, runs: Sequence[int], paths: Sequence[str]) -> str:
    configs = dict.fromkeys(plan.runs[run][0] for run in runs)
    values = [[each.get(path) for path in paths] for each in map(plan.identity, configs)]
    return hashlib.sha256(json.dumps([values, [plan.runs[r] for r in runs]]).encode()).hexdigest()


def _end(text: str) -> dict[str, Any]:
    end = json.loads(text)
    if not (_are_counts([end["steps"], *end.get("policies", ())]) and end["steps"]):
        raise ValueError("its steps are not counts")
    return end


def _are_counts(numbers: list[Any]) -> bool:
    return all(type(number) is int and number >= 0 for number in numbers)
