"""Which setting learns faster: the time to a threshold, and the area under the curve."""

import bisect
import collections
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from espjax.analysis.arms import NEAR
from espjax.analysis.results import RETURN, RUN, Results, Sources, collect
from espjax.analysis.statistics import iqm_interval, median_interval
from espjax.analysis.tables import named
from espjax.errors import InputError, unknown

Threshold: TypeAlias = float | Mapping[str, float] | None

_SHARE = 0.9  # of the way from the first return to the best final one


class _Curve(NamedTuple):
    """The evaluations of one run."""

    steps: np.ndarray
    returns: np.ndarray
    seconds: np.ndarray  # of training since step 0, or NaN if they are not known


def speed(runs: Sources, threshold: Threshold = None) -> pd.DataFrame:
    """How long each setting takes to reach a return.

    Frequent evaluations would make a method look faster. So all settings on an environment are
    read at the same steps, which are as sparse as the sparsest evaluations. A run's return there is
    that of an evaluation within 5%, or else is interpolated.

    A run that ends or diverges below the threshold is censored: it counts as slower than all that
    got there. Unfinished runs are left out. The steps of a warm start include its earlier training.

    Args:
        threshold: the return, or one for each environment. By default it is 90% of the way from
            the return at the first evaluation to the best final IQM, among the settings on an
            environment with the same parameters. Where nothing has learned there is no default.

    Returns:
        A row per setting, with its `threshold`, its `seeds`, and how many `reached` it. `steps`
        is the median, with a 95% interval from `steps_low` to `steps_high`; inf is "not reached".
        Where folders recorded it, `seconds` is the median training time, without compilation.
        Runs that train together share one clock, so it has no interval, and `runs_at_once` says
        how many they were.
    """
    results = collect(runs)
    levels, curves = _thresholds(results, threshold), _finished_curves(results)
    crossings = _crossings(results, curves, levels.to_dict())
    steps = _by_run(results, {run: step for run, (step, _) in crossings.items()})
    counts = pd.DataFrame({"seeds": steps.notna(), "reached": np.isfinite(steps)})
    table = levels.to_frame("threshold").join(counts.groupby(results.runs["arm"]).sum())
    table[["steps", "steps_low", "steps_high"]] = results.estimated(steps, median_interval)
    if "seconds" in results.metrics:
        seconds = _by_run(results, {run: time for run, (_, time) in crossings.items()})
        unknown_time = (seconds.isna() & steps.notna()).groupby(results.runs["arm"]).any()
        table["seconds"] = seconds.groupby(results.runs["arm"]).median().mask(unknown_time)
        table["runs_at_once"] = _runs_at_once(results).groupby(results.runs["arm"]).max()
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
    ends = [(keys[arm], *curve.steps[[0, -1]]) for (arm, _), curve in curves.items()]
    spans = pd.DataFrame(ends, columns=["key", "from_step", "to_step"]).groupby("key")
    table = pd.Series(keys, name="key").to_frame()
    table = table.join(spans.agg({"from_step": "max", "to_step": "min"}), on="key").drop(
        columns="key"
    )
    span = dict(zip(table.index, table.to_numpy(float), strict=True))
    means = {run: _mean_over(span[run[0]], curve) for run, curve in curves.items()}
    values = _by_run(results, means)
    table["seeds"] = values.groupby(results.runs["arm"]).count()
    table[["iqm", "low", "high"]] = results.estimated(values, iqm_interval)
    return named(results, table.dropna(subset="iqm").astype({"from_step": int, "to_step": int}))


def _crossings(
    results: Results, curves: Mapping[Any, _Curve], levels: Mapping[int, float]
) -> dict[Any, tuple[float, float]]:
    """The step and the seconds at which each run first reaches its arm's level, or inf."""
    keys, schedules = _env_keys(results), collections.defaultdict(set)
    for (arm, _), curve in curves.items():
        schedules[keys[arm]].add((results.arms[arm].earlier_steps, tuple(curve.steps.tolist())))
    grids = {key: _common_grid(own) for key, own in schedules.items()}
    found = {}
    for (arm, seed), (steps, returns, seconds) in curves.items():
        grid = grids[keys[arm]]
        nearest = steps[np.interp(grid, steps, np.arange(len(steps))).round().astype(int)]
        at = np.where(abs(nearest - grid) <= (1 - NEAR) * grid, nearest, grid)
        reached = np.interp(at, steps, returns, left=-np.inf) >= levels[arm]
        if reached.any():
            first = reached.argmax()
            step = max(grid[first], results.arms[arm].earlier_steps)
            found[arm, seed] = step, np.interp(at[first], steps, seconds)
        else:
            found[arm, seed] = np.inf, np.nan if np.isnan(seconds).any() else np.inf
    return found


def _common_grid(schedules: Collection[tuple[int, tuple[int, ...]]]) -> np.ndarray:
    """Steps between any two of which every run that was training then has been evaluated.

    Each schedule is the step at which some runs began, and the steps of their evaluations.
    """
    grid = [-1]
    while left := [(began, steps) for began, steps in schedules if steps[-1] > grid[-1]]:
        now = max(grid[-1], min(began for began, _ in left))
        training = (steps for began, steps in left if began <= now)
        grid.append(max(steps[bisect.bisect(steps, grid[-1])] for steps in training))
    return np.array(grid[1:])


def _runs_at_once(results: Results) -> pd.Series:
    """For each run, the size of the wave that it trained in."""
    sizes = {
        (number, run): len(wave.runs)
        for number, origin in enumerate(results.origins)
        for wave in origin.plan.waves
        for run in wave.runs
    }
    runs = zip(results.runs["origin"], results.runs["run"], strict=True)
    return pd.Series([sizes.get(run) for run in runs], results.runs.index, "Int64")


def _mean_over(span: np.ndarray, curve: _Curve) -> float:
    (start, stop), (steps, returns, _) = span, curve
    if start >= stop:
        return np.nan
    if np.isneginf(returns[np.searchsorted(steps, stop)]):
        return -np.inf
    at = steps.clip(start, stop)
    return float(np.trapezoid(np.interp(at, steps, returns), at) / (stop - start))


def _finished_curves(results: Results) -> dict[Any, _Curve]:
    """By arm and seed, the finished runs whose steps are known."""
    known = [number for number, arm in results.arms.items() if arm.warm_start.steps is not None]
    finished = results.runs["score"].notna() & results.runs["arm"].isin(known)
    rows = results.runs.loc[finished, RUN].merge(results.curves)
    # In folders of version 0.1.0, the clock has already counted the compilation at step 0.
    at_start = rows["seconds"].where(rows["step"] == 0).groupby([rows["arm"], rows["seed"]])
    columns = [rows["step"], rows[RETURN], rows["seconds"] - at_start.transform("first")]
    arrays = [column.to_numpy() for column in columns]
    by_run = rows.groupby(RUN).indices
    return {run: _Curve(*(array[own] for array in arrays)) for run, own in by_run.items()}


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
