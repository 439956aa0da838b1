"""The look of the report's figures: sized for a paper, and apart from pyplot's global state."""

import contextlib
import functools
import io
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from espjax.analysis import selection
from espjax.analysis.results import RETURN, Results
from espjax.errors import InputError
from espjax.figures import fonts

Panels: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None
P = ParamSpec("P")

WIDTH = 6.5  # inches, the text of a one-column paper
# Okabe and Ito's colours, which stay apart for colour-blind readers. Grey stands in for yellow.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
BAND: dict[str, Any] = {"alpha": 0.16, "linewidth": 0}
_LETTERS_PER_INCH = 16
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # conferences refuse the default, Type 3
    "svg.hashsalt": "espjax",
    "text.usetex": False,
    "text.parse_math": True,
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


class PaperFigure(Figure):
    """A figure that keeps its style when it is saved, and shows itself in a notebook."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled(), fonts.legible(self, options.get("format", "")):
            super().savefig(*arguments, **options)

    def to_bytes(self, kind: str) -> bytes:
        """The file of this format. The same figure gives the same bytes."""
        file = io.BytesIO()
        self.savefig(file, format=kind, metadata=_UNDATED.get(kind))
        return file.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.to_bytes("png"), {"width": round(110 * self.get_figwidth())}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Also a decorator."""
    with matplotlib.rc_context(_STYLE):
        yield


def drawing(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Draw in this style, but in the user's on axes that they give as `ax`."""

    @functools.wraps(draw)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> Figure:
        with styled() if options.get("ax") is None else contextlib.nullcontext():
            return draw(*arguments, **options)

    return wrapper


def given(ax: Panels, count: int, each: str) -> tuple[Figure, list[Axes]]:
    """The user's axes and their figure. There must be one for each of `count` things."""
    axes = list(np.ravel(np.asarray(ax, object)))
    if len(axes) != count or not all(isinstance(own, Axes) for own in axes):
        raise InputError(f"ax needs matplotlib axes, one for each {each}: here {count}.")
    return axes[0].get_figure(root=True), axes


def quantity(results: Results) -> str:
    """What an axis calls the metric."""
    return "Return" if results.metric == RETURN else literal(results.metric, 40)


def sheet(height: float) -> PaperFigure:
    return PaperFigure((WIDTH, height), layout=ConstrainedLayoutEngine(hspace=0.06, wspace=0.04))


def panels(count: int, columns: int, height: float) -> tuple[PaperFigure, list[Axes]]:
    """A grid of axes, each `height` inches high."""
    rows = -(-count // columns)
    figure = sheet(height * rows)
    return figure, [figure.add_subplot(rows, min(columns, count), n + 1) for n in range(count)]


def literal(text: str, width: int = 90) -> str:
    """Wrapped text that matplotlib will not read as mathematics."""
    return textwrap.fill(text, width, break_on_hyphens=False).replace("$", r"\$")


def drawn(results: Results) -> dict[str, dict[int, str]]:
    """For each environment, the arms that get a line and their colours."""
    arms = {env: selection.leading(results.only(env), len(COLORS)) for env in results.envs}
    names = {env: [results.arms[arm].label for arm in own] for env, own in arms.items()}
    # A setting has one colour in all environments, if there are enough to go round.
    everyone = list(dict.fromkeys(name for own in names.values() for name in own))
    orders = {env: everyone if len(everyone) <= len(COLORS) else names[env] for env in arms}
    return {
        env: {arm: COLORS[orders[env].index(results.arms[arm].label)] for arm in own}
        for env, own in arms.items()
    }


def legend_rows(names: Sequence[str]) -> int:
    return -(-len(names) // _legend_columns(names))


def legend(place: FigureBase | Axes, names: Sequence[str], colors: Sequence[str]) -> None:
    """A key at the foot of a figure, where it hides no data, or within the user's axes."""
    lines = [Line2D([], [], color=color, linewidth=2) for color in colors]
    below: Any = {"loc": "outside lower center", "ncols": _legend_columns(names)}
    place.legend(lines, list(map(literal, names)), **{} if isinstance(place, Axes) else below)


def _legend_columns(names: Sequence[str]) -> int:
    return max(1, min(4, int(WIDTH * _LETTERS_PER_INCH / (max(map(len, names)) + 6))))


def step_axis(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], integer=True))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.set_xlim(left=0)


def floored(values: Any, limits: tuple[float, float]) -> np.ndarray:
    """Values with -inf moved below the axis's `limits`, so that a band runs off its edge."""
    return np.where(np.isneginf(values), 2 * limits[0] - limits[1], values)
