"""Which setting learns faster: the time to a threshold, and the area under the curve."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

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

    A run reaches the threshold at its first evaluation with at least that return, so sparse
    evaluations make a run look slower. A run that ends or diverges before then is censored: it
    counts as slower than all that got there. Unfinished runs are left out.

    Args:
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

    Evaluations are joined by straight lines. All settings on an environment with the same
    parameters are measured over the same steps, which are those that all of their finished runs
    cover. A run that diverges within them scores -inf.

    Returns:
        A row per setting, with the steps `from_step` and `to_step`, its `seeds`, and the `iqm` of
        their mean returns with a 95% interval from `low` to `high`.
    """
    results = collect(runs)
    curves, keys = _finished_curves(results), _env_keys(results)
    ends = [(keys[arm], steps[0], steps[-1]) for (arm, _), (steps, _) in curves.items()]
    spans = pd.DataFrame(ends, columns=["key", "from_step", "to_step"]).groupby("key")
    table = pd.Series(keys, name="key").to_frame()
    table = table.join(spans.agg({"from_step": "max", "to_step": "min"}), on="key").drop(
        columns="key"
    )
    span = dict(zip(table.index, table.to_numpy(float), strict=True))
    means = {run: _mean_over(span[run[0]], *curve) for run, curve in curves.items()}
    values = _by_run(results, means)
    table["seeds"] = values.groupby(results.runs["arm"]).count()
    table[["iqm", "low", "high"]] = results.estimated(values, iqm_interval)
    return named(results, table.dropna(subset="iqm").astype({"from_step": int, "to_step": int}))


def _mean_over(span: np.ndarray, steps: np.ndarray, returns: np.ndarray) -> float:
    start, stop = span
    if start >= stop:
        return np.nan
    if np.isneginf(returns[np.searchsorted(steps, stop)]):
        return -np.inf
    at = steps.clip(start, stop)
    return float(np.trapezoid(np.interp(at, steps, returns), at) / (stop - start))


def _finished_curves(results: Results) -> dict[Any, tuple[np.ndarray, np.ndarray]]:
    """The steps and returns of each finished run, by its arm and seed."""
    rows = results.runs.loc[results.runs["score"].notna(), RUN].merge(results.curves)
    steps, returns = rows["step"].to_numpy(), rows[RETURN].to_numpy()
    return {run: (steps[own], returns[own]) for run, own in rows.groupby(RUN).indices.items()}


def _by_run(results: Results, values: Mapping[Any, float]) -> pd.Series:
    """Values by arm and seed, as a column of `results.runs`."""
    runs = zip(results.runs["arm"], results.runs["seed"], strict=True)
    return pd.Series([values.get(run, np.nan) for run in runs], results.runs.index, float)


def _env_keys(results: Results) -> dict[int, str]:
    return {number: arm.env_key for number, arm in results.arms.items()}


def _thresholds(results: Results, given: Threshold) -> pd.Series:
    """The return that each arm has to reach. It is NaN where there is none."""
    by_env = given if isinstance(given, Mapping) else {}
    if given is not None and not isinstance(given, Mapping):
        by_env = dict.fromkeys(results.envs, given)
    for env, level in by_env.items():
        if env not in results.envs:
            raise unknown("environment", env, results.envs)
        if not (isinstance(level, numbers.Real) and math.isfinite(level)):
            raise InputError(f"The threshold {level!r} is not a return; give a finite number.")
    first = results.curves.drop_duplicates(RUN).replace(-np.inf, np.nan)
    keys = pd.Series(_env_keys(results))
    low = first.groupby("arm")[RETURN].median().reindex(keys.index).groupby(keys).transform("min")
    high = results.estimates["value"].groupby(keys).transform("max")
    default = (low + _SHARE * (high - low)).where(high > low)
    chosen = {number: by_env.get(arm.env) for number, arm in results.arms.items()}
    return pd.Series(chosen, dtype=float).fillna(default)
