"""The file audit.json, and the states that it keeps."""

import base64
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from espjax.errors import StoreError
from espjax.explanations.audit import WorstState
from espjax.explanations.episode import Episode, batch_like
from espjax.explanations.subject import Subject
from espjax.store import files

Record = dict[str, Any]
FILE = "audit.json"


def read(folder: Path) -> dict[int, Record]:
    """The latest audit of each run, by its id."""

    def parse(text: str) -> dict[int, Record]:
        return {int(record["run"]): record for record in json.loads(text)["runs"]}

    path = folder.expanduser() / FILE
    return files.read(path, parse) if path.exists() else {}


def write(folder: Path, report: Record) -> None:
    plain = json.loads(json.dumps(report), parse_constant=lambda _: None)  # JSON has no NaN
    files.write(folder.expanduser() / FILE, json.dumps(plain, indent=2) + "\n")


def worst_state(subject: Subject, worst: Record) -> Episode:
    """A state of a stored audit, as an episode of one step."""
    like, structure = jax.tree.flatten(batch_like(subject))
    try:
        with np.load(io.BytesIO(base64.b64decode(worst["state"]))) as arrays:
            leaves = [
                array.astype(model.dtype).reshape(1, *model.shape[1:])
                for array, model in zip(arrays.values(), like, strict=True)
            ]
    except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise StoreError(f"{FILE} does not hold a state of this task; audit again.") from error
    return Episode(jax.tree.unflatten(structure, leaves))


def worst_record(worst: WorstState) -> Record:
    """The state is a compressed .npz in base 64, which keeps its bits."""
    file = io.BytesIO()
    np.savez_compressed(file, *jax.tree.leaves((worst.observation, worst.state, worst.carry)))
    fields = {name: vars(worst)[name] for name in ("preferred", "other", "doubt", "sentence")}
    state = base64.b64encode(file.getvalue()).decode()
    return {"observation": worst.observation.tolist(), **fields, "state": state}
