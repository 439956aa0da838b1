"""Auditing the runs of a folder: the contents of audit.json."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from espjax.errors import InputError, StoreError
from espjax.explanations.audit import audit
from espjax.runs import Runs
from espjax.store import audits
from espjax.store.audits import Record
from espjax.store.folder import Folder

SCORES = (
    *("gvf_mse", "constant_mse", "delta_correlation", "msx_sign_agreement"),
    *("reason_mse", "q_gap_mse", "regret"),
)


def audit_run(runs: Runs, index: int, step: int | None, **options: Any) -> Record:
    """A run's verdict and scores, or why it has none. `options` are those of `audit`."""
    record = {"run": index, "seed": runs.plan.runs[index][1], "diverged": False}
    try:
        run = runs.at(index, step)
        record["step"] = run.step
        if runs.curves.query(f"run == {index} and step <= {run.step}")["diverged"].any():
            return record | {"diverged": True, "left_out": "Training diverged."}
        result = audit(run, **options)
    except (InputError, StoreError) as error:
        return record | {"left_out": str(error)}
    scores = dataclasses.asdict(dataclasses.replace(result, worst=()))
    return record | scores | {"worst": list(map(audits.worst_record, result.worst))}


def store(folder: Path, runs: Runs, records: Sequence[Record]) -> None:
    """Write audit.json. Other runs keep their audits, and so does one that could not be read."""
    whole = len(records) == len(runs)
    with Folder(folder).exclusive():
        kept = {} if whole and all(map(is_judged, records)) else audits.read(folder)
        kept |= {r["run"]: r for r in records if is_judged(r) or r["run"] not in kept}
        audits.write(folder, summary(runs, [kept[run] for run in runs.ids if run in kept]))


def is_judged(record: Record) -> bool:
    return "features" in record or record["diverged"]


def summary(runs: Runs, records: Sequence[Record]) -> Record:
    """The medians of each setting. Those across settings would describe none, and are NaN."""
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
    of_feature = "gvf_mse", "delta_correlation", "weight", "reward_weight"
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
