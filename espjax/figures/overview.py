"""The summary of a policy, or the comparison of two, as a page or a figure."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from espjax.explanations.comparison import Comparison
from espjax.explanations.summary import MAP_SECTION, PolicyMap, Summary
from espjax.explanations.text import Section, quoted
from espjax.figures import fonts
from espjax.figures.decision import MUTED, STRONG, STYLE
from espjax.figures.episode_page import report_page

_WIDTH, _MARGIN, _LINE, _MAP = 9.0, 0.3, 0.21, 3.2  # inches
_LETTER = 0.072  # the width of one, in inches
_COLOURS = *STRONG, "#009e73", "#cc79a7", "#56b4e9", "#f0e442", "#5c3d99", "#8c564b", "#999999"


def overview_page(result: Summary | Comparison, title: str = "") -> str:
    """What `espjax.summarize` or `espjax.compare` gave, as HTML. `title` names the runs."""
    pictures = {}
    if isinstance(result, Summary) and result.map:
        with matplotlib.rc_context(STYLE):
            figure = Figure((3.8, _map_height(result.map) + 0.5), layout="constrained")
            _draw_map(figure.add_subplot(), result.map, "outside upper left")
        text = io.StringIO()
        with fonts.legible(figure, "svg"):
            figure.savefig(text, format="svg", metadata={"Date": None})
        action = "commonest" if result.map.discrete else "mean"
        caption = f"Its {action} action over {quoted(result.map.names)}, in the states it reached."
        pictures[MAP_SECTION] = text.getvalue(), caption
    heading = "A policy at a glance" if isinstance(result, Summary) else "Two policies compared"
    return report_page(heading, title, result.sections, result.situations, pictures)


def overview_figure(result: Summary | Comparison, title: str = "") -> Figure:
    """The same as one tall figure, which pyplot does not know of."""
    policy_map = result.map if isinstance(result, Summary) else None
    blocks: list[tuple[float, Section | PolicyMap]] = []
    for section in result.sections:
        blocks.append((_LINE * (len(_text(section)) + len(section.fixed_lines()) + 2.6), section))
        if policy_map and section.title == MAP_SECTION:
            blocks.append((_map_height(policy_map), policy_map))
    heights, heading = [height for height, _ in blocks], fonts.wrap(title, 120)
    with matplotlib.rc_context(STYLE):
        figure = Figure((_WIDTH, sum(heights) + _LINE * len(heading)), dpi=120)
        figure.text(_MARGIN / _WIDTH, 0.995, "\n".join(heading), color=MUTED, va="top")
        ratios = [_LINE * len(heading) + 0.1, *heights]
        parts: Any = figure.subfigures(
            len(ratios), height_ratios=ratios, hspace=0, facecolor="none"
        )
        for part, (height, block) in zip(parts[1:], blocks, strict=True):
            if isinstance(block, Section):
                _draw_section(part.add_axes((0, 0, 1, 1)), block, height)
            else:
                _draw_map(
                    part.add_axes((0.1, 0.6 / height, 0.45, 1 - 0.65 / height)),
                    block,
                    "center right",
                )
    fonts.add_fonts(figure)
    return figure


def _text(section: Section) -> list[str]:
    return fonts.wrap(section.text, int((_WIDTH - 2 * _MARGIN) / _LETTER))


def _draw_section(ax: Axes, section: Section, height: float) -> None:
    """The axes count inches across, and lines downwards."""
    ax.set(xlim=(0, _WIDTH), ylim=(height / _LINE, 0))
    ax.set_axis_off()
    text, fixed = _text(section), section.fixed_lines()
    ax.text(_MARGIN, 0.8, section.title, weight="bold", size=11, va="center")
    for row, line in enumerate(text):
        ax.text(_MARGIN, 2 + row, line, va="center")
    # A long table shrinks to fit, and leaves room for its bars.
    room, longest = _WIDTH - 2 * _MARGIN - 2 * bool(section.bars), max(map(len, fixed), default=1)
    top, scale = 2.3 + len(text), min(1, room / (longest * _LETTER))
    for row, line in enumerate(fixed):
        ax.text(_MARGIN, top + row, line, family="monospace", size=8.5 * scale, va="center")
    if section.bars:
        bars, left = np.array(section.bars), _MARGIN + longest * _LETTER * scale + 0.2
        low, high = min(bars.min(), 0), max(bars.max(), 0)
        unit = (_WIDTH - _MARGIN - left) / (high - low or 1)
        colours = [STRONG[int(bar < 0)] for bar in bars]
        ax.barh(top + 2 + np.arange(len(bars)), bars * unit, 0.7, left - low * unit, color=colours)


def _map_height(policy_map: PolicyMap) -> float:
    return _MAP if len(policy_map.names) == 2 else _MAP / 2.5


def _draw_map(ax: Axes, policy_map: PolicyMap, legend_place: Any) -> None:
    names, edges, actions, legend, discrete = policy_map
    across, up = (*edges, np.arange(2))[:2]
    ax.set_xlabel(names[0])
    if len(names) == 2:
        ax.set_ylabel(names[1])
    else:
        ax.set_yticks([])
    if not discrete:
        mesh = ax.pcolormesh(across, up, actions.T, cmap="viridis")
        ax.figure.colorbar(mesh, ax=ax, label=f"mean {legend[0]}")
        return
    # The commonest actions get a colour each, and any others share the last.
    taken, counts = np.unique(actions[~np.isnan(actions)].astype(int), return_counts=True)
    named = np.sort(taken[np.argsort(-counts)][: len(_COLOURS) - 1])
    shades = np.where(np.isin(actions, named), np.searchsorted(named, actions), len(_COLOURS) - 1)
    cells = np.where(np.isnan(actions), np.nan, shades).T
    ax.pcolormesh(
        across, up, cells, cmap=ListedColormap(_COLOURS), vmin=-0.5, vmax=len(_COLOURS) - 0.5
    )
    handles = [Patch(color=_COLOURS[place], label=legend[a]) for place, a in enumerate(named)]
    handles += [Patch(color=_COLOURS[-1], label="others")] * (len(taken) > len(named))
    handles.append(Patch(facecolor="white", edgecolor=MUTED, label="never seen"))
    ax.figure.legend(handles=handles, loc=legend_place, ncols=2, frameon=False)
