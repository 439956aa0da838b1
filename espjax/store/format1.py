"""Reading what format 1 stored in another way. It is never written."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from espjax.errors import StoreError
from espjax.store import files
from espjax.store.checkpoints import Arrays


def upgraded_plan(data: dict[str, Any]) -> dict[str, Any]:
    """It listed the runs of each vmap. A wave that has begun starts with one of those lists."""
    # No machine has this name, so the runs that have not begun are put in waves anew.
    made = {"device": f"{data['device']}, in format 1", "shard": ""}
    return data | {"waves": [{"runs": runs, "width": size, **made} for size, runs in data["packs"]]}


def check(path: Path) -> None:
    """Refuse a folder of arrays with a file that is missing or fails its checksum."""
    sums = files.read(path / "manifest.json", lambda text: dict(json.loads(text)["sha256"]))
    for name, expected in sums.items():
        if not (path / name).is_file() or _checksum(path / name) != expected:
            raise StoreError(f"{path} is damaged: {name} fails its checksum.")


def load(path: Path) -> Arrays:
    """A folder with a manifest, and the arrays in an Orbax checkpoint or in `arrays.npz`."""
    check(path)
    manifest = files.read(path / "manifest.json", json.loads)
    try:
        stored = _arrays(path / "arrays")
        return {  # Orbax held no empty arrays
            name: stored[name].view(dtype) if math.prod(shape) else np.empty(shape, dtype)
            for name, (dtype, shape) in manifest["arrays"].items()
        }
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises bare ones
        raise StoreError(f"{path} is damaged: it cannot be read.") from error


def _arrays(path: Path) -> Arrays:
    if path.with_suffix(".npz").exists():
        with np.load(path.with_suffix(".npz")) as stored:
            return dict(stored)
    import jax  # which `status` and `report` do without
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
