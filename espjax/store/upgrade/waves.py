"""Waves that began in format 1, which kept each policy or checkpoint as a folder of files."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from espjax.errors import StoreError
from espjax.store import files
from espjax.store.checkpoints import Arrays
from espjax.store.waves import WaveFolder


class Format1Wave(WaveFolder):
    """A wave that began in format 1. If it has trained since, it also holds today's files."""

    @property
    def _mark(self) -> None:
        return None

    def _file(self, kind: str, step: int) -> Path:
        old, new = self.path / f"{kind}-{step}", super()._file(kind, step)
        return old if old.exists() and not new.exists() else new

    def _load(self, kind: str, step: int) -> Arrays:
        path = self._file(kind, step)
        arrays = _load(path) if path.is_dir() else super()._load(kind, step)
        return {"seconds": np.array([np.nan]), **arrays} if kind == "checkpoint" else arrays

    def _check_arrays(self, kind: str, step: int) -> None:
        path = self._file(kind, step)
        return _check(path) if path.is_dir() else super()._check_arrays(kind, step)

    def _check_end(self, end: dict[str, Any], curves: pd.DataFrame) -> None:
        """Format 1 listed no contents, so check that the last evaluation has its policy."""
        steps = [step for step in curves.get("step", ()) if step <= end["steps"]]
        super()._check_end({"rows": len(steps), "policies": steps[-1:], **end}, curves)


def wave_folder(path: Path, listing: Any) -> WaveFolder:
    """The wave whose runs.json holds this. In format 1 that was only a list of runs."""
    if isinstance(listing, list):
        return Format1Wave(path, {"runs": listing})
    return WaveFolder(path, listing)


def _check(path: Path) -> None:
    """Refuse a folder of arrays with a file that is missing or fails its checksum."""
    sums = files.read(path / "manifest.json", lambda text: dict(json.loads(text)["sha256"]))
    for name, expected in sums.items():
        if not (path / name).is_file() or _checksum(path / name) != expected:
            raise StoreError(f"{path} is damaged: {name} fails its checksum.")


def _load(path: Path) -> Arrays:
    """A folder with a manifest, and the arrays in an Orbax checkpoint or in `arrays.npz`."""
    _check(path)
    manifest = files.read(path / "manifest.json", json.loads)
    try:
        stored = _arrays(path / "arrays")
        return {  # Orbax held no empty arrays
            name: stored[name].view(dtype) if math.prod(shape) else np.empty(shape, dtype)
            for name, (dtype, shape) in manifest["arrays"].items()
        }
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises plain exceptions.
        raise StoreError(f"{path} is damaged: it cannot be read.") from error


def _arrays(path: Path) -> Arrays:
    if path.with_suffix(".npz").exists():
        with np.load(path.with_suffix(".npz")) as stored:
            return dict(stored)
    import jax  # Not at the top, since `status` and `report` must not load JAX.
    import orbax.checkpoint as ocp

    # A host reads its own runs, without waiting for any other.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"espjax{me}"
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone).restore(path.absolute())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
