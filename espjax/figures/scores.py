"""How final returns are distributed over seeds."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from espjax.analysis import selection, statistics
from espjax.analysis.results import RETURN, Results, Sources, collect
from espjax.figures import paper

_THRESHOLDS = 300
_MOST_SHAPES = 200  # more dots than this are embedded as one image, to keep vector files small


@paper.drawing
def spread(runs: Sources, metric: str = RETURN, *, ax: paper.Panels = None) -> Figure:
    """Every seed's final return, with the IQM and its interval, for the settings in the curves.

    Args:
        ax: your own axes to draw on, one for each environment.
    """
    results = collect(runs).measuring(metric)
    drawn = paper.colors_by_env(results)
    if ax is None:
        lines = max(len(_name(results, arm).splitlines()) for own in drawn.values() for arm in own)
        heights = [0.75 + max(0.36, 0.16 * lines) * len(colors) for colors in drawn.values()]
        figure: Figure = paper.new_figure(sum(heights))
        axes = list(figure.subplots(len(drawn), 1, squeeze=False, height_ratios=heights).flat)
    else:
        figure, axes = paper.user_axes(ax, len(drawn), "environment")
    when = "the end" if results.step is None else f"step {results.step:,}"
    for own, (env, colors) in zip(axes, drawn.items(), strict=True):
        _draw_seeds(own, results, colors)
        own.set(title=paper.escaped(env, 50), xlabel=f"{paper.metric_name(results)} at {when}")
    return figure


def _draw_seeds(ax: Axes, results: Results, colors: dict[int, str]) -> None:
    for row, (arm, color) in enumerate(colors.items()):
        scores = results.scores(arm)
        finite = scores[np.isfinite(scores)]
        # Steps of the golden ratio spread any number of dots evenly.
        offsets = 0.44 * ((0.5 + 0.618 * np.arange(len(finite))) % 1 - 0.5)
        many = len(finite) > _MOST_SHAPES
        dots = {"markersize": 1.5 if many else 4, "markeredgewidth": 0, "rasterized": many}
        ax.plot(finite, row - 0.1 + offsets, "o", color=color, alpha=0.6, **dots)  # type: ignore[arg-type]
    limits = ax.set_xlim(ax.get_xlim())
    for row, arm in enumerate(colors):
        value, *interval = paper.floored(results.estimates.loc[arm], limits)
        ax.plot(interval, [row + 0.28] * 2, color="black", linewidth=1.2)
        ax.plot(value, row + 0.28, "D", color="black", markersize=3)
    ax.set_yticks(range(len(colors)), [_name(results, arm) for arm in colors])
    ax.set_ylim(len(colors) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.grid(False, axis="y")


def _name(results: Results, arm: int) -> str:
    """Its label, and a line that counts the seeds without a dot, if there are any."""
    label = paper.escaped(results.arms[arm].label, 44)
    scores = results.runs.loc[results.runs["arm"] == arm, "score"]
    counts = {"diverged": np.isinf(scores).sum(), "unfinished": scores.isna().sum()}
    words = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    return f"{label}\n({words} of {len(scores):,})" if words else label


@paper.drawing
def profiles(
    runs: Sources,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    metric: str = RETURN,
    *,
    ax: Axes | None = None,
) -> Figure:
    """The fraction of each method's runs above every score, with a pointwise 95% band.

    A method with several settings enters as in `analysis.best`.

    Args:
        ranges: as for `analysis.aggregate`. Scores on several environments are always normalised.
        ax: your own axes to draw on.
    """
    results = collect(runs).measuring(metric)
    scores = selection.common_scores(results)
    envs = list(next(iter(scores.values())))
    plain = len(envs) == 1 and ranges is None
    scores = scores if plain else selection.normalized_scores(results, ranges)
    pooled = np.concatenate([values for each in scores.values() for values in each.values()])
    finite = pooled[np.isfinite(pooled)] if np.isfinite(pooled).any() else np.zeros(1)
    margin = 0.02 * (np.ptp(finite) or abs(finite[0]) or 1.0)
    thresholds = np.linspace(finite.min() - margin, finite.max() + margin, _THRESHOLDS)
    order = sorted(scores, key=lambda name: (-statistics.iqm(*scores[name].values()), name))
    shown = [name for name in scores if name in order[: len(paper.COLORS)]]
    height = 2.8 + paper.legend_height(shown)
    figure, (own,) = paper.panels(1, 1, height) if ax is None else paper.user_axes(ax, 1, "profile")
    for method, color in zip(shown, paper.COLORS, strict=False):
        value, low, high = statistics.performance_profile([*scores[method].values()], thresholds)
        own.step(thresholds, value, where="post", color=color)
        own.fill_between(thresholds, low, high, step="post", color=color, **paper.BAND)
    some = f": {len(shown)} of {len(scores)} methods" if len(shown) < len(scores) else ""
    own.set(
        title=paper.escaped(", ".join(envs) + some),
        xlabel=f"{paper.metric_name(results)} τ" if plain else "Normalised score τ",
        ylabel="Fraction of runs above τ",
        xlim=(thresholds[0], thresholds[-1]),
        ylim=(-0.02, 1.02),
    )
    own.locator_params(axis="x", nbins=6)
    paper.legend(figure if ax is None else own, shown, paper.COLORS[: len(shown)])
    return figure
