"""Tables over runs, as pandas frames. `low` and `high` bound a 95% interval."""

import collections
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from espjax.analysis import formatting, labels, selection, statistics
from espjax.analysis.arms import grouped, shared_label
from espjax.analysis.results import RETURN, Results, Sources, collect
from espjax.errors import EspjaxError

if TYPE_CHECKING:
    from espjax.experiment import Experiment

MOST_ROWS = 40
_IQM = ["iqm", "low", "high"]
_MOST_POINTS = 50


def summary(runs: Sources, metric: str = RETURN) -> pd.DataFrame:
    """The interquartile mean of each setting's final return, over all of its finished seeds.

    To quote the best of several settings, use `best`: the highest row here is partly luck.

    Returns:
        A row per setting, with its `steps`, `seeds`, `iqm`, `low` and `high`, and the numbers of
        `diverged` and `unfinished` runs. Where they apply, `earlier_steps` is the part of `steps`
        that a warm start had before, and `cut` counts the runs whose episodes were cut short.
    """
    results = collect(runs).measuring(metric)
    counts = results.runs.groupby("arm").agg(
        steps=("step", "max"),
        planned=("seed", "size"),
        seeds=("score", "count"),
        diverged=("diverged_at", "count"),
    )
    table = results.estimates.set_axis(_IQM, axis=1).join(counts)
    table["unfinished"] = table.pop("planned") - table["seeds"]
    table = table.astype({"steps": "Int64"})[["steps", "seeds", *_IQM, "diverged", "unfinished"]]
    if any(arm.warm_start.digest for arm in results.arms.values()):
        earlier = [arm.warm_start.steps for arm in results.arms.values()]
        table.insert(1, "earlier_steps", pd.array(earlier, "Int64"))
    return named(results, _with_cut(results, table))


def seeds(runs: Sources) -> pd.DataFrame:
    """The score of every single run.

    Returns:
        A row per finished run, with its `seed`, the `step` at which it is scored, and its `score`,
        which is -inf if it diverged.
    """
    results = collect(runs)
    rows = results.runs.dropna(subset="score").astype({"step": int}).set_index("arm")
    columns = ["seed", "step", "score", "cut"] if rows["cut"].any() else ["seed", "step", "score"]
    return named(results, rows.loc[[arm for arm in results.arms if arm in rows.index], columns])


def for_reading(results: Results) -> Results:
    """The results in the order for a reader. If there are many arms, the best ones come first."""
    return (
        results if len(results.arms) <= MOST_ROWS else results.among(selection.best_first(results))
    )


def best(runs: Sources) -> pd.DataFrame:
    """The best setting of each method on each task, chosen on some seeds and scored on the others.

    The settings may come from a sweep or from several folders. The highest IQM wins. Ties go to
    the fewest diverged runs, and then to the highest mean. If all settings tie, none is best.

    Returns:
        A row per method and task that has a best, with the `iqm`, `low` and `high` of the `seeds`
        that did not choose. If `tied` is above 1, `setting` lists the values that share first
        place, and the other columns describe the one that learned fastest. `experiment` is ready
        to train. It is None if the folder needs your own code or was passed through `collect`; in
        that case pass `espjax.load(DIR)`.
    """
    results = collect(runs)
    table = winners(results)
    found = [_experiment(results, arm, load=runs is not results) for arm in table.index]
    return table.reset_index(drop=True).assign(experiment=pd.Series(found, dtype=object))


def winners(results: Results) -> pd.DataFrame:
    """The table of `best`, indexed by arm. It lacks the experiments, and so needs no JAX."""
    chosen = [entry for entry in selection.entries(results) if len(entry.tied) < entry.best_of]
    rows = {}
    for entry in chosen:
        counts = entry.best_of, len(entry.tied), len(results.scores(entry.arm, chooses=True))
        estimate = statistics.iqm_interval(entry.scores)
        rows[entry.arm] = [*counts, len(entry.scores), *estimate, np.isinf(entry.scores).sum()]
    columns = ["best_of", "tied", "choosing_seeds", "seeds", *_IQM, "diverged"]
    table = _with_cut(results, pd.DataFrame(rows.values(), list(rows), columns))
    names = [shared_label(results.arms[arm] for arm in entry.tied) for entry in chosen]
    return named(results, table).assign(setting=pd.Series(names, dtype=str)).set_axis(table.index)


def comparison(runs: Sources) -> pd.DataFrame:
    """Methods by environments, for a paper.

    `to_latex` and `to_markdown` give it a row per method and a column per task, with the best in
    bold. Another budget or other parameters make another task, and so another column. A method with
    several settings enters as in `best`.

    Returns:
        A row per `method` and `task`, with its `seeds`, `iqm`, `low` and `high`. `best` marks the
        highest IQM of a task, unless it has no rival or reads the same as the next when printed.
    """
    results = collect(runs)
    rows = {
        e.arm: [e.method, e.task, len(e.scores), *statistics.iqm_interval(e.scores), False]
        for e in selection.entries(results)
    }
    table = pd.DataFrame(rows.values(), list(rows), ["method", "task", "seeds", *_IQM, "best"])
    table = _with_cut(results, table).reset_index(drop=True)
    for _, own in table.groupby("task")["iqm"]:
        if len(set(map(formatting.number, own.nlargest(2)))) == 2:
            table.loc[own.idxmax(), "best"] = True
    return table


def improvement(runs: Sources) -> pd.DataFrame:
    """The probability that a run of one method beats a run of another on the same task.

    A task is an environment with its parameters and a budget. A method with several settings
    enters as in `best`. If it has just two, as in an ablation, those are compared too.

    Returns:
        A row per `task`, `method` and the method that it is `over`, with the `probability`, `low`
        and `high`. Two methods with one task on each of several environments also get a mean.
    """
    results = collect(runs)
    tasks = collections.defaultdict(list)
    for entry in selection.entries(results):
        tasks[entry.task].append(entry)
    meetings = collections.defaultdict(list)
    for group in [*tasks.values(), *selection.head_to_head(results)]:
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
    """The IQM of normalised scores over the environments that all methods have.

    A method with several settings enters as in `best`.

    Args:
        ranges: by environment, the returns that count as 0 and 1. By default they are the lowest
            and highest at any evaluation, and so depend on the runs given.

    Returns:
        A row per `method`, with its `envs`, `runs`, `iqm`, `low` and `high`.
    """
    rows = []
    for method, scores in selection.normalized_scores(collect(runs), ranges).items():
        seeds, estimate = sum(map(len, scores.values())), statistics.iqm_interval(*scores.values())
        rows.append([method, ", ".join(scores), seeds, *estimate])
    return pd.DataFrame(rows, columns=["method", "envs", "runs", *_IQM])


def seed_curves(results: Results, arm: int) -> pd.DataFrame:
    """An arm's metric, with a row per step and a column per seed."""
    rows = results.curves[results.curves["arm"] == arm]
    return rows.pivot(index="step", columns="seed", values=results.metric).dropna(how="all")


def curve(results: Results, arm: int) -> pd.DataFrame:
    """An arm's IQM at up to 50 of its evaluations, each over the seeds that have got that far."""
    values = seed_curves(results, arm)
    if len(values) > _MOST_POINTS:  # spread over evaluations, so early ones stay denser
        values = values.iloc[np.linspace(0, len(values) - 1, _MOST_POINTS).round().astype(int)]
    table = pd.DataFrame(np.nan, values.index, _IQM).assign(seeds=values.count(axis=1))
    for seeds, part in values.groupby(table["seeds"]):
        scores = np.sort(part.to_numpy())[:, :seeds]  # NaN, for a step not reached, sorts last
        table.loc[part.index, _IQM] = np.transpose(statistics.iqm_interval(scores))
    return table.reset_index()


def diverged(runs: Sources) -> pd.DataFrame:
    """The runs that diverged.

    Returns:
        A row per run, with its `seed`, `source`, `run` and the first `step` that showed it.
    """
    results = collect(runs)
    return _run_table(results, results.runs.dropna(subset="diverged_at"), "diverged_at")


def unfinished(runs: Sources) -> pd.DataFrame:
    """The runs that have no score yet.

    Returns:
        A row per run, with its `seed`, `source`, `run` and the `step` of its latest evaluation.
    """
    results = collect(runs)
    return _run_table(results, results.runs[results.runs["score"].isna()], "reached")


def settings(runs: Sources) -> pd.DataFrame:
    """Every setting of each experiment, exactly.

    Returns:
        A row per `path` and a column per experiment or sweep. A swept setting lists its values.
    """
    every = collect(runs).arms
    columns: dict[str, dict[str, str]] = {}
    for group in grouped(every, lambda arm: arm.sweep_key):
        arms = [every[number] for number in group]
        name = arms[0].label if len(arms) == 1 else f"{arms[0].method} sweep"
        name = f"{name} on {arms[0].env}"
        columns[f"{name} ({len(columns) + 1})" if name in columns else name] = {
            path: "; ".join(dict.fromkeys(labels.exact(arm.settings.get(path)) for arm in arms))
            for path in arms[0].settings
        }
    table = pd.DataFrame(columns).sort_index(key=lambda paths: paths.map(lambda p: ("." in p, p)))
    return table.fillna("").reset_index(names="path")


def versions(runs: Sources) -> pd.DataFrame:
    """The devices and packages that trained the runs.

    Returns:
        A row per `source`, with its `runs`, its `device` and the versions of packages.
    """
    rows = [
        {"source": name, "runs": len(plan.ids), "device": plan.device, **plan.versions}
        for name, plan, _ in collect(runs).origins
    ]
    return pd.DataFrame(rows).fillna("")


def named(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Replace a table's index of arms by the columns `env` and `setting`."""
    arms = [results.arms[arm] for arm in table.index]
    names = {"env": [arm.env for arm in arms], "setting": [arm.label for arm in arms]}
    return pd.DataFrame(names, dtype=str).join(table.reset_index(drop=True))


def _with_cut(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Add to a table by arm the number of runs whose episodes were cut short, if there are any."""
    cut = results.runs.groupby("arm")["cut"].sum()[table.index]
    return table.assign(cut=cut) if cut.any() else table


def _run_table(results: Results, rows: pd.DataFrame, step: str) -> pd.DataFrame:
    sources = [results.origins[origin].name for origin in rows["origin"]]
    table = rows[["arm", "seed"]].assign(source=sources, run=rows["run"])
    return named(results, table.assign(step=rows[step].astype(int)).set_index("arm"))


def _experiment(results: Results, arm: int, load: bool) -> "Experiment | None":
    finished = results.runs[(results.runs["arm"] == arm) & results.runs["score"].notna()]
    origin, run = finished[["origin", "run"]].iloc[0]
    name, _, runs = results.origins[origin]
    if runs is None and not load:
        return None
    from espjax import api  # not at the top, as it starts JAX's backend

    try:
        runs = api.load(name) if runs is None else runs
        return runs[runs.ids.index(run)].experiment
    except EspjaxError:
        return None
