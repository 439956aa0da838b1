"""Returns and losses over the course of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from espjax.analysis import tables
from espjax.analysis.results import RETURN, Results, Sources, collect
from espjax.analysis.statistics import FEWEST_SEEDS
from espjax.errors import InputError, unknown
from espjax.figures import paper

_NOT_LOSSES = (RETURN, "eval_length", "seconds")
_MOST_POINTS = 200
_MOST_SEEDS = 32


@paper.drawing
def learning_curves(runs: Sources, metric: str = RETURN, *, ax: paper.Panels = None) -> Figure:
    """The IQM of the greedy return over training, with a pointwise 95% band.

    A setting with too few seeds for a band shows each seed as a thin line. If an environment has
    more than eight settings, only the best four to eight are drawn.

    Args:
        ax: your own axes to draw on, one for each environment.

    Returns:
        The figure. A new one is 6.5 inches wide, and has TrueType fonts in PDF.
    """
    results = collect(runs).measuring(metric)
    drawn = paper.colors_by_env(results)
    names = {env: [results.arms[arm].label for arm in arms] for env, arms in drawn.items()}
    if ax is None:
        heights = [2.8 + paper.legend_height(own) for own in names.values()]
        figure: Figure = paper.new_figure(sum(heights))
        parts = figure.subfigures(len(drawn), 1, squeeze=False, height_ratios=heights).flat
        axes = [part.add_subplot() for part in parts]
    else:
        figure, axes = paper.user_axes(ax, len(drawn), "environment")
    for own, (env, colors) in zip(axes, drawn.items(), strict=True):
        _draw_iqms(own, results, colors)
        own.set(
            xlabel="Environment steps",
            ylabel=f"{paper.metric_name(results)} (IQM)",
            title=_title(results, env, len(colors)),
        )
        paper.step_axis(own)
        paper.legend(own.figure if ax is None else own, names[env], list(colors.values()))
    return figure


@paper.drawing
def seed_curves(runs: Sources, metric: str = RETURN, *, ax: paper.Panels = None) -> Figure:
    """The curve of each single seed, in a panel for each setting that `learning_curves` draws.

    A panel shows the first 32 seeds at most. A cross marks where a run diverged.

    Args:
        ax: your own axes to draw on, one for each setting.
    """
    results = collect(runs).measuring(metric)
    colors = {arm: c for own in paper.colors_by_env(results).values() for arm, c in own.items()}
    if ax is None:
        figure: Figure
        figure, axes = paper.panels(len(colors), 2 if len(colors) == 4 else 3, height=1.9)
    else:
        figure, axes = paper.user_axes(ax, len(colors), "setting")
    first_on_env: dict[str, Axes] = {}
    for own, (number, color) in zip(axes, colors.items(), strict=True):
        arm, curves = results.arms[number], tables.seed_curves(results, number)
        for _, curve in curves.iloc[:, :_MOST_SEEDS].items():
            finite = curve[np.isfinite(curve)]
            style: Any = {"color": color, "linewidth": 0.7, "alpha": 0.6, "markersize": 4}
            marker = "x" if np.isneginf(curve).any() else "o" if len(finite) == 1 else None
            own.plot(finite, marker=marker, markevery=slice(-1, None), **style)
        title = arm.label if len(results.envs) == 1 else f"{arm.label} on {arm.env}"
        own.set(xlabel="Environment steps", ylabel=paper.metric_name(results))
        own.set_title(paper.escaped(title, 32), fontsize=8)
        paper.step_axis(own)
        if ax is None and first_on_env.setdefault(arm.env, own) is not own:
            own.sharey(first_on_env[arm.env])
    return figure


def _title(results: Results, env: str, shown: int) -> str:
    count = sum(arm.env == env for arm in results.arms.values())
    some = f": {shown} of {count:,} settings" if count > shown else ""
    return paper.escaped(env + some)


def _draw_iqms(ax: Axes, results: Results, colors: dict[int, str]) -> None:
    curves = {arm: tables.curve(results, arm) for arm in colors}
    for arm, curve in curves.items():
        marker = "o" if len(curve) == 1 else None
        ax.plot(curve["step"], curve["iqm"], color=colors[arm], marker=marker)
        for bound in ("low", "high"):
            ax.update_datalim(curve[["step", bound]].to_numpy(float))
        if 1 < curve["seeds"].max() < FEWEST_SEEDS:
            seeds = tables.seed_curves(results, arm)
            ax.plot(seeds.index, seeds, color=colors[arm], linewidth=0.5, alpha=0.45)
    ax.autoscale_view()
    limits = ax.set_ylim(ax.get_ylim())
    for arm, curve in curves.items():
        low, high = (paper.floored(curve[bound], limits) for bound in ("low", "high"))
        ax.fill_between(curve["step"], low, high, color=colors[arm], **paper.BAND)
        if len(lost := curve.loc[np.isneginf(curve["iqm"]), "step"]):
            edge = ax.get_xaxis_transform()
            ax.plot(lost.iloc[0], 0, "x", color=colors[arm], transform=edge, clip_on=False)


@paper.drawing
def losses(
    runs: Sources,
    env: str | None = None,
    metric: str | Sequence[str] | None = None,
    *,
    ax: paper.Panels = None,
) -> Figure:
    """A panel for each loss or other metric, with its median and quartiles over the seeds.

    A run counts until it diverges.

    Args:
        env: which environment, if the runs have several.
        metric: a column of the curves, or several. By default all that the agent and the
            environment's `info` report.
        ax: your own axes to draw on, one for each metric.
    """
    results = collect(runs)
    if env is None and len(results.envs) > 1:
        raise InputError(f"These runs have several environments; give env from {results.envs}.")
    env = env or results.envs[0]
    results = results.only(env)
    colors = paper.colors_by_env(results)[env]
    curves = results.curves
    rows = curves[curves["arm"].isin(colors) & np.isfinite(curves[RETURN])]
    rows = rows.replace([np.inf, -np.inf], np.nan)
    metrics = _metrics_to_draw(
        metric, [name for name in results.metrics if rows[name].notna().any()]
    )
    if not metrics:
        raise InputError(f"The runs on {env} have recorded no finite losses.")
    names = [results.arms[arm].label for arm in colors]
    if ax is None:
        figure: Figure
        figure, axes = paper.panels(len(metrics), 2 if len(metrics) == 4 else 3, height=1.7)
        figure.set_figheight(figure.get_figheight() + 0.2 + paper.legend_height(names))
        figure.suptitle(_title(results, env, len(colors)), fontsize=9)
    else:
        figure, axes = paper.user_axes(ax, len(metrics), "metric")
    quartiles = rows.groupby(["arm", "step"])[metrics].quantile(np.array([0.25, 0.5, 0.75]))
    for own, name in zip(axes, metrics, strict=True):
        _draw_metric(own, quartiles[name].unstack().dropna(), colors)
        own.set(title=paper.escaped(name, 30), xlabel="Environment steps")
    paper.legend(figure if ax is None else axes[0], names, list(colors.values()))
    return figure


def _metrics_to_draw(asked: str | Sequence[str] | None, recorded: list[str]) -> list[str]:
    if asked is None:
        others = set(recorded).difference(_NOT_LOSSES)
        return sorted(others, key=lambda name: ("loss" not in name, name))
    names = [asked] if isinstance(asked, str) else list(dict.fromkeys(asked))
    for name in set(names).difference(recorded):
        raise unknown("metric", name, recorded)
    return names


def _draw_metric(ax: Axes, quartiles: pd.DataFrame, colors: dict[int, str]) -> None:
    for arm, rows in quartiles.groupby("arm"):
        rows = rows.iloc[:: -(-len(rows) // _MOST_POINTS)]
        steps, (low, median, high) = rows.index.get_level_values("step"), rows.to_numpy().T
        marker = "o" if len(steps) == 1 else None
        ax.plot(steps, median, color=colors[arm], linewidth=1, marker=marker, markersize=3)
        ax.fill_between(steps, low, high, color=colors[arm], **paper.BAND)
    if 0 < 100 * quartiles.min(axis=None) < quartiles.max(axis=None):
        ax.set_yscale("log")
        ax.minorticks_off()
    paper.step_axis(ax)
