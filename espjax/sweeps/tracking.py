"""TensorBoard logs, as a training callback."""

import math
import os
import re
import socket
import struct
import time
from pathlib import Path
from typing import Any

import pandas as pd

from espjax.errors import InputError
from espjax.store import files

_NAMING = ("run", "algorithm", "env", "seed", "step")
_VERSION = "brain.Event:2"
_SETTINGS = ("agent.", "loop.", "env.")


class TensorBoard:
    """Writes each evaluation's numbers under `folder`, in a subfolder per run.

    Each process has one file there, which it opens only to add an evaluation.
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

        # Named by the process that writes. TensorBoard reads a run's files in order of name.
        maker = f"{time.time():.0f}.{socket.gethostname()}.{os.getpid()}"
        self._file = self._file or f"events.out.tfevents.{maker}"
        for row in rows.to_dict("records"):
            values = [
                Summary.Value(tag=tag, simple_value=value)
                for tag, value in row.items()
                if tag not in _NAMING and isinstance(value, int | float) and not math.isnan(value)
            ]
            event = Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values))
            path = self.folder / row.get("stage", "") / _run_name(row) / self._file
            with files.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    if not file.tell():
                        file.write(_record(Event(wall_time=time.time(), file_version=_VERSION)))
                    file.write(_record(event))


def _run_name(row: dict[str, Any]) -> str:
    swept = (
        f"{path.partition('.')[2]}={f'{value:g}' if isinstance(value, float) else value}"
        for path, value in row.items()
        if path.startswith(_SETTINGS) and not pd.isna(value)
    )
    setting = "-".join([row["algorithm"], row["env"], *swept])
    safe = re.sub(r"[^\w.=+-]+", "_", setting, flags=re.ASCII)[:200]
    return f"{safe}-run{row['run']}-seed{row['seed']}"


def _record(event: Any) -> bytes:
    """TensorBoard's framing: the length and the data, each with its checksum."""
    from tensorboardX.record_writer import masked_crc32c

    data = event.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
