"""Tables as CSV, Markdown and LaTeX. Text in a cell stays text in each."""

import math
import numbers
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import pandas as pd

from espjax.analysis.statistics import FEWEST_EQUAL
from espjax.store import files

_STEPS = ("step", "steps", "from_step", "to_step")
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_SIGNS = {
    **{sign: f"$\\{name.title() if sign.isupper() else name}$" for sign, name in _GREEK.items()},
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[*"},  # which would belong to the `\\` before them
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


def number(value: float, digits: int = 4) -> str:
    """A number to `digits` significant figures, and to at most `digits` - 1 decimals."""
    if math.isnan(value):
        return "–"
    if not abs(value) < 1e9:
        return f"{value:.{digits}g}"
    return f"{value:z,.{max(0, digits - len(str(int(abs(value)))))}f}"


class Bold(str):
    """A cell that stands out."""


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The table as text, with each interval in one cell, and a comparison as methods by tasks."""
    table = _printable(table).reset_index(drop=True)
    cells: dict[str, list[str]] = {}
    for name, column in table.items():
        stem = str(name).removesuffix("low").removesuffix("high")
        if name == stem or not {f"{stem}low", f"{stem}high"} <= set(table):
            cells[_cell(name)] = [_cell(value, str(name)) for value in column]
        elif name == f"{stem}low":
            before = table.iloc[:, list(table).index(name) - 1]
            ends = zip(before, column, table[f"{stem}high"], strict=True)
            heading = f"{stem[:-1] or '95%'} interval"
            cells[heading] = [_interval(*own, stem[:-1]) for own in ends]
    for row, seeds in few_and_equal(table).items():
        cells["95% interval"][row] = f"all {seeds} equal"
    return _crossed(table, cells) if _is_comparison(table) else pd.DataFrame(cells, dtype=object)


def few_and_equal(table: pd.DataFrame) -> dict[Any, int]:
    """The seeds of each row whose IQM has a point for bounds only because they are so few."""
    seeds = table.get("seeds", table.get("runs"))
    if seeds is None or not {"iqm", "low", "high"} <= set(table):
        return {}
    return seeds[(table["low"] == table["high"]) & (seeds < FEWEST_EQUAL)].to_dict()


def numeric(table: pd.DataFrame) -> list[bool]:
    """Which columns of `readable(table)` are set flush right."""
    if _is_comparison(table):  # its cells start with their values, and some have no interval
        return [False] * readable(table).shape[1]
    names = readable(table[:0])
    return [name not in table or pd.api.types.is_numeric_dtype(table[name]) for name in names]


def to_csv(table: pd.DataFrame) -> str:
    """A table for a spreadsheet or a program, with its numbers in full.

    Args:
        table: any frame.

    Returns:
        CSV. Text that a spreadsheet would run as a formula starts with an apostrophe.
    """
    return files.to_csv(_printable(table))


def to_markdown(table: pd.DataFrame) -> str:
    """A table to read, with rounded numbers.

    Args:
        table: any frame.

    Returns:
        A table in GitHub's Markdown.
    """

    def escape(text: str) -> str:
        # An underscore within a word is not emphasis, and a bracket is a link only with its pair.
        return re.sub(r"[\\`*<>|&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, *rows = _rows(table, escape, "**%s**")
    rule = ["---:" if right else "---" for right in numeric(table)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def to_latex(table: pd.DataFrame) -> str:
    """A table for a paper, with rounded numbers.

    Args:
        table: any frame. Its text is escaped. Greek letters become mathematics; other scripts
            than those and Latin need XeLaTeX or LuaLaTeX.

    Returns:
        A `tabular`, which needs the package `booktabs`.
    """

    def escape(text: str) -> str:
        signed = re.sub(r"(?<![^\s\[])-(?=\d|inf)", "−", text)
        # Two hyphens would join into a dash.
        return "-{}".join(part.translate(_LATEX) for part in re.split("-(?=-)", signed))

    header, *rows = (" & ".join(row) + r" \\" for row in _rows(table, escape, r"\textbf{%s}"))
    columns = "".join("r" if right else "l" for right in numeric(table))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


FORMATS: dict[str, Callable[[pd.DataFrame], str]] = {
    ".csv": to_csv,
    ".md": to_markdown,
    ".tex": to_latex,
}


def _printable(table: pd.DataFrame) -> pd.DataFrame:
    """Without the experiments that `best` gives. A column of that name with text in it stays."""
    is_text = "experiment" not in table or table["experiment"].map(type).eq(str).any()
    return table if is_text else table.drop(columns="experiment")


def _is_comparison(table: pd.DataFrame) -> bool:
    return {"method", "task", "iqm", "low", "high", "best"} <= set(table)


def _crossed(table: pd.DataFrame, cells: dict[str, list[str]]) -> pd.DataFrame:
    columns = {"method": {method: method for method in cells["method"]}}
    names = ("method", "task", "iqm", "95% interval")
    for best, method, task, value, interval in zip(
        table["best"], *(cells[name] for name in names), strict=True
    ):
        beside = f" ({interval})" * interval.endswith("equal")
        text = f"{value} {interval}" if interval.startswith("[") else value + beside
        columns.setdefault(task, {})[method] = Bold(text) if best else text
    crossed = pd.DataFrame(columns, dtype=object)
    return crossed.where(crossed.notna(), "–").reset_index(drop=True)


def _rows(table: pd.DataFrame, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    cells = readable(table)
    return [
        [bold % escape(cell) if isinstance(cell, Bold) else escape(cell) for cell in row]
        for row in [cells.columns, *cells.to_numpy()]
    ]


def _interval(value: Any, low: float, high: float, column: str) -> str:
    if pd.isna(low):
        return "–" if pd.isna(value) else "too few seeds"
    return "–" if low == math.inf else f"[{_cell(low, column)}, {_cell(high, column)}]"


def _cell(value: Any, column: str = "") -> str:
    if value is None or value is pd.NA:
        return "–"
    if value == math.inf and column in ("steps", "seconds"):
        return "not reached"
    if column in _STEPS and isinstance(value, numbers.Real) and not math.isnan(value):
        return f"{value:,.0f}"
    return number(value) if isinstance(value, float) else " ".join(str(value).split())
