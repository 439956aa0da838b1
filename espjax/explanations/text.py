"""Numbers, lists, tables and the names of actions as text."""

import json
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from espjax.envs import Env

LINE = 100


class Section(NamedTuple):
    """A part of a report. The terminal, the page and the figure each show it in their own way."""

    title: str
    text: str
    header: Sequence[str] = ()  # of a table, whose first column names its rows
    rows: Sequence[Sequence[str]] = ()
    bars: Sequence[float] = ()  # for each row, the length of a bar that shows its last cell
    details: Sequence[str] = ()  # for each row, more words than fit in its first cell
    lines: Sequence[str] = ()  # to show as they are, with their indentation

    def fixed_lines(self) -> list[str]:
        """All below the text, for a fixed-width font."""
        table = aligned([self.header, *self.rows], self.header[:1]) if self.rows else ""
        details = [
            paragraph(text, f"{row[0]}: ")
            for row, text in zip(self.rows, self.details, strict=False)
            if text
        ]
        return [*"\n".join([table, *details]).splitlines(), *self.lines]

    def __str__(self) -> str:
        parts = paragraph(self.text), "\n".join(self.fixed_lines())
        return f"{self.title}\n" + "\n\n".join(filter(None, parts))


def number(value: Any, signed: bool = False, digits: int = 3) -> str:
    """A few significant digits, without an exponent unless it is tiny or huge."""
    value, sign = float(value), "+" if signed else ""
    if value == 0 or not math.isfinite(value):
        return f"{value + 0:g}"
    rounded = float(f"{value:.{digits}g}") if abs(value) < 10**digits else value  # 9.996 is 10.0
    if not 1e-4 <= abs(rounded) < 1e7:
        return f"{value:{sign}.{min(digits, 3) - 1}e}"
    return f"{rounded:{sign}.{max(0, digits - 1 - math.floor(math.log10(abs(rounded))))}f}"


def with_error(value: float, error: float, signed: bool = False) -> str:
    """A measured number with its standard error, unless it is exact."""
    return number(value, signed) + (f" ± {number(error, digits=1)}" if error else "")


def percent(share: float) -> str:
    """A whole percentage, which is 0% or 100% only if the share is exactly that."""
    if 0 < share < 0.005 or 0.995 <= share < 1:
        return "under 1%" if share < 0.5 else "over 99%"
    return f"{share:.0%}"


def listed(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def quoted(names: Sequence[str]) -> str:
    return listed([f'"{name}"' for name in names])


def paragraph(text: str, indent: str = "") -> str:
    """Wrap text to the terminal. An `indent` such as "- " starts its first line."""
    hanging = " " * len(indent)
    return textwrap.fill(
        text, LINE, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    )


def aligned(lines: Sequence[Sequence[str]], left: Sequence[str], footer: bool = False) -> str:
    """Lay out a header and rows of cells. Columns align right, unless their header is in `left`."""
    header = lines[0]
    padded = [[*line, *[""] * (len(header) - len(line))] for line in lines]
    widths = [max(map(len, column)) for column in zip(*padded, strict=True)]
    formats = [f"{'<' if name in left else '>'}{w}" for name, w in zip(header, widths, strict=True)]
    top, *body = ("  ".join(map(format, line, formats)).rstrip() for line in padded)
    rule = "-" * max(map(len, [top, *body]))
    if footer:
        body.insert(-1, rule)
    return "\n".join([top, rule, *body])


def to_json(data: Any, indent: int | None = 2) -> str:
    """Arrays become lists. JSON has no NaN or infinity, so those become null."""
    text = json.dumps(data, default=lambda array: array.tolist())
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent) + "\n"


def action_names(env: Env) -> tuple[str, ...]:
    """The names of all discrete actions, or of the dimensions of continuous ones."""
    if env.spec.discrete:
        return tuple(map(env.action_name, range(env.spec.num_actions)))
    own, count = tuple(env.traits.action_names), len(env.spec.action_low)
    if len(own) == count:
        return own
    return ("action",) if count == 1 else tuple(f"action {index}" for index in range(count))


def name_actions(names: Sequence[str], actions: Any) -> list[str]:
    """What to call some actions side by side, given the `action_names`.

    Continuous ones [count, dimensions] that differ in one dimension are called by that alone.
    """
    actions = np.asarray(actions)
    if actions.ndim == 1:
        return [names[action] for action in actions]
    varied = np.flatnonzero(np.ptp(actions, axis=0)) if len(names) > 1 else [0]
    for digits in range(3, 10):  # as few as tell them apart
        values = [[f"{value + 0:.{digits}g}" for value in action] for action in actions]
        if len(set(map(tuple, values))) == len(np.unique(actions, axis=0)):
            break
    if len(varied) == 1:
        return [f"{names[varied[0]]} = {action[varied[0]]}" for action in values]
    return [f"[{', '.join(action)}]" for action in values]
