"""How the final return depends on the swept settings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from espjax.analysis import formatting, labels
from espjax.analysis.arms import grouped
from espjax.analysis.results import RETURN, Results, Sources, collect
from espjax.errors import InputError
from espjax.figures import paper

_MOST_TICKS = 10
_MOST_SIDE = 64  # cells along one side of a heat map
_MOST_INTERVALS = 64


class Levels(NamedTuple):
    """The values that a swept setting takes, in rising order if they are numbers."""

    path: str
    values: list[Any]
    of_arm: np.ndarray  # [arms], the index of each arm's value

    @classmethod
    def of(cls, path: str, taken: list[Any]) -> "Levels":
        values = list({labels.exact(value): value for value in taken}.values())
        values = sorted(values) if _are_numbers(values) else values
        places = {labels.exact(value): place for place, value in enumerate(values)}
        return cls(path, values, np.array([places[labels.exact(value)] for value in taken]))

    def label(self, axis: Any) -> None:
        places = range(0, len(self.values), -(-len(self.values) // _MOST_TICKS))
        names = [paper.escaped(labels.brief(self.values[place])) for place in places]
        crowded = axis.axis_name == "x" and len(names) * max(map(len, names)) > 30
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axis.set_ticks(places, names, **slant)
        axis.set_label_text(paper.escaped(self.path, 40))


@paper.drawing
def sensitivity(runs: Sources, metric: str = RETURN, *, ax: paper.Panels = None) -> Figure:
    """The IQM of every setting of each sweep.

    One swept setting gives a line with intervals, and a grid of two a heat map. Anything else
    gives a panel for each, with a dot per combination.

    Args:
        ax: your own axes to draw on, one for each panel.
    """
    results = collect(runs).measuring(metric)
    sweeps = grouped(results.arms, lambda arm: arm.sweep_key)
    plots = [(results.arms[arms[0]], draw) for arms in sweeps for draw in _plots(results, arms)]
    if not plots:
        raise InputError("These runs sweep no setting.")
    count, height = len(plots), 3.2 if len(plots) == 1 else 2.6
    figure, axes = (
        paper.panels(count, 2, height) if ax is None else paper.user_axes(ax, count, "panel")
    )
    for own, (arm, draw) in zip(axes, plots, strict=True):
        draw(own, f"{paper.metric_name(results)} (IQM)")
        own.set_title(paper.escaped(f"{arm.method} on {arm.env}", 40))
    return figure


def _plots(results: Results, arms: list[int]) -> list[Callable[[Axes, str], None]]:
    """A function for each panel of one sweep. It takes the axes and the metric's name."""
    settings, every = [results.arms[arm].settings for arm in arms], results.estimates["value"]
    swept = [Levels.of(p, [own[p] for own in settings]) for p in labels.differing(settings)]
    if len(swept) == 1 and len(arms) <= _MOST_INTERVALS:
        estimates = results.estimates.loc[arms].to_numpy()
        return [functools.partial(_line, swept[0], estimates)]
    iqms = every[arms].to_numpy()
    sides = [len(levels.values) for levels in swept]
    if len(swept) == 2 and max(sides) <= _MOST_SIDE and np.prod(sides) <= 2 * len(arms):
        # On one environment, a colour means the same return in every map.
        env, scale = results.arms[arms[0]].env, Normalize()
        peers = [iqm for arm, iqm in every.items() if results.arms[arm].env == env]
        scale.autoscale([iqm for iqm in peers if np.isfinite(iqm)] or [0, 1])
        return [functools.partial(_heat_map, swept[0], swept[1], iqms, scale)]
    return [functools.partial(_dots, levels, iqms) for levels in swept]


def _line(levels: Levels, estimates: np.ndarray, ax: Axes, name: str) -> None:
    x, (value, low, high) = _set_up_axes(ax, levels, name), estimates[np.argsort(levels.of_arm)].T
    line = "-" if _are_numbers(levels.values) else ""
    ax.plot(x, value, f"o{line}", color=paper.COLORS[0], markersize=4)
    ax.update_datalim(np.column_stack([np.tile(x, 2), np.concatenate([low, high])]))
    ax.autoscale_view()
    limits = ax.set_ylim(ax.get_ylim())
    ax.vlines(x, paper.floored(low, limits), paper.floored(high, limits), color=paper.COLORS[0])
    _mark_diverged(ax, x[np.isneginf(value)])


def _dots(levels: Levels, iqms: np.ndarray, ax: Axes, name: str) -> None:
    x, many = _set_up_axes(ax, levels, name)[levels.of_arm], len(iqms) > 200
    dots: dict[str, Any] = {"markersize": 3, "markeredgewidth": 0, "alpha": 0.3 if many else 0.7}
    ax.plot(x, iqms, "o", color=paper.COLORS[0], rasterized=many, **dots)
    _mark_diverged(ax, np.unique(x[np.isneginf(iqms)]))


def _set_up_axes(ax: Axes, levels: Levels, name: str) -> np.ndarray:
    """Label the axes, and return the x coordinate of each value."""
    ax.set_ylabel(name)
    if not _are_numbers(levels.values) or len(levels.values) <= _MOST_TICKS:
        levels.label(ax.xaxis)
        ax.set_xlim(-0.5, len(levels.values) - 0.5)
        return np.arange(len(levels.values))
    ax.set_xlabel(paper.escaped(levels.path, 40))
    if 0 < 20 * levels.values[0] < levels.values[-1]:
        ax.set_xscale("log")
    return np.array(levels.values)


def _mark_diverged(ax: Axes, x: np.ndarray) -> None:
    if len(x):
        edge = ax.get_xaxis_transform()
        ax.plot(x, 0 * x, "x", color=paper.COLORS[1], transform=edge, clip_on=False)


def _heat_map(
    across: Levels, up: Levels, iqms: np.ndarray, scale: Normalize, ax: Axes, name: str
) -> None:
    cells = np.full((len(up.values), len(across.values)), np.nan)
    cells[up.of_arm, across.of_arm] = iqms
    colors = matplotlib.colormaps["viridis"].with_extremes(bad="#eeeeee")
    image = ax.imshow(cells, colors, scale, origin="lower", aspect="auto", interpolation="none")
    ax.figure.colorbar(image, ax=ax, label=name).outline.set_visible(False)
    rows, columns = np.nonzero(np.isneginf(cells))
    ax.plot(columns, rows, "x", color=paper.COLORS[1], markersize=min(6, 70 / max(cells.shape)))
    if cells.shape[0] <= 10 and cells.shape[1] <= paper.fitting(6):
        for row, column in np.argwhere(np.isfinite(cells)).tolist():
            value = cells[row, column]
            ink = "black" if float(scale(value)) > 0.6 else "white"
            ax.text(column, row, formatting.number(value, 3), color=ink, ha="center", va="center")
    across.label(ax.xaxis)
    up.label(ax.yaxis)
    ax.grid(False)
    ax.spines[:].set_visible(False)


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)
