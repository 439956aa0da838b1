"""One decision as rows of plain numbers, and as a printed table with notes on how to read it."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MOST_ROWS = 16
LINE = 100
_LONG_NAME = 18


def number(value: Any, signed: bool = False, digits: int = 3) -> str:
    """A few significant digits, without an exponent unless it is tiny or huge."""
    value, sign = float(value), "+" if signed else ""
    if value == 0 or not math.isfinite(value):
        return f"{value + 0:g}"
    value = float(f"{value:.{digits}g}") if abs(value) < 10**digits else value  # 9.996 is 10.0
    if not 1e-4 <= abs(value) < 1e7:
        return f"{value:{sign}.1e}"
    return f"{value:{sign}.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def listed(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


@dataclasses.dataclass(frozen=True)
class Terms:
    """What holds for all explanations of one run. Tuples have an entry for each feature."""

    discounts: tuple[float, ...]
    units: tuple[str, ...]
    decays: bool = False  # whether steps can lower some feature's discount
    epsilon: float = 0.0  # of the policy that follows the action
    post_hoc: bool = False
    fitted: bool = False  # the weights are a fit to measured returns
    known_weights: tuple[float, ...] = ()  # as the rewards give them; NaN where they do not
    groups: tuple[tuple[int, ...], ...] = ()  # features whose weights cannot be told apart


class Estimate(NamedTuple):
    """A measured number."""

    value: float
    error: float  # its standard error; 0 if it is exact
    margin: float  # how many standard errors a claim about it must allow for

    @property
    def beyond_noise(self) -> float:
        """The part of its size that chance cannot account for."""
        return max(abs(self.value) - self.margin * self.error, 0)

    def __str__(self) -> str:
        error = f" ± {number(self.error, digits=1)}" if self.error else ""
        return number(self.value, signed=True) + error


class Row(NamedTuple):
    """One feature's part in a decision."""

    name: str
    unit: str
    discount: float
    gvfs: tuple[float, float]  # after the preferred action, and after the other
    difference: float  # between the two
    weight: float
    contribution: float  # the difference times the weight
    role: str  # "MSX", "MSX-" or "", on behalf of whichever action wins
    measured: Estimate | None  # the difference as it really turns out
    verdict: str  # empty if nothing was measured
    known_weight: float  # as the rewards give it, or NaN


def total(rows: Iterable[Row]) -> float:
    return sum(row.contribution for row in rows)


class Table(NamedTuple):
    """One decision. The sentence, the terminal, the figure and the page all read this."""

    actions: tuple[str, str]  # the names of the preferred action and the other
    values: tuple[float, float]  # their Q-values
    gap: float  # between the two
    residual: float  # the part of the gap that the contributions miss
    rows: tuple[Row, ...]
    terms: Terms
    rollouts: int  # of each action; 0 if nothing was measured
    measured_gap: Estimate | None  # the difference in return
    regret: float  # how much less the agent's choice earns, beyond noise
    chosen: str  # post hoc, the name of the agent's own action

    @property
    def reasons(self) -> list[Row]:
        """The MSX, if it speaks for the first action."""
        return [row for row in self.rows if row.role == "MSX" and row.contribution > 0]

    @property
    def holds(self) -> bool:
        return self.gap > 0 and bool(self.reasons)

    @property
    def groups(self) -> list[list[Row]]:
        """The features whose weights cannot be told apart."""
        return [[self.rows[index] for index in group] for group in self.terms.groups]

    def shown_rows(self) -> tuple[list[Row], list[Row]]:
        """The rows that there is room for, from the best reason to the worst, and the rest."""
        order = sorted(self.rows, key=lambda row: (not row.role, -abs(row.contribution)))
        most = MOST_ROWS + (len(order) == MOST_ROWS + 1)  # a row for "1 other" would save nothing
        return sorted(order[:most], key=lambda row: -row.contribution), order[most:]

    def printed(self, sentence: str) -> str:
        """The sentence, the table, and how to read it."""
        names, notes = self.actions, []
        if max(map(len, names)) > _LONG_NAME:
            names, notes = ("A", "B"), [f'A is "{names[0]}". B is "{names[1]}".']
        notes += [f"Under each action is {self.gvf_note()}", "Difference x weight = contribution."]
        if self.rollouts:
            notes += [
                self.rollout_note(),
                "Confirmed means the right sign, within a factor of two.",
            ]
        if self.terms.post_hoc:
            notes.append(self.weight_note())
        if any(row.role for row in self.rows):
            notes.append(
                "MSX marks the fewest reasons that outweigh all drawbacks; MSX- the drawbacks that "
                "make each of them necessary."
            )
        notes += self.group_notes()
        if not self.terms.post_hoc:
            missed = number(abs(self.residual), digits=2)
            notes.append(f"The contributions miss the Q gap by {missed}.")
        words, legend = (textwrap.fill(text, LINE) for text in (sentence, " ".join(notes)))
        return "\n\n".join([words, self._grid(names), legend])

    def gvf_note(self) -> str:
        """What a GVF is, and which policy and discounts it describes."""
        terms = self.terms
        low, high = min(terms.discounts), max(terms.discounts)
        discounts = (
            f"{low:g}" if low == high else f"each feature's own factor, {low:g} to {high:g},"
        )
        decay = ", and by any decay" if terms.decays else ""
        policy = f"at ε = {terms.epsilon:g}" if terms.epsilon else "greedily"
        source = "that follows" if terms.post_hoc else "that the agent expects"
        return (
            f"the sum of the feature {source} if it plays on {policy} (its GVF), discounted by "
            f"{discounts} a step{decay}."
        )

    def rollout_note(self) -> str:
        if not any(row.measured and row.measured.error for row in self.rows):
            return "Chance plays no part, so one rollout of each action measures it exactly."
        return (
            f"Measured by {self.rollouts:,} rollouts of each action under the same luck; ± is a "
            "standard error."
        )

    def weight_note(self) -> str:
        """Where the weights of a post hoc explanation come from."""
        if self.terms.fitted:
            return "The weights are as declared, or else a linear fit to measured returns."
        return "The weights are those of the rewards."

    def group_notes(self) -> list[str]:
        def note(group: list[Row]) -> str:
            names = listed([f'"{row.name}"' for row in group])
            worth = number(total(group), signed=True)
            return f"The weights of {names} cannot be told apart; together they are worth {worth}."

        shown = {row.name for row in self.shown_rows()[0]}
        return [note(group) for group in self.groups if any(row.name in shown for row in group)]

    def _grid(self, actions: tuple[str, str]) -> str:
        (shown, rest), post_hoc = self.shown_rows(), self.terms.post_hoc
        lines = [["feature", *actions, "difference", "weight", "contribution", ""]]
        lines[0] += ["measured"] * (not post_hoc) + ["verdict"] if self.rollouts else []
        for row in shown:
            difference = str(row.measured) if post_hoc else number(row.difference, True)
            cells = [row.name, *(number(gvf, digits=4) for gvf in row.gvfs), difference]
            cells += [number(row.weight, True), number(row.contribution, True), row.role]
            cells += [str(row.measured)] * (not post_hoc) + [row.verdict] if self.rollouts else []
            lines.append(cells)
        if rest:
            lines.append([f"{len(rest)} others", "", "", "", "", number(total(rest), True)])
        values = (number(value, digits=4) for value in self.values)
        lines.append(["Q", *values, "", "", number(self.gap, True)])
        return aligned(lines, left=("feature", "", "verdict"), footer=True)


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
