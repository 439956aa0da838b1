"""Tables over runs, as pandas frames. `low` and `high` bound a 95% interval."""

import collections
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from espjax.analysis import labels, selection, statistics
from espjax.analysis.results import Results, Sources, collect
from espjax.errors import EspjaxError

if TYPE_CHECKING:
    from espjax.experiment import Experiment

MOST_ROWS = 40
_IQM = ["iqm", "low", "high"]
_MOST_POINTS = 50


def summary(runs: Sources) -> pd.DataFrame:
    """A row per setting: the interquartile mean of the final return over its finished seeds."""
    results = collect(runs)
    counts = results.runs.groupby("arm").agg(
        steps=("step", "max"),
        planned=("seed", "size"),
        seeds=("score", "count"),
        diverged=("diverged_at", "count"),
    )
    estimates = [results.estimate(arm) for arm in counts.index]
    table = pd.DataFrame(estimates, counts.index, _IQM).join(counts)
    table["unfinished"] = table.pop("planned") - table["seeds"]
    table = table.astype({"steps": "Int64"})[["steps", "seeds", *_IQM, "diverged", "unfinished"]]
    return _named(results, table.reset_index())


def best_first(table: pd.DataFrame) -> pd.DataFrame:
    """A summary in the order for a reader who will not see it all: each environment's best."""
    if len(table) <= MOST_ROWS:
        return table
    places = table.groupby("env")["iqm"].rank("first", ascending=False)
    return table.loc[places.sort_values(kind="stable").index]


def best(runs: Sources) -> pd.DataFrame:
    """The best setting of each sweep, chosen on some seeds and scored on the others.

    The column `experiment` has it ready to train. It is None where that needs code of your own
    which was not given, and for a folder that was passed through `collect`.
    """
    results = collect(runs)
    swept = {arm for group in selection.sweeps(results) if len(group) > 1 for arm in group}
    rows = []
    for arm, _, _, scores, among in selection.entries(results):
        if arm in swept:
            counts = among, len(results.scores(arm, chooses=True)), len(scores)
            rows.append([arm, *counts, *statistics.iqm_interval(scores), np.isinf(scores).sum()])
    columns = ["arm", "best_of", "choosing_seeds", "seeds", *_IQM, "diverged"]
    experiments = [_experiment(results, row[0], load=runs is not results) for row in rows]
    table = _named(results, pd.DataFrame(rows, columns=columns))
    return table.assign(experiment=pd.Series(experiments, dtype=object))


def improvement(runs: Sources) -> pd.DataFrame:
    """The probability that a run of one method beats a run of another on the same task.

    A task is an environment with its parameters and a budget. Methods that meet on several
    environments, once on each, also get a row for their average.
    """
    results = collect(runs)
    tasks = collections.defaultdict(list)
    for entry in selection.entries(results):
        tasks[entry.task].append(entry)
    meetings = collections.defaultdict(list)
    for group in tasks.values():
        for first, second in itertools.combinations(sorted(group, key=lambda e: e.method), 2):
            meetings[first.method, second.method].append((first, second))
    rows = []
    for methods, pairs in meetings.items():
        parts = {first.task: [(first.scores, second.scores)] for first, second in pairs}
        if len({results.arms[first.arm].env for first, _ in pairs}) == len(pairs) > 1:
            parts[f"mean of {len(pairs)}"] = list(itertools.chain(*parts.values()))
        for task, scores in parts.items():
            rows.append([task, *methods, *statistics.probability_of_improvement(scores)])
    return pd.DataFrame(rows, columns=["task", "method", "over", "probability", "low", "high"])


def aggregate(
    runs: Sources, ranges: Mapping[str, tuple[float, float]] | None = None
) -> pd.DataFrame:
    """A row per method: the IQM of normalised scores over the environments that all have."""
    rows = []
    for method, scores in selection.normalized(collect(runs), ranges).items():
        seeds, estimate = sum(map(len, scores.values())), statistics.iqm_interval(*scores.values())
        rows.append([method, ", ".join(map(labels.text, scores)), seeds, *estimate])
    return pd.DataFrame(rows, columns=["method", "envs", "runs", *_IQM])


def curve(results: Results, arm: int) -> pd.DataFrame:
    """An arm's IQM at up to 50 of its evaluations, over the seeds that have reached each."""
    rows = results.curves[results.curves["arm"] == arm]
    returns = rows.pivot(index="step", columns="seed", values="eval_return")
    returns = returns.iloc[::-1].iloc[:: max(1, -(-len(returns) // _MOST_POINTS))]
    table = pd.DataFrame(np.nan, returns.index, _IQM).assign(seeds=returns.count(axis=1))
    for seeds, part in returns.groupby(table["seeds"]):
        scores = np.sort(part.to_numpy())[:, :seeds]  # NaN, for a step not reached, sorts last
        table.loc[part.index, _IQM] = np.transpose(statistics.iqm_interval(scores))
    return table.sort_index().reset_index()


def diverged(runs: Sources) -> pd.DataFrame:
    """A row per run that turned non-finite, with the first evaluation that showed it."""
    results = collect(runs)
    rows = results.runs.dropna(subset="diverged_at")
    return _named(results, _traced(results, rows).assign(step=rows["diverged_at"].astype(int)))


def unfinished(runs: Sources) -> pd.DataFrame:
    """A row per run that has no score yet, with its latest evaluation."""
    results = collect(runs)
    rows = results.runs[results.runs["score"].isna()]
    return _named(results, _traced(results, rows).assign(step=rows["reached"]))


def settings(runs: Sources) -> pd.DataFrame:
    """Every setting of each experiment, exactly. A swept one lists its values."""
    groups = collections.defaultdict(list)
    for arm in collect(runs).arms.values():
        groups[arm.sweep].append(arm)
    columns: dict[str, dict[str, str]] = {}
    for arms in groups.values():
        name = arms[0].label if len(arms) == 1 else f"{labels.text(arms[0].algorithm)} sweep"
        name = f"{name} on {labels.text(arms[0].env)}"
        columns[f"{name} ({len(columns) + 1})" if name in columns else name] = {
            path: "; ".join(dict.fromkeys(labels.text(arm.settings[path]) for arm in arms))
            for path in arms[0].settings
        }
    return pd.DataFrame(columns).sort_index().fillna("").reset_index(names="path")


def versions(runs: Sources) -> pd.DataFrame:
    """The device and packages that trained each source."""
    rows = [
        {"source": name, "runs": len(plan.runs), "device": plan.device, **plan.versions}
        for name, plan, _ in collect(runs).origins
    ]
    return pd.DataFrame(rows).fillna("")


def _experiment(results: Results, arm: int, load: bool) -> "Experiment | None":
    finished = results.runs[(results.runs["arm"] == arm) & results.runs["score"].notna()]
    origin, run = finished[["origin", "run"]].iloc[0]
    name, _, runs = results.origins[origin]
    if runs is None and not load:
        return None
    from espjax import api  # only now, as it starts JAX's backend, and a report needs none

    try:
        runs = api.load(name) if runs is None else runs
        return runs[runs.ids.index(run)].experiment
    except EspjaxError:
        return None


def _traced(results: Results, rows: pd.DataFrame) -> pd.DataFrame:
    sources = [results.origins[origin].name for origin in rows["origin"]]
    return rows[["arm", "seed"]].assign(source=sources, run=rows["run"])


def _named(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """The table with each arm's number replaced by its environment and label."""
    arms = [results.arms[arm] for arm in table["arm"]]
    names: dict[str, Any] = {
        "env": [labels.text(arm.env) for arm in arms],
        "setting": [arm.label for arm in arms],
    }
    return pd.DataFrame(names, dtype=str).join(table.drop(columns="arm").reset_index(drop=True))
