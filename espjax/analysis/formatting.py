"""Tables as CSV, Markdown and LaTeX. The text in a cell is escaped for each format."""

import math
import numbers
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from espjax.analysis.statistics import FEWEST_EQUAL, FEWEST_SEEDS
from espjax.store import files

_STEPS = ("step", "steps", "earlier_steps", "from_step", "to_step")
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_SIGNS = {
    **{sign: f"$\\{name.title() if sign.isupper() else name}$" for sign, name in _GREEK.items()},
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[*"},  # after a `\\`, these would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "…": r"\ldots{}",
    "–": "--",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
    "∞": r"$\infty$",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}
_LATEX = str.maketrans(_SIGNS)
_SCIENTIFIC = re.compile(r"(?<![\w=.])(\d\.\d{3})e\+?(-?)0*(\d+)\b")  # as `number` writes it


def number(value: float, digits: int = 4) -> str:
    """A number to `digits` significant digits. Whole digits are kept up to a billion."""
    if math.isnan(value):
        return "–"
    if value == 0:
        return "0"
    scientific = f"{value:.{digits - 1}e}"
    if not 1e-5 <= abs(value) < 1e9:
        return scientific
    exponent = int(scientific.partition("e")[2])  # after rounding, which may raise it
    return f"{value:,.{max(0, digits - 1 - exponent)}f}"


class Bold(str):
    """The text of a cell that is set in bold."""


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The table as text. Each pair of `low` and `high` columns becomes one column of intervals.

    A table from `comparison` is pivoted, to a row per method and a column per task.
    """
    table = _printable(table).reset_index(drop=True)
    cells: dict[str, list[str]] = {}
    for place, (name, column) in enumerate(table.items()):
        prefix = str(name).removesuffix("low").removesuffix("high")  # "" or such as "steps_"
        if name == prefix or not {f"{prefix}low", f"{prefix}high"} <= set(table):
            cells[_cell(name)] = [_cell(value, str(name)) for value in column]
        elif name == f"{prefix}low":
            estimates = zip(table.iloc[:, place - 1], column, table[f"{prefix}high"], strict=True)
            heading = f"{prefix[:-1] or '95%'} interval"
            cells[heading] = [_interval(*estimate, prefix[:-1]) for estimate in estimates]
    for row, seeds in few_and_equal(table).items():
        cells["95% interval"][row] = f"all {seeds} equal"
    return _pivoted(table, cells) if _is_comparison(table) else pd.DataFrame(cells, dtype=object)


def few_and_equal(table: pd.DataFrame) -> dict[Any, int]:
    """By row, the number of seeds, where they all score the same and are too few to trust."""
    seeds = table.get("seeds", table.get("runs"))
    if seeds is None or not {"iqm", "low", "high"} <= set(table):
        return {}
    equal = ~(table["low"] < table["high"]) & np.isfinite(table["iqm"])
    return seeds[equal & seeds.between(FEWEST_SEEDS, FEWEST_EQUAL - 1)].to_dict()


def right_aligned(table: pd.DataFrame) -> list[bool]:
    """Which columns of `readable(table)` are aligned to the right."""
    if _is_comparison(table):  # its cells start with their values, and some have no interval
        return [False] * readable(table).shape[1]
    names = readable(table[:0])
    return [name not in table or pd.api.types.is_numeric_dtype(table[name]) for name in names]


def to_csv(table: pd.DataFrame) -> str:
    """A table as CSV, with its numbers in full.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    return files.to_csv(_printable(table))


def to_markdown(table: pd.DataFrame) -> str:
    """A table in GitHub's Markdown, with rounded numbers."""

    def escape(text: str) -> str:
        # An underscore within a word is not emphasis, and a bracket is a link only with its pair.
        return re.sub(r"[\\`*<>|&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, *rows = _rows(table, escape, "**%s**")
    rule = ["---:" if right else "---" for right in right_aligned(table)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def to_latex(table: pd.DataFrame) -> str:
    """A table as a LaTeX `tabular` with rounded numbers. It needs the package `booktabs`.

    Text is escaped, and Greek letters become mathematics. Scripts other than Latin and Greek need
    XeLaTeX or LuaLaTeX.
    """

    def escape(text: str) -> str:
        signed = re.sub(r"(?<![^\s\[])-(?=\d|inf)", "−", text)
        # Two hyphens would join into a dash.
        escaped = "-{}".join(part.translate(_LATEX) for part in re.split("-(?=-)", signed))
        return _SCIENTIFIC.sub(r"$\1\\times10^{\2\3}$", escaped)

    header, *rows = (" & ".join(row) + r" \\" for row in _rows(table, escape, r"\textbf{%s}"))
    columns = "".join("r" if right else "l" for right in right_aligned(table))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


FORMATS: dict[str, Callable[[pd.DataFrame], str]] = {
    ".csv": to_csv,
    ".md": to_markdown,
    ".tex": to_latex,
}


def _printable(table: pd.DataFrame) -> pd.DataFrame:
    """The table without the `Experiment` objects that `best` gives."""
    is_text = "experiment" not in table or table["experiment"].map(type).eq(str).any()
    return table if is_text else table.drop(columns="experiment")


def _is_comparison(table: pd.DataFrame) -> bool:
    return {"method", "task", "iqm", "low", "high", "best"} <= set(table)


def _pivoted(table: pd.DataFrame, cells: dict[str, list[str]]) -> pd.DataFrame:
    columns = {"method": {method: method for method in cells["method"]}}
    for row, best in enumerate(table["best"]):
        text, interval = cells["iqm"][row], cells["95% interval"][row]
        if interval.startswith("["):
            text += f" {interval}"
        elif interval.endswith("equal"):
            text += f" ({interval})"
        if "cut" in table and table["cut"][row]:
            text += " (episodes cut)"
        column = columns.setdefault(cells["task"][row], {})
        column[cells["method"][row]] = Bold(text) if best else text
    pivoted = pd.DataFrame(columns, dtype=object)
    return pivoted.where(pivoted.notna(), "–").reset_index(drop=True)


def _rows(table: pd.DataFrame, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    cells = readable(table)
    return [
        [bold % escape(cell) if isinstance(cell, Bold) else escape(cell) for cell in row]
        for row in [cells.columns, *cells.to_numpy()]
    ]


def _interval(value: Any, low: float, high: float, column: str) -> str:
    if pd.isna(low):
        return "–" if pd.isna(value) or value in (math.inf, -math.inf) else "too few seeds"
    return "–" if low == math.inf else f"[{_cell(low, column)}, {_cell(high, column)}]"


def _cell(value: Any, column: str = "") -> str:
    if value is None or value is pd.NA:
        return "unknown" if column == "earlier_steps" else "–"
    if value == math.inf and column in ("steps", "seconds"):
        return "not reached"
    if column in _STEPS and isinstance(value, numbers.Real) and not math.isnan(value):
        return f"{value:,.0f}"
    return number(value) if isinstance(value, float) else " ".join(str(value).split())
