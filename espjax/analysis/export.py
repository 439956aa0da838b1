"""Tables as CSV, Markdown and LaTeX. Text in a cell stays text in each."""

import math
import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from espjax.store import files

_LATEX = {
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
}


def number(value: float, digits: int = 4) -> str:
    """A number to `digits` significant figures, and to at most `digits` - 1 decimals."""
    if math.isnan(value):
        return "–"
    if not abs(value) < 1e9:
        return f"{value:.{digits}g}"
    return f"{value:z,.{max(0, digits - len(str(int(abs(value)))))}f}"


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The table as text, with `low` and `high` joined into one column."""
    cells = _printable(table).astype(object).map(_cell).rename(columns=_cell)
    for name in {"step", "steps"} & set(table):
        cells[name] = [_cell(at) if pd.isna(at) else f"{at:,.0f}" for at in table[name]]
    if {"low", "high"} <= set(table):
        place = list(table).index("low")
        intervals = "[" + cells.pop("low").astype(str) + ", " + cells.pop("high").astype(str) + "]"
        lacking = table.iloc[:, place - 1].isna().map({True: "–", False: "too few seeds"})
        cells.insert(place, "95% interval", intervals.mask(table["low"].isna(), lacking))
    return cells


def numeric(table: pd.DataFrame) -> list[bool]:
    """Which columns of `readable(table)` are set flush right."""
    return [n not in table or pd.api.types.is_numeric_dtype(table[n]) for n in readable(table[:0])]


def to_csv(table: pd.DataFrame) -> str:
    return files.to_csv(_printable(table))


def to_markdown(table: pd.DataFrame) -> str:
    def escape(text: str) -> str:
        # An underscore within a word is not emphasis, and a bracket is a link only with its pair.
        return re.sub(r"[\\`*<>|&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, *rows = _rows(table, escape)
    rule = ["---:" if right else "---" for right in numeric(table)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def to_latex(table: pd.DataFrame) -> str:
    """A tabular for the booktabs package."""

    def escape(text: str) -> str:
        signed = re.sub(r"(?<![^\s\[])-(?=\d|inf)", "−", text)
        return signed.translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(row) + r" \\" for row in _rows(table, escape))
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


def _rows(table: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    cells = readable(table)
    return [list(map(escape, row)) for row in [cells.columns, *cells.to_numpy()]]


def _cell(value: Any) -> str:
    if value is None or value is pd.NA:
        return "–"
    if isinstance(value, float):
        return number(value)
    return " ".join(str(value).split())
