"""A run folder, which several shards may share. docs/folders.md gives the format."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import pandas as pd

from espjax.errors import InputError, StoreError
from espjax.store import damage, files, ownership
from espjax.store.plan import Plan, Wave
from espjax.store.waves import OF_ANOTHER_PLAN, WaveFolder, WaveRecord, damaged

LOGS = "slurm"
TUNING = "tuning.json"
_BEFORE_THE_PLAN = {"locks", LOGS, "lost+found", ".DS_Store"}
_KINDS = {"plan.json": "the runs of a sweep", TUNING: "a tuning"}


class Busy(StoreError):
    """A live process holds the shard, or one that cannot run beside it."""


class Shard(NamedTuple):
    """One of `total` processes that share a plan. The plan says which waves are its own."""

    number: int = 0
    total: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
        if not (found and int(found[1]) < int(found[2])):
            raise InputError(f"The shard {text!r} is not I/N with I from 0 to N - 1, such as 0/4.")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if re.match(r"[a-z][a-z\d]+:/", os.fspath(path)):  # a Path keeps one of the two slashes
            raise InputError(
                f"{path} is a URL, and a run folder is a path on a file system with locks. "
                "Train into a mounted or local folder, and copy that."
            )
        self.path = Path(path).expanduser()

    def plan(self) -> Plan:
        if "plan.json" not in (names := self._names()):
            self._check_first_file(names)
            reason = "has no plan.json" if self.path.exists() else "does not exist"
            raise StoreError(f"{self.path} is not a run folder: it {reason}.")
        return files.read(self.path / "plan.json", Plan.from_json)

    def plan_so_far(self) -> Plan:
        """The stored plan, or an empty one. A folder that holds anything else is refused."""
        return self.plan() if self.has("plan.json") else Plan()

    def has(self, first_file: str) -> bool:
        """Whether the folder has this file. If it does not, it must be new or empty."""
        names = self._names()  # List them once, since another shard may add the file at any moment.
        if first_file in names:
            return True
        for other in names & _KINDS.keys():
            raise StoreError(f"{self.path} holds {_KINDS[other]}. Choose a new or empty folder.")
        self._check_first_file(names)
        if foreign := sorted(names - _BEFORE_THE_PLAN - {first_file + files.PARTIAL}):
            raise StoreError(
                f"{self.path} holds files that are not espjax's, such as {foreign[0]}. "
                "Choose a new or empty folder."
            )
        return False

    def save_plan(self, plan: Plan) -> None:
        files.write(self.path / "plan.json", plan.to_json())

    def waves(self) -> list[WaveFolder]:
        """The waves that have begun. A `StoreError` names any damage, and the ways to repair it."""
        # A job may be writing, so read the files in the reverse of its order.
        merged, text = self.path / "curves.csv", b""
        with contextlib.suppress(OSError):
            text = merged.read_bytes()
        paths = sorted(path for path in self.path.glob("waves/*") if path.name.isdecimal())
        return damage.sound_waves(paths, self.plan_so_far(), merged, text)

    def new_wave(self, runs: list[int], plan: Plan | None = None) -> WaveFolder:
        """Make the folder of a wave. Pass the `plan` if you have it, to save reading it."""
        return WaveFolder.create(self.path, runs, plan or self.plan())

    def merge_curves(self) -> list[WaveFolder]:
        """Rebuild curves.csv from every shard's waves, and return those waves."""
        with self.exclusive():
            waves = self.waves()
            files.write(self.path / "curves.csv", files.to_csv(curves(self.plan(), waves)))
        return waves

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """Briefly lock the files that all shards write. Other docstrings call this a turn."""
        return self._holding(self._lock("folder"))

    @contextlib.contextmanager
    def claim(self, shard: Shard) -> Iterator[None]:
        """Hold a shard. Enter it in an exclusive turn.

        The operating system frees the lock when its process dies, however that happens. Once the
        folder is removed, renamed or replaced, every write of this thread raises `StoreError`.
        """
        for other in self.held_shards():
            if other == shard or other.total != shard.total:
                who = "Another process" if other.total == 1 else f"Shard {other}"
                raise Busy(
                    f"{who} is training in {self.path} now. Wait for it or stop it; "
                    "shards that run together must differ in I and agree in N."
                )
        lock = self._lock(f"shard-{shard.number}-of-{shard.total}")
        with self._holding(lock), ownership.owning(self.path, Path(lock.lock_file)):
            yield

    def running_shards(self) -> list[Shard]:
        if not os.access(self.path / "locks", os.W_OK):
            return []
        # Without the lock, a shard that starts now could mistake this check for a running job.
        with self.exclusive():
            return self.held_shards()

    def held_shards(self) -> list[Shard]:
        """The shards that a live process holds. Call it inside `exclusive`."""
        held = []
        for path in sorted(self.path.glob("locks/shard-*-of-*.lock")):
            with files.writing(path):
                try:
                    with self._lock(path.stem).acquire(blocking=False):
                        continue
                except filelock.Timeout:
                    held.append(Shard.parse(path.stem.removeprefix("shard-").replace("-of-", "/")))
        return held

    def _names(self) -> set[str]:
        try:
            return {entry.name for entry in self.path.iterdir()}
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise StoreError(f"Cannot use {self.path} as a folder: {error.strerror}.") from error

    def _check_first_file(self, names: set[str]) -> None:
        for name, within in (("plan.json", "waves/*/runs.json"), (TUNING, "rung-0/plan.json")):
            if name not in names and any(self.path.glob(within)) and name not in self._names():
                raise StoreError(
                    f"{self.path} is damaged: {name} is missing. Restore it from a copy, or train "
                    "into another folder."
                )

    @contextlib.contextmanager
    def _holding(self, lock: filelock.BaseFileLock) -> Iterator[None]:
        with files.writing(self.path):
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _lock(self, name: str) -> filelock.BaseFileLock:
        # filelock's fallback is a marker file, which could outlive a killed job on another host.
        return filelock.FileLock(self.path / "locks" / f"{name}.lock", fallback_to_soft=False)


def begun(plan: Plan, records: Iterable[WaveFolder]) -> list[Wave]:
    """The plan's wave for each of these records."""
    waves = []
    for record in records:
        if record.runs[0] not in plan.wave_from:
            raise damaged(record.path, f"{record.path} {OF_ANOTHER_PLAN}")
        # The wave's own list of runs decides, since an upgraded plan may know only a part of it.
        waves.append(plan.wave_from[record.runs[0]]._replace(runs=record.runs))
    return waves


def curves(plan: Plan, waves: Iterable[WaveRecord], seconds: bool = False) -> pd.DataFrame:
    """A row per run and evaluation, in that order.

    The column `seconds` comes only on request, as it is the one that a rerun does not repeat. It
    is the time that the run's wave has spent in training until then, and NaN where unknown.
    """
    # Another process may have added runs since this plan was read.
    known = (wave for wave in waves if max(wave.runs) < len(plan.runs))
    parts = [part for wave in known if len(part := wave.curves())]
    if not parts:
        parts = [pd.DataFrame({"run": [0], "step": 0, "eval_return": 0.0, "diverged": False})[:0]]
    rows = pd.concat(parts).sort_values(["run", "step"])
    rows = rows[~rows["run"].isin(plan.withdrawn)]
    rows = rows.assign(seconds=rows.get("seconds", math.nan))
    rows = rows if seconds else rows.drop(columns="seconds")
    table = plan.describe(rows["run"].unique()).astype({"run": int}).merge(rows, on="run")
    first = ["run", "algorithm", "env", "seed", "step", "eval_return", *plan.varied]
    return table[first + sorted(set(table) - set(first))]
