"""Auditing the runs of a folder, and the file audit.json that keeps the results."""

import base64
import collections
import dataclasses
import io
import json
import math
import statistics
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from espjax.errors import InputError, StoreError
from espjax.explanations.audit import SCORES, Audit, WorstState, audit
from espjax.explanations.episode import Episode
from espjax.explanations.explainer import Explainer
from espjax.explanations.text import to_json
from espjax.runs import Runs
from espjax.store import files
from espjax.store.folder import Folder

Record = dict[str, Any]
FILE = "audit.json"


def audit_run(
    runs: Runs, index: int, step: int | None, **options: Any
) -> tuple[Record, Audit | None]:
    """A run's record and its audit, or why it has none. `options` are those of `audit`."""
    record = {"run": index, "seed": runs.plan.runs[index][1], "diverged": False}
    try:
        run = runs.at(index, step)
        record["step"] = run.step
        if runs.curves.query(f"run == {index} and step <= {run.step}")["diverged"].any():
            return record | {"diverged": True, "left_out": "Training diverged."}, None
        result = audit(run, **options)
    except (InputError, StoreError) as error:
        return record | {"left_out": str(error)}, None
    scores = dataclasses.asdict(dataclasses.replace(result, worst=()))
    return record | scores | {"worst": list(map(_worst_record, result.worst))}, result


def read(folder: Path) -> dict[int, Record]:
    """The latest audit of each run, by its id."""

    def parse(text: str) -> dict[int, Record]:
        return {int(record["run"]): record for record in json.loads(text)["runs"]}

    path = folder.expanduser() / FILE
    return files.read(path, parse) if path.exists() else {}


def store(folder: Path, runs: Runs, records: Sequence[Record]) -> None:
    """Write audit.json. A run that was not audited this time keeps its earlier audit."""
    whole = len(records) == len(runs)
    with Folder(folder).exclusive():
        kept = {} if whole and all(map(is_judged, records)) else read(folder)
        kept |= {r["run"]: r for r in records if is_judged(r) or r["run"] not in kept}
        report = summary(runs, [kept[run] for run in runs.ids if run in kept])
        files.write(folder.expanduser() / FILE, to_json(report))


def is_judged(record: Record) -> bool:
    return "features" in record or record["diverged"]


def summary(runs: Runs, records: Sequence[Record]) -> Record:
    """The medians of each setting. Overall ones are NaN if there are several settings."""
    groups = collections.defaultdict(list)
    for record in records:
        groups[runs.plan.runs[record["run"]][0], *record.get("options", ())].append(record)
    settings = [_summarize(runs, group) for group in groups.values()]
    audited = [setting for setting in settings if setting["audited"]]
    overall = _medians(audited if len(audited) == 1 else [], SCORES)
    return overall | {"settings": settings, "runs": records}


def _summarize(runs: Runs, group: Sequence[Record]) -> Record:
    """What the runs of one setting share, and their medians."""
    described = runs.plan.describe([group[0]["run"]]).drop(columns=["run", "seed"])
    audited = [record for record in group if "features" in record]
    of_feature = "gvf_mse", "delta_correlation", "weight", "reward_weight", "earns"
    return {
        "setting": described.to_dict("records")[0],
        "options": group[0].get("options", []),
        "runs": [record["run"] for record in group],
        "audited": len(audited),
        "diverged": sum(record["diverged"] for record in group),
        "verdicts": collections.Counter(r["verdict"] for r in audited if "verdict" in r),
        **_medians(audited, SCORES),
        "features": [
            {"name": same[0]["name"], **_medians(same, of_feature)}
            for same in zip(*(record["features"] for record in audited), strict=False)
        ],
    }


def _medians(records: Sequence[Mapping], names: Iterable[str]) -> dict[str, float]:
    def median(name: str) -> float:
        values = [record.get(name) for record in records]
        return statistics.median([v for v in values if v is not None and v == v] or [math.nan])

    return {name: median(name) for name in names}


def worst_state(explainer: Explainer, worst: Record) -> Episode:
    """A state of a stored audit, as an episode of one step."""
    like, structure = jax.tree.flatten(explainer.shapes)
    try:
        with np.load(io.BytesIO(base64.b64decode(worst["state"]))) as arrays:
            leaves = [
                array.astype(model.dtype).reshape(1, *model.shape[1:])
                for array, model in zip(arrays.values(), like, strict=True)
            ]
    except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise StoreError(f"{FILE} does not hold a state of this task; audit again.") from error
    return Episode(jax.tree.unflatten(structure, leaves))


def _worst_record(worst: WorstState) -> Record:
    """The state is a compressed .npz in base 64, which keeps its bits."""
    file = io.BytesIO()
    np.savez_compressed(file, *jax.tree.leaves((worst.observation, worst.state, worst.carry)))
    fields = {name: vars(worst)[name] for name in ("preferred", "other", "doubt", "sentence")}
    state = base64.b64encode(file.getvalue()).decode()
    return {"observation": worst.observation.tolist(), **fields, "state": state}
