"""Runs from several sources, pooled into arms and scored.

Args:
    arm: a key of `arms`.
    chooses: True for the seeds that choose a method's best setting, False for the others, and None
        for all.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from espjax.analysis.arms import NEAR, Arm, name_arms
from espjax.analysis.sources import Labels, Origin, Reading, Source, read_all
from espjax.analysis.statistics import Estimate, iqm_interval
from espjax.errors import InputError, unknown
from espjax.store.warm_start import WarmStart

Listed: TypeAlias = "Source | Sequence[Source]"
Sources: TypeAlias = "Results | Listed | Mapping[str, Listed]"

RETURN = "eval_return"
RUN = ["arm", "seed"]  # the columns that identify a run
_START = "loop.start_from"


@dataclasses.dataclass(frozen=True)
class Results:
    """The result of `collect`. Every table and figure accepts it in place of the runs.

    Its methods exist for those tables and figures, and may change.

    Attributes:
        arms: the settings by number. An arm is the runs that differ only in their seeds.
        runs: a row per run, with its `arm`, `seed`, `origin`, `run`, `reached`, `ended`,
            `diverged_at`, `step`, `score`, `cut` and `chooses`. The score is -inf for a run that
            diverged, and NaN for an unfinished one. Steps include those of a warm start.
        curves: a row per evaluation, with `arm`, `seed`, `step` and the metrics. The return is
            -inf once a run has diverged.
        origins: the sources, in the order given.
        step: the step at which the runs are scored, or None for their ends.
        repeats: the number of runs that were given twice, and count once.
        metric: the column of the curves that `scores` and `estimates` use.
    """

    arms: dict[int, Arm]
    runs: pd.DataFrame
    curves: pd.DataFrame
    origins: list[Origin]
    step: int | None = None
    repeats: int = 0
    metric: str = RETURN

    @property
    def envs(self) -> list[str]:
        """The environments, by their labels."""
        return list(dict.fromkeys(arm.env for arm in self.arms.values()))

    @functools.cached_property
    def metrics(self) -> list[str]:
        """The columns of the curves that some run has recorded."""
        names = self.curves.columns.drop([*RUN, "step"])
        return [name for name in names if self.curves[name].notna().any()]

    def only(self, env: str) -> "Results":
        """The runs on the environment with this label."""
        if env not in self.envs:
            raise unknown("environment", env, self.envs)
        return self.among([number for number, arm in self.arms.items() if arm.env == env])

    def among(self, numbers: Sequence[int]) -> "Results":
        """The runs of the arms with these numbers, which tables will list in this order."""
        if list(numbers) == list(self.arms):
            return self
        runs, curves = (table[table["arm"].isin(numbers)] for table in (self.runs, self.curves))
        arms = {number: self.arms[number] for number in numbers}
        return dataclasses.replace(self, arms=arms, runs=runs, curves=curves)

    def measuring(self, metric: str) -> "Results":
        """The arms that have recorded a metric, scored by its last value.

        Diverged runs still rank last, and a method's best setting is still chosen by the return.
        """
        if metric == self.metric:
            return self
        if metric not in self.metrics:
            raise unknown("metric", metric, self.metrics)
        recorded = set(self.curves.loc[self.curves[metric].notna(), "arm"])
        kept = self.among([number for number in self.arms if number in recorded])
        values = kept.curves[metric].mask(np.isneginf(kept.curves[RETURN]), -np.inf)
        return dataclasses.replace(
            kept, curves=kept.curves.assign(**{metric: values}), metric=metric
        )

    def scores(self, arm: int, chooses: bool | None = None) -> np.ndarray:
        """The scores of an arm's finished runs: [seeds]."""
        return self._select(self._metric_scores, arm, chooses)

    def returns(self, arm: int, chooses: bool | None = None) -> np.ndarray:
        """Like `scores`, but always the return, whatever the metric is."""
        return self._select(self._columns["score"], arm, chooses)

    @functools.cached_property
    def estimates(self) -> pd.DataFrame:
        """By arm, the IQM of all finished seeds: `value`, `low` and `high`."""
        return self.estimated(self._metric_scores, iqm_interval)

    @functools.cached_property
    def progress(self) -> dict[int, float]:
        """By arm, the mean return over all evaluations of the seeds that choose."""
        choosing = self.runs.loc[self.runs["chooses"] & self.runs["score"].notna(), RUN]
        rows = choosing.merge(self.curves[[*RUN, RETURN]])
        return rows[RETURN].groupby(rows["arm"]).mean().fillna(-np.inf).to_dict()

    def estimated(self, values: Any, estimator: Callable[[np.ndarray], Estimate]) -> pd.DataFrame:
        """Apply an estimator, such as `iqm_interval`, to the values of each arm.

        `values` has a number for each row of `runs`. Those that are NaN are left out.
        """
        rows = pd.DataFrame({"arm": self.runs["arm"], "value": np.asarray(values, float)}).dropna()
        table = pd.DataFrame(np.nan, list(self.arms), list(Estimate._fields))
        # There may be thousands of arms, so those with equally many seeds share one call.
        for seeds, part in rows.groupby(rows.groupby("arm")["arm"].transform("size")):
            estimate = estimator(part["value"].to_numpy().reshape(-1, seeds))
            table.loc[part["arm"].unique()] = np.transpose(estimate)
        return table

    @functools.cached_property
    def _metric_scores(self) -> np.ndarray:
        if self.metric == RETURN:
            return self._columns["score"]
        last = self.runs.join(self.curves.groupby(RUN)[self.metric].last().rename("last"), on=RUN)
        return last["last"].where(last["score"].notna()).to_numpy()

    def _select(self, values: np.ndarray, arm: int, chooses: bool | None) -> np.ndarray:
        rows = self._rows[arm]
        wanted = chooses is None or self._columns["chooses"][rows] == chooses
        return values[rows][~np.isnan(values[rows]) & wanted]

    @functools.cached_property
    def _columns(self) -> dict[str, np.ndarray]:  # as arrays, which are far quicker to index
        return {name: self.runs[name].to_numpy() for name in ("score", "chooses")}

    @functools.cached_property
    def _rows(self) -> Mapping[int, np.ndarray]:
        return self.runs.groupby("arm").indices


def collect(
    sources: Sources,
    step: int | None = None,
    choose_on: Iterable[int] | None = None,
    labels: Labels | None = None,
) -> Results:
    """Read and score runs once, for several tables and figures.

    Runs are pooled if they have the same settings and code, and were lengthened in the same way.
    A seed that is given twice counts once. If its two curves differ, the sources are different
    experiments, and each keeps its own row. The order of the sources only sets the order of rows.

    Args:
        sources: runs or a folder's path, or a list of these, or a dict from labels to either.
        step: score each run by its last evaluation up to this step, and not at its end. That
            evaluation must be within 5% of the step.
        choose_on: the seeds on which the best setting of a method is chosen. By default they are
            the lower half of each setting's finished seeds.
        labels: your own names for folders, algorithms and environments. Folders with the same
            label are one method. Arguments that name an environment then take its label.

    Returns:
        The results, which every table and figure accepts in place of runs.
    """
    if isinstance(sources, Results):
        if step is not None or choose_on is not None or labels:
            raise InputError("These runs are scored already; give `collect` the runs themselves.")
        return sources
    return _scored(_with_warm_starts(read_all(sources, labels or {})), step, choose_on)


def shared_steps(curves: pd.DataFrame) -> np.ndarray:
    """The steps that `collect` accepts, and at which every run that has begun has a score."""
    trained = curves[curves["step"] > 0]
    steps, column = np.unique(trained["step"]), trained["step"].to_numpy()
    for schedule in {tuple(column[rows]) for rows in trained.groupby(RUN).indices.values()}:
        latest = np.array([0, *schedule])[np.searchsorted(schedule, steps, side="right")]
        steps = steps[latest >= NEAR * steps]
    return steps


def _with_warm_starts(read: Reading) -> Reading:
    """Count the steps that each warm start had before it, as far as any source recorded them."""
    plans = [origin.plan for origin in read.origins]
    stored = {plan.settings(n).get(_START) for plan in plans for n in range(len(plan.configs))}
    known = {start.digest: start for start in map(WarmStart.parse, stored) if start.steps}
    for arm in read.arms.values():
        start = WarmStart.parse(arm.settings.get(_START))
        arm.warm_start = known.get(start.digest, start)
    earlier = {number: arm.earlier_steps for number, arm in read.arms.items()}
    runs, curves = read.runs, read.curves
    reached = runs["reached"] + runs["arm"].map(earlier).where(runs["reached"] > 0, 0)
    steps = curves["step"] + curves["arm"].map(earlier)
    return read._replace(runs=runs.assign(reached=reached), curves=curves.assign(step=steps))


def _scored(read: Reading, step: int | None, choose_on: Iterable[int] | None) -> Results:
    curves = read.curves.sort_values([*RUN, "step"], ignore_index=True)
    broken = curves.pop("diverged").astype(bool) | ~np.isfinite(curves[RETURN])
    diverged = broken.groupby([curves["arm"], curves["seed"]]).cummax()
    curves[RETURN] = curves[RETURN].mask(diverged, -np.inf)
    if step is None:
        counting = read.runs.loc[read.runs["ended"], RUN].merge(curves)
    else:
        counting = _evaluations_near(step, read, curves)
        curves = curves[curves["step"] <= step]
    last = counting.drop_duplicates(RUN, keep="last")
    last = last[[*RUN, "step", RETURN]].assign(cut=last.get("eval_cut", 0) > 0)
    lost = curves[np.isneginf(curves[RETURN])].groupby(RUN).agg(diverged_at=("step", "min"))
    runs = read.runs.merge(lost.reset_index(), how="left")
    runs = runs.merge(last.rename(columns={RETURN: "score"}), how="left")
    runs["cut"] = runs["cut"].eq(True)
    finished = runs["score"].notna().groupby(runs["arm"])
    lower_half = finished.cumsum() <= finished.transform("sum") // 2
    runs["chooses"] = lower_half if choose_on is None else runs["seed"].isin(list(choose_on))
    name_arms(read.arms, last.groupby("arm")["step"].min().to_dict(), step)
    return Results(read.arms, runs, curves, read.origins, step, read.repeats)


def _evaluations_near(step: int, read: Reading, curves: pd.DataFrame) -> pd.DataFrame:
    """The evaluations that count for this step. Every run that got this far must have one."""
    longest = max(arm.budget for arm in read.arms.values())
    if 0 < step <= longest / NEAR:
        rows = curves[curves["step"].between(NEAR * step, step)]
        there = read.runs[read.runs["ended"] | (read.runs["reached"] >= step)]
        missed = there[RUN].merge(rows, how="left").query("step.isna()")["arm"]
        if missed.empty:
            return rows
        name_arms(read.arms, {}, step)
        arm = min((read.arms[number] for number in set(missed)), key=lambda arm: arm.key)
        reason = (
            f"{arm.label} on {arm.env}, with a budget of {arm.budget:,} steps, "
            f"has no evaluation at step {step:,} or up to {1 - NEAR:.0%} before it."
        )
    else:
        reason = f"The step must be from 1 to the longest budget, which is {longest:,}."
    if not (shared := shared_steps(curves).tolist()):
        raise InputError(f"{reason} There is no step at which every run was evaluated.")
    nearest = min(shared, key=lambda at: abs(at - step))
    raise InputError(f"{reason} The nearest at which every run was evaluated is --step {nearest}.")
