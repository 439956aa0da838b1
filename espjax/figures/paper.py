"""The style and layout of figures that are sized for a paper. Nothing here uses pyplot."""

import contextlib
import contextvars
import functools
import io
import math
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

WIDTH = 6.5  # inches: the text width of a one-column paper
_WIDTH = contextvars.ContextVar("width", default=WIDTH)
# Okabe and Ito's colours, which colour-blind readers can tell apart, with grey for yellow.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
BAND: dict[str, Any] = {"alpha": 0.16, "linewidth": 0}
_LETTERS_PER_INCH = 16
_LEGEND_ROW = 0.17  # inches
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,  # ticks show whole values, and no "+5e2" beside them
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
        """The figure as a file of this format. It holds no date, so the bytes are repeatable."""
        file = io.BytesIO()
        self.savefig(file, format=kind, metadata=_UNDATED.get(kind))
        return file.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.to_bytes("png"), {"width": round(110 * self.get_figwidth())}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Apply our style within a block, or within a function that this decorates."""
    with matplotlib.rc_context(_STYLE):
        yield


@contextlib.contextmanager
def sized(width: float) -> Iterator[None]:
    """Lay out the figures that are made within this block for another width, in inches."""
    token = _WIDTH.set(width)
    try:
        yield
    finally:
        _WIDTH.reset(token)


def fitting(count: int) -> int:
    """How many columns or letters fit the present width, if `count` fit a paper's."""
    return max(1, round(count * _WIDTH.get() / WIDTH))


def drawing(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Decorate a plot, so that it uses our style unless the user passes their own `ax`."""

    @functools.wraps(draw)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> Figure:
        with styled() if options.get("ax") is None else contextlib.nullcontext():
            return draw(*arguments, **options)

    return wrapper


def user_axes(ax: Panels, count: int, each: str) -> tuple[Figure, list[Axes]]:
    """The figure and the list of the axes that the user passed, of which there must be `count`."""
    axes = list(np.ravel(np.asarray(ax, object)))
    if len(axes) != count or not all(isinstance(own, Axes) for own in axes):
        raise InputError(f"ax needs matplotlib axes, one for each {each}: here {count}.")
    return axes[0].get_figure(root=True), axes


def metric_name(results: Results) -> str:
    """The metric's name on an axis."""
    return "Return" if results.metric == RETURN else escaped(results.metric, 40)


def new_figure(height: float) -> PaperFigure:
    layout = ConstrainedLayoutEngine(hspace=0.06, wspace=0.04)
    return PaperFigure((_WIDTH.get(), height), layout=layout)


def panels(count: int, columns: int, height: float) -> tuple[PaperFigure, list[Axes]]:
    """A grid of axes, each `height` inches high."""
    columns = fitting(columns)
    rows = -(-count // columns)
    figure = new_figure(height * rows)
    return figure, [figure.add_subplot(rows, min(columns, count), n + 1) for n in range(count)]


def escaped(text: str, width: int = 90) -> str:
    """Wrapped text that matplotlib will not read as mathematics."""
    return textwrap.fill(text, max(24, fitting(width)), break_on_hyphens=False).replace("$", r"\$")


def colors_by_env(results: Results) -> dict[str, dict[int, str]]:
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


def legend_height(names: Sequence[str]) -> float:
    """The inches that `legend` takes below a figure."""
    lines = sum(len(escaped(name).splitlines()) for name in names)
    return _LEGEND_ROW * math.ceil(lines / _legend_columns(names))


def legend(place: FigureBase | Axes, names: Sequence[str], colors: Sequence[str]) -> None:
    """Add a legend below a figure, where it hides no data, or else inside the user's axes."""
    lines = [Line2D([], [], color=color, linewidth=2) for color in colors]
    below: Any = {"loc": "outside lower center", "ncols": _legend_columns(names)}
    place.legend(lines, list(map(escaped, names)), **{} if isinstance(place, Axes) else below)


def _legend_columns(names: Sequence[str]) -> int:
    return max(1, min(4, int(_WIDTH.get() * _LETTERS_PER_INCH / (max(map(len, names)) + 6))))


def step_axis(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], integer=True))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.set_xlim(left=0)


def floored(values: Any, limits: tuple[float, float]) -> np.ndarray:
    """Replace -inf by a value below the axis's `limits`, so that a band runs off the edge."""
    return np.where(np.isneginf(values), 2 * limits[0] - limits[1], values)
