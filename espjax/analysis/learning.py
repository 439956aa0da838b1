"""Which setting learns faster: the time to a threshold, and the area under the curve."""

import math
import numbers
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd

from espjax.analysis.results import RETURN, RUN, Results, Sources, collect
from espjax.analysis.statistics import iqm_interval, median_interval
from espjax.analysis.tables import named
from espjax.errors import InputError, unknown

Threshold: TypeAlias = float | Mapping[str, float] | None

_SHARE = 0.9  # of the way from the first return to the best final one


def speed(runs: Sources, threshold: Threshold = None) -> pd.DataFrame:
    """How long each setting takes to reach a return.

    A run reaches it at its first evaluation with at least that return, so sparse evaluations make
    a run look slower. One that finishes or diverges before then is censored: it counts as slower
    than all that got there. Unfinished runs are left out, as they are from every score.

    Args:
        runs: as for `collect`.
        threshold: the return, or one for each environment. By default it is 90% of the way from
            the return at the first evaluation to the best final IQM, among the settings on an
            environment with the same parameters. Where nothing has learned there is no default.

    Returns:
        A row per setting, with its `threshold`, its `seeds`, and how many `reached` it. `steps`
        is the median, with a 95% interval from `steps_low` to `steps_high`; inf is "not reached".
        `seconds` and its interval are the same for wall time, where the folder has recorded it.
        That is the time of all runs that trained together, compilation included.
    """
    results = collect(runs)
    levels, curves = _thresholds(results, threshold), results.curves
    first = curves[curves[RETURN] >= curves["arm"].map(levels)].drop_duplicates(RUN)
    times = results.runs[RUN].merge(first, how="left")
    finished = results.runs["score"].notna().to_numpy()
    counts = pd.DataFrame({"seeds": finished, "reached": finished & times["step"].notna()})
    table = levels.to_frame("threshold").join(counts.groupby(times["arm"]).sum())
    for name, column in {"steps": "step", "seconds": "seconds"}.items():
        if column in ("step", *results.metrics):
            timed = curves[column].notna().groupby(curves["arm"]).all()
            known = finished & times["arm"].isin(timed.index[timed])
            estimates = results.estimated(
                times[column].fillna(np.inf).where(known), median_interval
            )
            table[[name, f"{name}_low", f"{name}_high"]] = estimates
    return named(results, table.dropna(subset=["threshold", "steps"]))


def area(runs: Sources) -> pd.DataFrame:
    """The area under each setting's learning curve, as a mean return over steps.

    Evaluations are joined by straight lines, so each weighs as much as the steps around it. All
    settings on an environment with the same parameters are measured over the same steps: those
    that all of their finished runs cover. A run that diverges there scores -inf.

    Args:
        runs: as for `collect`.

    Returns:
        A row per setting, with the steps `from_step` and `to_step`, its `seeds`, and the `iqm` of
        their mean returns with a 95% interval from `low` to `high`.
    """
    results = collect(runs)
    rows = results.runs.loc[results.runs["score"].notna(), RUN].merge(results.curves)
    by_run, worlds = rows.groupby(RUN), _worlds(results)
    ends = by_run["step"].agg(from_step="min", to_step="max")
    world = ends.index.get_level_values("arm").map(worlds)
    spans = ends.groupby(world).agg({"from_step": "max", "to_step": "min"})
    table = worlds.to_frame("world").join(spans, on="world").drop(columns="world")
    start, stop = table.loc[rows["arm"]].to_numpy(float).T
    before, after = by_run[["step", RETURN]].shift(), rows[["step", RETURN]]
    left, right = before["step"].clip(lower=start), after["step"].clip(upper=stop)
    slope = (after[RETURN] - before[RETURN]) / (after["step"] - before["step"])
    middle = before[RETURN] + slope * ((left + right) / 2 - before["step"])
    rows["part"] = (middle.fillna(-np.inf) * (right - left) / (stop - start)).where(left < right)
    lost = np.isneginf(rows["part"])  # apart, as a compensated sum of infinities is NaN
    means = rows["part"].mask(lost, 0).groupby([rows["arm"], rows["seed"]]).sum(min_count=1)
    means = means.mask(lost.groupby([rows["arm"], rows["seed"]]).any(), -np.inf)
    values = results.runs[RUN].join(means, on=RUN)["part"]
    table["seeds"] = values.groupby(results.runs["arm"]).count()
    table[["iqm", "low", "high"]] = results.estimated(values, iqm_interval)
    return named(results, table.dropna(subset="iqm").astype({"from_step": int, "to_step": int}))


def _worlds(results: Results) -> pd.Series:
    return pd.Series({number: arm.world for number, arm in results.arms.items()})


def _thresholds(results: Results, given: Threshold) -> pd.Series:
    """By arm, the return to reach, or NaN."""
    by_env = given if isinstance(given, Mapping) else {}
    if given is not None and not isinstance(given, Mapping):
        by_env = dict.fromkeys(results.envs, given)
    for env, level in by_env.items():
        if env not in results.envs:
            raise unknown("environment", env, results.envs)
        if not (isinstance(level, numbers.Real) and math.isfinite(level)):
            raise InputError(f"The threshold {level!r} is not a return; give a finite number.")
    first = results.curves.drop_duplicates(RUN).replace(-np.inf, np.nan)
    worlds = _worlds(results)
    start = first.groupby("arm")[RETURN].median().reindex(worlds.index).groupby(worlds)
    low, high = start.transform("min"), results.estimates["value"].groupby(worlds).transform("max")
    default = (low + _SHARE * (high - low)).where(high > low)
    chosen = {number: by_env.get(arm.env) for number, arm in results.arms.items()}
    return pd.Series(chosen, dtype=float).fillna(default)
