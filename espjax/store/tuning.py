"""A tuning folder: a run folder for each stage, and what was drawn. See docs/tuning.md."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from espjax.errors import StoreError
from espjax.store import files
from espjax.store.folder import TUNING, Folder
from espjax.store.plan import Settings
from espjax.store.upgrade import plans

FORMAT = 2
BEST = "best"  # the last stage: the winner on fresh seeds
FORMER = "former-best-"  # With a number, this names the runs of a winner that was replaced.
Draw = dict[str, float]  # for each tuned setting its number, or the index of its choice


class Record(NamedTuple):
    """The record of a tuning, from which every process and every resume tries the same things."""

    search: Settings  # the algorithm, environment, seeds, options and ranges
    settings: Settings  # those that are not tuned, resolved
    rungs: list[int]  # the steps of each
    rounds: list[list[Draw]]  # the trials, as they were drawn
    preset: Mapping[str, Any]  # see `Base`

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **self._asdict()}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Record":
        data = files.versioned(text, FORMAT, "tuning folder")
        search, stored = data["search"], {k: data.get(k) for k in ("settings", "preset")}
        data |= plans.experiment(stored | {key: search[key] for key in ("algorithm", "env")})
        return cls(*(data[name] for name in cls._fields))


class TuningFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.locks = Folder(path)  # its shards are claimed as a sweep's are
        self.path = self.locks.path
        self.sweep_file = self.path / f"{BEST}.toml"

    def exists(self) -> bool:
        return os.path.exists(self.path / TUNING)  # noqa: PTH110  It never raises.

    def record(self) -> Record | None:
        """The stored record, or None for a new folder. A folder of anything else is refused."""
        return files.read(self.path / TUNING, Record.from_json) if self.locks.has(TUNING) else None

    def save_record(self, record: Record) -> None:
        """Store the record. Call it in an exclusive turn."""
        files.write(self.path / TUNING, record.to_json())

    def stage(self, name: str) -> Folder:
        return Folder(self.path / name)

    def trials(self) -> pd.DataFrame:
        """A row per trial and finished rung."""
        path = self.path / "trials.csv"
        return files.read(path, files.from_csv) if path.exists() else pd.DataFrame()

    def save_trials(self, table: pd.DataFrame) -> None:
        path, text = self.path / "trials.csv", files.to_csv(table)
        with self.locks.exclusive():
            # A late process goes over the early rungs again, and must not drop the later ones.
            if not (path.exists() and files.read(path, str).startswith(text)):
                files.write(path, text)

    def save_winner(self, texts: Mapping[str, str]) -> None:
        """Write the sweep file and those that it names, once: the user may edit them."""
        with self.locks.exclusive():
            for name, text in () if self.sweep_file.exists() else texts.items():
                files.write(self.path / name, text)

    def former_winners(self) -> int:
        """How many winners an extension of the tuning has replaced."""
        numbers = (path.name.removeprefix(FORMER) for path in self.path.glob(f"{FORMER}*"))
        return max((int(number) for number in numbers if number.isdecimal()), default=0)

    def retire_winner(self) -> None:
        """Move the winner's runs, files and logs to `former-best-N`, in an exclusive turn."""
        with files.writing(self.path):
            for path in self.path.glob(f"{BEST}.*"):
                path.replace(self.path / BEST / path.name)
            for logs in self.path.glob(f"tensorboard/{BEST}"):
                logs.rename(self.path / BEST / "tensorboard")
            (self.path / BEST).rename(self.path / f"{FORMER}{self.former_winners() + 1}")


def rung_name(rung: int) -> str:
    return f"rung-{rung}"


def runs_in(path: str | os.PathLike[str]) -> Folder:
    """The runs that a folder stands for. Those of a tuning are its winner's, on fresh seeds."""
    tuning = TuningFolder(path)
    if not tuning.exists():
        return Folder(path)
    if not Path(tuning.path, BEST, "plan.json").exists():
        raise StoreError(
            f"The tuning in {tuning.path} has no winner yet. `espjax status` shows how far it is, "
            f"and each rung is a run folder, such as {tuning.path / rung_name(0)}."
        )
    return tuning.stage(BEST)
