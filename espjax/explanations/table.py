"""One decision as rows of plain numbers, and as a printed table with notes on how to read it."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from espjax.explanations.text import aligned, number, paragraph, quoted, with_error

MOST_ROWS = 16
_LONG_NAME = 18
_MOST_BARS, _FEWEST_BARS = 24, 8  # of a timeline
_SHOWN_SHARE = 0.95  # a timeline shows the steps that hold this share of the discounted difference
_FAINT = 0.15  # a bar below this share of the largest is not marked in the terminal


@dataclasses.dataclass(frozen=True)
class Terms:
    """What holds for all explanations of one run. Tuples have an entry for each feature."""

    discounts: tuple[float, ...]
    units: tuple[str, ...]
    decays: bool = False  # whether steps can lower some feature's discount
    epsilon: float = 0.0  # of the policy that follows the action
    later: str = ""  # how that policy is described, unless it is the greedy one
    post_hoc: bool = False
    random: bool = False  # the agent has no greedy action, only a typical one
    fitted: bool = False  # some weights are a fit to measured returns
    known_weights: tuple[float, ...] = ()  # as the rewards give them; NaN where they do not
    groups: tuple[tuple[int, ...], ...] = ()  # features whose weights cannot be told apart
    contradicted: tuple[int, ...] = ()  # features whose declared weight or sign is false
    ranges: tuple[tuple[float, float], ...] = ()  # of each GVF, as far as the steps seen tell
    step_sizes: tuple[float, ...] = ()  # the largest magnitude that was seen in one step
    first_action: int = 0  # the number of the first of the discrete actions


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
        return with_error(self.value, self.error, signed=True)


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
    verdict: str  # empty if nothing was measured
    measured: Estimate | None  # the difference as it really turns out
    undiscounted: Estimate | None  # the same without discounting, if it was played to its end
    timeline: np.ndarray | None  # [steps], the same step by step
    known_weight: float  # as the rewards give it, or NaN
    range: tuple[float, float]  # that a GVF can have
    step_size: float  # the largest magnitude that was seen in one step

    @property
    def is_sure(self) -> bool:
        """Whether the measured difference has a sure sign."""
        return self.measured is not None and self.measured.beyond_noise > 0

    @property
    def measured_worth(self) -> float:
        return self.weight * self.measured.value if self.measured else 0.0


def total(rows: Iterable[Row]) -> float:
    return sum(row.contribution for row in rows)


class Timelines(NamedTuple):
    """When the sure differences of a decision arise, cut into a few bars for a small plot."""

    bars: dict[str, np.ndarray]  # by feature, the undiscounted difference within each bar
    steps_per_bar: int

    @property
    def note(self) -> str:
        steps = self.steps_per_bar * len(next(iter(self.bars.values())))
        each = "one step" if self.steps_per_bar == 1 else f"{self.steps_per_bar} steps"
        return f"steps 0 to {steps - 1}, {each} at a time"


class Table(NamedTuple):
    """One decision. The sentence, the terminal, the figure and the page all read this."""

    actions: tuple[str, str]  # the names of the preferred action and the other
    values: tuple[float, float]  # their Q-values, or post hoc their measured returns
    gap: float  # between the two
    residual: float  # the part of the gap that the contributions miss
    rows: tuple[Row, ...]
    terms: Terms
    rollouts: int  # of each action; 0 if nothing was measured
    measured_gap: Estimate | None  # the difference in return
    episode_gap: Estimate | None  # the same, but only until the time limit
    chosen: str  # post hoc, the name of the agent's own action

    @property
    def reasons(self) -> list[Row]:
        """The MSX, if it speaks for the first action."""
        return [row for row in self.rows if row.role == "MSX" and row.contribution > 0]

    @property
    def holds(self) -> bool:
        return self.gap > 0 and bool(self.reasons)

    def worth(self, value: float) -> str:
        """A part of the gap as text. It has the gap's decimals, so that the parts add up."""
        if not (value and self.gap):
            return number(value, signed=True)
        larger = math.floor(math.log10(abs(value))) - math.floor(math.log10(abs(self.gap)))
        return number(value, signed=True, digits=3 + min(max(larger, 0), 3))

    def measured_worth(self, row: Row) -> str:
        """What a row's measured difference is worth, as text. Post hoc, it is the contribution."""
        return (
            self.worth(row.contribution)
            if self.terms.post_hoc
            else number(row.measured_worth, True)
        )

    def shown_rows(self) -> tuple[list[Row], list[Row]]:
        """The rows that there is room for, from the best reason to the worst, and the rest."""

        def rank(row: Row) -> tuple[bool, float]:
            return not row.role, -max(abs(row.contribution), row.is_sure * abs(row.measured_worth))

        order = sorted(self.rows, key=rank)
        most = MOST_ROWS + (len(order) == MOST_ROWS + 1)  # a row for "1 other" would save nothing
        return sorted(order[:most], key=lambda row: -row.contribution), order[most:]

    def timelines(self) -> Timelines | None:
        """The shown rows whose differences are sure. Others would show only noise."""
        rows = [(row, row.timeline) for row in self.shown_rows()[0] if row.is_sure]
        steps, lines = _FEWEST_BARS, {}
        for row, line in rows:
            if line is not None and line.any():
                mass = np.cumsum(np.abs(line) * row.discount ** np.arange(len(line)))
                steps = max(steps, 1 + int(np.argmax(mass >= _SHOWN_SHARE * mass[-1])))
                lines[row.name] = line
        size = math.ceil(steps / _MOST_BARS)
        steps = size * math.ceil(steps / size)
        bars = {
            name: np.pad(line[:steps], (0, max(steps - len(line), 0))).reshape(-1, size).sum(axis=1)
            for name, line in lines.items()
        }
        return Timelines(bars, size) if bars else None

    def printed(self, sentence: str, notes: bool = True) -> str:
        """The sentence, the table, what playing it out adds, and how to read them."""
        names, said = self.actions, []
        if max(map(len, names)) > _LONG_NAME:
            names, said = ("A", "B"), [f'A is "{names[0]}". B is "{names[1]}".']
        said += self._legend() if notes else []
        parts = paragraph(sentence), self._grid(names), self._played(), paragraph(" ".join(said))
        return "\n\n".join(filter(None, parts))

    def gvf_note(self) -> str:
        """What a GVF is, and which policy and discounts it describes."""
        terms = self.terms
        source = "that follows" if terms.post_hoc else "that the agent expects"
        decay = ", and by any decay" if terms.decays else ""
        return (
            f"the sum of the feature {source} (its GVF), discounted by {self.discounts()} a "
            f"step{decay}. Later actions are {terms.later or 'the greedy ones'}."
        )

    def discounts(self) -> str:
        low, high = min(self.terms.discounts), max(self.terms.discounts)
        return f"{low:g}" if low == high else f"{low:g} to {high:g}"

    def method_notes(self) -> list[str]:
        """How this decision was measured, and which of its weights mean little alone."""
        notes, shown = [], {row.name for row in self.shown_rows()[0]}
        if any(row.measured and row.measured.error for row in self.rows):
            notes.append(
                f"Measured by {self.rollouts:,} rollouts of each action with the same random "
                "numbers; ± is a standard error."
            )
        elif self.rollouts:
            notes.append("Chance plays no part, so one rollout of each action measures it exactly.")
        for group in ([self.rows[index] for index in group] for group in self.terms.groups):
            if shown.intersection(names := [row.name for row in group]):
                notes.append(
                    f"The weights of {quoted(names)} cannot be told apart; together they are "
                    f"worth {self.worth(total(group))}."
                )
        return notes

    def weight_note(self) -> str:
        """Where the weights of a post hoc explanation come from."""
        if self.terms.fitted:
            return (
                "The weights are the rewards', or a fit to measured returns where that does better."
            )
        return "The weights are those of the rewards."

    def _legend(self) -> list[str]:
        notes = [f"Under each action is {self.gvf_note()}", "Difference x weight = contribution."]
        notes += self.method_notes()
        if self.terms.post_hoc:
            notes += ["Measured means known within a factor of two.", self.weight_note()]
        elif self.rollouts:
            notes.append("Confirmed means the right sign, within a factor of two.")
        if any(row.role for row in self.rows):
            notes.append(
                "MSX marks the fewest reasons that outweigh all drawbacks; MSX- the drawbacks that "
                "make each of them necessary."
            )
        if timelines := self.timelines():
            notes.append(f"When shows {timelines.note}: + is more after the first action, - less.")
        if not self.terms.post_hoc:
            missed = number(abs(self.residual), digits=2)
            notes.append(f"The contributions miss the Q gap by {missed}.")
        return notes

    def _grid(self, actions: tuple[str, str]) -> str:
        (shown, rest), post_hoc = self.shown_rows(), self.terms.post_hoc
        checks = [] if not self.rollouts else ["verdict"] if post_hoc else ["measured", "verdict"]
        lines = [["feature", *actions, "difference", "weight", "contribution", "", *checks]]
        for row in shown:
            difference = str(row.measured) if post_hoc else number(row.difference, True)
            cells = [row.name, *(number(gvf, digits=4) for gvf in row.gvfs), difference]
            cells += [number(row.weight, True), self.worth(row.contribution), row.role]
            lines.append(cells + [str(row.measured), row.verdict][2 - len(checks) :])
        if rest:
            lines.append([f"{len(rest)} others", "", "", "", "", self.worth(total(rest))])
        if self.unexplained:
            lines.append(["unexplained", "", "", "", "", self.worth(self.unexplained)])
        values = [number(value, digits=4) for value in self.values]
        gap = str(self.measured_gap) if post_hoc else number(self.gap, True)
        lines.append(["return" if post_hoc else "Q", *values, "", "", gap])
        return aligned(lines, left=("feature", "", "verdict"), footer=True)

    @property
    def unexplained(self) -> float:
        """Post hoc, the part of the measured gap that no feature carries, unless it is rounding."""
        largest = max(abs(row.contribution) for row in self.rows)
        return self.residual if self.terms.post_hoc and abs(self.residual) > 1e-3 * largest else 0.0

    def _played(self) -> str:
        """The sure differences again: their worth as measured, their plain sum, and when."""
        timelines, lines = self.timelines(), [["played out", "worth", "undiscounted", "when"]]
        for row in (row for row in self.shown_rows()[0] if row.is_sure):
            bars = timelines.bars.get(row.name, np.zeros(0)) if timelines else np.zeros(0)
            strong = np.abs(bars) > _FAINT * np.abs(bars).max(initial=0)
            marks = "".join(np.where(strong, np.where(bars > 0, "+", "-"), "."))
            lines.append([row.name, self.measured_worth(row), str(row.undiscounted or ""), marks])
        if self.measured_gap and not self.terms.post_hoc:
            lines.append(["return", str(self.measured_gap)])
        filled = [
            bool(set(column) - {None, "", "0"}) for column in itertools.zip_longest(*lines[1:])
        ]
        lines = [list(itertools.compress(line, filled)) for line in lines]
        return aligned(lines, left=("played out", "when")) if sum(filled) > 1 else ""
