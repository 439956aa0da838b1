"""The paper's figure of one decision: the state, both actions' GVFs, and the contributions."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from rich.cells import cell_len

from espjax.envs import Env, EnvBatch
from espjax.errors import InputError
from espjax.explanations.evidence import CONFIRMED, CONTRADICTED, RIGHT_SIGN, WRONG_SIZE
from espjax.explanations.explanation import Explanation
from espjax.explanations.table import Table, Timelines, total
from espjax.explanations.text import number
from espjax.figures import fonts
from espjax.figures.drawings import draw_position

STRONG, PALE = ("#0072b2", "#d97a00"), ("#a9cfe6", "#f3d3a3")  # of the preferred, and the other
INK, MUTED, _STRIPE, _MEASURED = "#1d232a", "#5c6670", "#f4f5f7", "#009e73"
_ROW, _LINE, _MARGIN = 0.4, 0.23, 0.3  # inches
_SCENE, _PANEL, _GAP, _LETTER, _VERDICT = 3.3, 2.9, 0.25, 0.072, 0.8
_WHEN = 1.9
_LONGEST_LABEL = 34
_VERDICT_COLOURS = {
    CONFIRMED: "#00704f",
    RIGHT_SIGN: INK,
    WRONG_SIZE: "#9a5b00",
    CONTRADICTED: "#b3261e",
}
_HATCHES = {"MSX": "////", "MSX-": "...."}
_MEANINGS = {
    "MSX": "the fewest reasons that outweigh all drawbacks",
    "MSX-": "the drawbacks that make each of them necessary",
}
STYLE: Any = {"text.parse_math": False, "text.color": INK, "font.size": 9.5}


def decision_figure(
    why: Explanation, env: Env | None = None, position: EnvBatch | None = None, title: str = ""
) -> Figure:
    """Draw one decision. Names in a script that Matplotlib's fonts lack use an installed font.

    Args:
        why: The explanation of one observation, not of a batch.
        env: With `position`, its state is drawn too.
        position: One unbatched position of `env`.
        title: A line above the explanation's sentence.

    Returns:
        A figure that pyplot does not know of.
    """
    if why.shape:
        raise InputError(f"This explains a batch of shape {why.shape}; draw one, such as why[0].")
    table = why.table
    shown, rest = table.shown_rows()
    labels = ["\n".join(fonts.wrap(row.name, _LONGEST_LABEL, max_lines=2)) for row in shown]
    labels += [f"{len(rest)} other features"] * bool(rest) + ["unexplained"] * bool(
        table.unexplained
    )
    timelines = table.timelines()
    panels = [_draw_gvfs, _draw_worth, *[_draw_differences] * (why.measured_delta is not None)]

    has_scene = env is not None and position is not None
    longest = max(cell_len(line) for label in labels for line in label.split("\n"))
    left = _MARGIN + has_scene * _SCENE + _GAP + _LETTER * longest
    width = left + len(panels) * (_PANEL + _GAP) - _GAP + _MARGIN
    width += _VERDICT * (why.verdicts is not None) + (_WHEN + _GAP) * bool(timelines)
    words = fonts.wrap(why.sentence, int((width - 2 * _MARGIN) / 0.091))
    rows, bottom = max(len(labels) * _ROW, 3.0), 0.85
    height = bottom + rows + 0.75 + _LINE * len(words) + _MARGIN + 0.3 * bool(title)

    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), dpi=120)

        def axes(left: float, across: float) -> Axes:
            return figure.add_axes((left / width, bottom / height, across / width, rows / height))

        def write(top: float, text: str, **style: Any) -> None:
            figure.text(_MARGIN / width, top / height, text, va="top", **style)

        write(height - _MARGIN + 0.05, title, color=MUTED)
        write(height - _MARGIN - 0.25 * bool(title), "\n".join(words), size=12, linespacing=1.35)
        if env is not None and position is not None:
            draw_position(axes(_MARGIN, _SCENE), env, position)
        for index, draw in enumerate(panels):
            ax = axes(left + index * (_PANEL + _GAP), _PANEL)
            _draw_rows(ax, labels if index == 0 else [""] * len(labels))
            draw(ax, table)
        if timelines:
            ax = axes(width - _MARGIN - _WHEN, _WHEN)
            _draw_rows(ax, [""] * len(labels))
            _draw_timelines(ax, table, timelines)
        _draw_legend(figure, table)
    fonts.add_fonts(figure)
    return figure


def picture(figure: Figure, kind: str) -> bytes:
    """The figure as a "png", "svg" or "pdf" file."""
    file = io.BytesIO()
    with fonts.legible(figure, kind):
        figure.savefig(file, format=kind, dpi="figure")
    return file.getvalue()


def _draw_rows(ax: Axes, labels: list[str]) -> None:
    ax.set_axis_off()
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.axvline(0, color=MUTED, lw=0.8, zorder=3)
    for row, label in enumerate(labels):
        if row % 2 == 0:
            ax.axhspan(row - 0.5, row + 0.5, color=_STRIPE, lw=0, zorder=0)
        ax.text(-0.03, row, label, transform=ax.get_yaxis_transform(), ha="right", va="center")


def _draw_gvfs(ax: Axes, table: Table) -> None:
    heading = "What follows" if table.terms.post_hoc else "What it expects"
    _head(ax, heading, "discounted sums (GVFs), each row to its own scale")
    gvfs = np.array([row.gvfs for row in table.shown_rows()[0]]).T
    # Features have different units: on one scale, the one that decides is often invisible.
    sizes = np.abs(gvfs).max(axis=0)
    texts = [[number(value, digits=4) for value in side] for side in gvfs]
    _bars(ax, texts, gvfs / np.where(sizes > 0, sizes, 1), STRONG, room=0.23)


def _draw_differences(ax: Axes, table: Table) -> None:
    heading = "How sure is that?" if table.terms.post_hoc else "Is it right?"
    _head(ax, heading, "differences, with bars scaled by their weight")
    shown = [(row, row.measured) for row in table.shown_rows()[0] if row.measured]
    deltas = np.array([(row.difference, measured.value) for row, measured in shown]).T
    deltas *= [abs(row.weight) for row, _ in shown]
    texts = np.array([(number(row.difference, True), str(measured)) for row, measured in shown]).T
    first = int(table.terms.post_hoc)  # there is then no belief
    _bars(ax, texts[first:], deltas[first:], (MUTED, _MEASURED)[first:], room=0.3)
    for row, verdict in enumerate(row.verdict for row, _ in shown):
        colour, place = _VERDICT_COLOURS.get(verdict, MUTED), ax.get_yaxis_transform()
        ax.text(1.03, row, verdict, color=colour, transform=place, va="center", size=8.5)


def _draw_worth(ax: Axes, table: Table) -> None:
    gap = "gap in return" if table.terms.post_hoc else "Q gap"
    _head(ax, "What that is worth", f"contributions to the {gap} of {number(table.gap, True)}")
    shown, rest = table.shown_rows()
    worth = [row.contribution for row in shown] + [total(rest)] * bool(rest)
    worth += [table.unexplained] * bool(table.unexplained)
    roles = [row.role for row in shown] + [""] * (len(worth) - len(shown))
    for row, (value, role) in enumerate(zip(worth, roles, strict=True)):
        colour = (STRONG if role else PALE)[int(value < 0)]
        ax.barh(row, value, 0.6, color=colour, hatch=_HATCHES.get(role), edgecolor="white", lw=0)
        _label(ax, row, value, table.worth(value), size=8.5, weight="bold" if role else "normal")
        _label(ax, row, 0, role, flip=value >= 0, size=7.5, color=MUTED)
    _fit(ax, np.array(worth), room=0.27, least=0.15)


def _draw_timelines(ax: Axes, table: Table, timelines: Timelines) -> None:
    _head(ax, "When", timelines.note)
    for place, row in enumerate(table.shown_rows()[0]):
        if (bars := timelines.bars.get(row.name)) is not None:
            heights = -0.42 * bars / (np.abs(bars).max() or 1)  # rows run downwards
            colours = [STRONG[int(bar < 0)] for bar in bars]
            ax.bar(np.arange(len(bars)) + 0.5, heights, 0.85, place, color=colours)
            ax.hlines(place, 0, len(bars), color=MUTED, lw=0.5)
            ax.set_xlim(0, len(bars))


def _bars(ax: Axes, texts: Any, lengths: np.ndarray, colours: tuple[str, ...], room: float) -> None:
    """One or two bars to a row. `texts` and `lengths` are [bars, rows]."""
    for side, colour in enumerate(colours):
        rows = np.arange(lengths.shape[1]) + 0.38 * (side - (len(colours) - 1) / 2)
        ax.barh(rows, lengths[side], 0.34, color=colour)
        for row, length, text in zip(rows, lengths[side], texts[side], strict=True):
            _label(ax, row, length, text, size=7.5)
    _fit(ax, lengths, room, least=0.02)


def _fit(ax: Axes, values: np.ndarray, room: float, least: float) -> None:
    """Leave a share `room` of the width for numbers on a side with bars, and else `least`."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    before, after = (room if low < 0 else least), (room if values.max() >= 0 else least)
    span = (high - low or 1) / (1 - before - after)
    ax.set_xlim(low - before * span, low + (1 - before) * span)


def _label(ax: Axes, row: float, x: float, text: str, flip: bool = False, **style: Any) -> None:
    shift, side = (-3, "right") if x < 0 or flip else (3, "left")
    ax.annotate(
        text, (x, row), (shift, 0), textcoords="offset points", ha=side, va="center", **style
    )


def _head(ax: Axes, heading: str, note: str) -> None:
    place: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
    ax.annotate(heading, (0, 1), (0, 20), weight="bold", size=10.5, **place)
    ax.annotate(note, (0, 1), (0, 7), color=MUTED, size=8.5, **place)


def _draw_legend(figure: Figure, table: Table) -> None:
    entries = [
        (
            Patch(color=colour),
            f"{name} ({'return' if table.terms.post_hoc else 'Q'} = {number(q, digits=4)})",
        )
        for colour, name, q in zip(STRONG, table.actions, table.values, strict=True)
    ]
    if table.rollouts:
        entries += [(Patch(color=MUTED), "believed")] * (not table.terms.post_hoc)
        entries += [(Patch(color=_MEASURED), "measured")]
    signs = {row.role: row.contribution < 0 for row in table.rows}
    for role in (role for role in _HATCHES if role in signs):
        colour = STRONG[signs[role]]
        hatched = Patch(facecolor=colour, hatch=_HATCHES[role], edgecolor="white", lw=0)
        entries.append((hatched, f"{role}: {_MEANINGS[role]}"))
    columns = (len(entries) + 1) // 2
    handles, texts = zip(*entries, strict=True)
    figure.legend(handles, texts, loc="lower center", ncols=columns, frameon=False, borderpad=0.8)
