"""TensorBoard and Weights & Biases, as training callbacks."""

import contextlib
import logging
import math
import os
import re
import secrets
import socket
import struct
import sys
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import filelock
import pandas as pd

from espjax.errors import EspjaxError, InputError
from espjax.store import files
from espjax.store.folder import Folder
from espjax.store.plan import Plan
from espjax.store.tuning import BEST, FORMER, TuningFolder

_NAMING = ("run", "algorithm", "env", "seed", "step")
_VERSION = "brain.Event:2"
_SETTINGS = ("agent.", "loop.", "env.")
_MOST_LIVE = 32
_log = logging.getLogger("espjax")


class TensorBoard:
    """A `callback` that writes each evaluation's numbers for TensorBoard.

    Each run has a subfolder of `folder`, named by its swept values, id and seed.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            import tensorboardX  # noqa: F401
        except ImportError as error:
            raise InputError("TensorBoard logs need tensorboardX; pip install it.") from error
        self.folder = Path(folder).expanduser().absolute()
        self._file = ""

    def __call__(self, rows: pd.DataFrame) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        # Each process has its own file. TensorBoard reads them by name, so the time comes first.
        maker = f"{time.time():.0f}.{socket.gethostname()}.{os.getpid()}"
        self._file = self._file or f"events.out.tfevents.{maker}"
        for row in rows.to_dict("records"):
            values = [Summary.Value(tag=tag, simple_value=x) for tag, x in _numbers(row).items()]
            event = Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values))
            path = self.folder / row.get("stage", "") / _run_name(row) / self._file
            with files.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    if not file.tell():
                        file.write(_record(Event(wall_time=time.time(), file_version=_VERSION)))
                    file.write(_record(event))


class WandB:
    """A `callback` that logs to Weights & Biases: a run for each seed, in a group for each setting.

    Use it in a `with` block. The first 32 runs of a process are logged as they train. An open run
    costs memory and a connection, so any others are sent one by one when the block ends, as are
    finished runs of the folder that were never sent. `DIR/wandb` records how far each has been
    sent, so a resumed run goes on in the same W&B run and no step is logged twice.

    W&B's own variables, such as `WANDB_MODE=offline` and `WANDB_ENTITY`, apply. Only settings and
    curves are logged: no code, console output or system metrics. Its error reporting is off, unless
    `WANDB_ERROR_REPORTING` is set. If W&B fails during training, the training goes on.

    Args:
        folder: The run folder or tuning folder that is being trained: the call's `out`.
    """

    def __init__(self, folder: str | os.PathLike[str], project: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb
        except ImportError as error:
            raise InputError("Logging to W&B needs wandb; pip install 'espjax[wandb]'.") from error
        if not re.fullmatch(r"[^/\\#?%:.][^/\\#?%:]{0,127}", project):
            raise InputError(f"{project!r} is not the name of a W&B project, such as my-project.")
        self.folder, self.project = Folder(folder).path.absolute(), project
        self._sent_folder = self.folder / "wandb" / "sent" / urllib.parse.quote(project)
        self._live: dict[tuple[str, int], Any] = {}  # by stage and run
        self._failed = False
        with self._errors("Log in with `wandb login`, or set WANDB_MODE=offline."):
            wandb.login()
            # A disabled W&B accepts rows and drops them, so they must not be recorded as sent.
            self._disabled = wandb.setup().settings.mode == "disabled"

    def __enter__(self) -> Self:
        return self

    def __call__(self, rows: pd.DataFrame) -> None:
        if self._failed or self._disabled:
            return
        try:
            with self._errors("Training goes on, and the runs are sent at its end."):
                self._log_live(rows["stage"].iloc[0] if "stage" in rows else "", rows)
        except EspjaxError as error:
            self._failed = True
            _log.warning("%s", error)

    def __exit__(self, error: type | None, *_: object) -> None:
        with self._errors("The runs are stored; repeat the command to send the rest."):
            while self._live:
                self._live.popitem()[1].finish(exit_code=int(error is not None))
            if error is None and not self._disabled:
                for stage in self._stages():
                    self._send_finished(stage)

    def _stages(self) -> list[str]:
        """The run folders to send: the folder itself, or the stages of a tuning."""
        if (self.folder / "plan.json").exists():
            return [""]
        names = (plan.parent.name for plan in self.folder.glob("*/plan.json"))
        return sorted(name for name in names if not name.startswith(FORMER))

    def _stage_id(self, stage: str) -> str:
        """A tuning's new winner must not continue the W&B runs of the one that it replaced."""
        replaced = stage == BEST and TuningFolder(self.folder).former_winners()
        return f"{stage}-{replaced + 1}" if replaced else stage

    def _log_live(self, stage: str, rows: pd.DataFrame) -> None:
        new = [run for run in rows["run"] if (stage, run) not in self._live]
        if new := new[: _MOST_LIVE - len(self._live)]:
            folder = Folder(self.folder / stage)
            plan, waves = folder.plan(), [wave for wave in folder.waves() if new[0] in wave.runs]
            rows = pd.concat([*(wave.curves() for wave in waves), rows])  # and any earlier rows
            for run in new:
                self._live[stage, run] = self._open(stage, plan, run)
        live = [run for own, run in self._live if own == stage]
        for run, own in rows[rows["run"].isin(live)].groupby("run"):
            self._mark_sent(
                stage, run, _log_rows(self._live[stage, run], own, self._sent(stage, run))
            )

    def _send_finished(self, stage: str) -> None:
        folder = Folder(self.folder / stage)
        waves, plan = folder.waves(), folder.plan()
        finished = (wave.curves() for wave in waves if wave.finished(plan))
        each = ((run, rows) for table in finished for run, rows in table.groupby("run"))
        left = {run: rows for run, rows in each if rows["step"].max() > self._sent(stage, run)}
        if left:
            print(f"Sending {len(left):,} finished runs to W&B.", file=sys.stderr)
        for run, rows in left.items():
            with self._lock("sending"):  # another shard may be here too
                if rows["step"].max() > (sent := self._sent(stage, run)):
                    with self._open(stage, plan, run) as tracked:
                        sent = _log_rows(tracked, rows, sent)
                    self._mark_sent(stage, run, sent)

    def _open(self, stage: str, plan: Plan, run: int) -> Any:
        import wandb

        (row,), config = plan.describe([run]).to_dict("records"), plan.runs[run][0]
        settings = {"algorithm": row["algorithm"], "environment": row["env"], "seed": row["seed"]}
        for path, value in plan.settings(config).items():  # W&B reads a dot as nesting
            part, _, name = path.partition(".")
            settings.setdefault(part, {})[name] = value
        return wandb.init(
            project=self.project,
            id=f"{self._token()}-{self._stage_id(stage) or 'run'}-{run}",
            resume="allow",
            reinit="create_new",
            name=_run_name(row, 100),
            group=f"{self.folder.name[:30]}-{stage or 'setting'}-{config}-{_setting(row)[:80]}",
            config=settings,
            allow_val_change=True,  # the steps may have been raised
            dir=self.folder,
            settings=wandb.Settings(
                silent=True,
                console="off",
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )

    def _token(self) -> str:
        """A random part of each id, so that a new folder at an old path gets new W&B runs."""
        with self._lock("token"):
            if not (path := self._sent_folder / "token").exists():
                files.write(path, secrets.token_hex(6))
            return files.read(path, str)

    def _sent(self, stage: str, run: int) -> int:
        path = self._sent_folder / self._stage_id(stage) / str(run)
        return files.read(path, int) if path.exists() else -1

    def _mark_sent(self, stage: str, run: int, step: int) -> None:
        files.write(self._sent_folder / self._stage_id(stage) / str(run), str(step))

    @contextlib.contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        path = self._sent_folder / f"{name}.lock"
        with files.writing(path), filelock.FileLock(path, fallback_to_soft=False):
            yield

    @contextlib.contextmanager
    def _errors(self, advice: str) -> Iterator[None]:
        import wandb

        try:
            yield
        except (wandb.Error, OSError) as error:
            raise EspjaxError(f"W&B failed: {str(error).rstrip('.')}. {advice}") from error


def _log_rows(tracked: Any, rows: pd.DataFrame, sent: int) -> int:
    """Log a run's rows that come after step `sent`, and return the last step that is logged."""
    for row in rows.to_dict("records"):
        if row["step"] > sent:
            tracked.log(_numbers(row), step=(sent := int(row["step"])), commit=True)
    return sent


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    """What was measured, without the columns that name the run."""
    measured = (name for name in row if name not in _NAMING and not name.startswith(_SETTINGS))
    numbers = {name: float(row[name]) for name in measured if isinstance(row[name], int | float)}
    return {name: value for name, value in numbers.items() if not math.isnan(value)}


def _setting(row: dict[str, Any]) -> str:
    swept = (
        f"{path.partition('.')[2]}={f'{value:g}' if isinstance(value, float) else value}"
        for path, value in row.items()
        if path.startswith(_SETTINGS) and not pd.isna(value)
    )
    name = "-".join([row["algorithm"], row["env"], *swept])
    return re.sub(r"[^\w.=+-]+", "_", name, flags=re.ASCII)


def _run_name(row: dict[str, Any], longest: int = 200) -> str:
    return f"{_setting(row)[:longest]}-run{row['run']}-seed{row['seed']}"


def _record(event: Any) -> bytes:
    """TensorBoard's framing: the length and the data, each with its checksum."""
    from tensorboardX.record_writer import masked_crc32c

    data = event.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
