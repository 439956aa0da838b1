"""What is kept of a wave: its curves, policies and checkpoints."""

import itertools
import json
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from espjax.errors import StoreError
from espjax.store import checkpoints, files, format1
from espjax.store.checkpoints import Arrays, Rows
from espjax.store.plan import Plan

_log = logging.getLogger("espjax")


class Checkpoint(NamedTuple):
    step: int
    seconds: float  # that it took to get here; NaN in formats 1 and 2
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
        """Runs in memory do not outlive their process, and need none."""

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
    """The same on disk, with checkpoints."""

    def __init__(self, path: Path, runs: list[int]) -> None:
        self.path, self.runs = path, runs

    @classmethod
    def create(cls, parent: Path, runs: list[int]) -> "WaveFolder":
        path = parent / f"{runs[0]:06d}"
        files.write(path / "runs.json", json.dumps(runs))
        return cls(path, runs)

    @classmethod
    def all_in(cls, parent: Path) -> list["WaveFolder"]:
        listings = sorted(parent.glob("*/runs.json"))
        own = (path for path in listings if path.parent.name.isdecimal())
        return [cls(path.parent, files.read(path, _run_ids)) for path in own]

    def curves(self) -> pd.DataFrame:
        path = self.path / "curves.csv"
        return files.read(path, self._whole_curves) if path.exists() else pd.DataFrame()

    def save_curves(self, curves: pd.DataFrame) -> None:
        files.write(self.path / "curves.csv", files.to_csv(curves))

    def policy_steps(self) -> list[int]:
        return self._steps("policy")

    def policy(self, step: int) -> Arrays:
        try:
            return _load(self._file("policy", step))
        except StoreError as error:
            raise StoreError(
                f"{error} Move {self.path} away and repeat the training command to make it again."
            ) from error

    def save_policy(self, step: int, agents: Mapping[str, Rows]) -> None:
        checkpoints.save(self.path / f"policy-{step}.npz", agents)

    def checkpoint_steps(self) -> list[int]:
        return self._steps("checkpoint")

    def checkpoint(self, step: int) -> Arrays:
        return _load(self._file("checkpoint", step))

    def save_checkpoint(
        self, step: int, seconds: float, carry: Mapping[str, Rows], curves: pd.DataFrame
    ) -> None:
        text = np.frombuffer(files.to_csv(curves).encode(), np.uint8)
        arrays = {
            **carry,
            "curves": Rows(len(text), [text]),
            "seconds": Rows(1, [np.array([seconds])]),
        }
        checkpoints.save(self.path / f"checkpoint-{step}.npz", arrays)
        self._drop(self.checkpoint_steps()[:-2])  # the older of two is for when the newer fails

    def resume(self) -> Checkpoint | None:
        self._drop([])  # what a kill left of a write may be as large as a checkpoint
        for step in reversed(self.checkpoint_steps()):
            try:
                carry = self.checkpoint(step)
            except StoreError as error:
                aside = self._set_aside(step)
                _log.warning("%s It is now %s; the steps it held are run again.", error, aside)
                continue
            text = carry.pop("curves").tobytes().decode()
            curves = files.from_csv(text) if text.strip() else pd.DataFrame()
            return Checkpoint(step, float(carry.pop("seconds", [np.nan])[0]), carry, curves)
        return None

    def finish(self, plan: Plan) -> None:
        files.write(self.path / "finished.json", json.dumps({"steps": plan.budget(self.runs[0])}))

    def finished(self, plan: Plan) -> bool:
        path = self.path / "finished.json"
        steps = path.exists() and files.read(path, lambda text: json.loads(text)["steps"])
        return steps == plan.budget(self.runs[0])

    def has_final_state(self) -> bool:
        return any(step in self.checkpoint_steps() for step in self.policy_steps()[-1:])

    def tidy(self) -> None:
        end = max(self.policy_steps(), default=0)
        self._drop([step for step in self.checkpoint_steps() if step < end])

    def _file(self, kind: str, step: int) -> Path:
        """Format 1 had a folder where there is now a file, and one wave may hold both."""
        old, new = self.path / f"{kind}-{step}", self.path / f"{kind}-{step}.npz"
        return old if old.exists() and not new.exists() else new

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
        """Refuse a file that is cut short, or a merge would put it in place of the full curves."""
        table = files.from_csv(text)
        runs = table["run"].tolist()
        if not (runs and text.endswith("\n") and runs[-len(self.runs) :] == self.runs):
            raise ValueError(f"it is cut short; move {self.path} away to train its runs again")
        if list(table.select_dtypes(exclude="number").dtypes.items()) != [("diverged", bool)]:
            raise ValueError(f"a cell is not a number; move {self.path} away to train it again")
        return table

    def _steps(self, kind: str) -> list[int]:
        names = (re.fullmatch(rf"{kind}-(\d+)(\.npz)?", path.name) for path in self.path.glob("*"))
        return sorted({int(found[1]) for found in names if found})


def _load(path: Path) -> Arrays:
    return format1.load(path) if path.is_dir() else checkpoints.load(path)


def _run_ids(text: str) -> list[int]:
    runs = json.loads(text)
    if not (isinstance(runs, list) and runs and all(type(run) is int for run in runs)):
        raise ValueError("it is not a list of runs")
    return runs
