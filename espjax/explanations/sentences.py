"""One decision in words. The terminal, the figure and the page all say this.

Only what was measured and confirmed is stated as fact. The rest is called the agent's belief.
"""

from collections.abc import Iterable

import numpy as np

from espjax.explanations.evidence import CONFIRMED, UNRESOLVED
from espjax.explanations.table import Row, Table, listed, number, total

_MOST_NAMED = 3
_MOST_MISSED = 2
_LARGE = 0.25  # a missed effect is named if it is worth this share of the largest contribution
_MATTERS = 0.1  # a wrong weight is named if it moves this share of the largest contribution
_ROUNDING = 16 * np.finfo(np.float32).eps  # a gap below this share of a Q-value is a tie
_MISTAKEN, _UNCHECKED = "mistaken", "unchecked"


def of(table: Table, reverse: Table) -> str:
    """`reverse` is the same decision with the actions swapped."""
    story = _Story(reverse if reverse.holds else table)
    opening = _outcome(table) if table.terms.post_hoc else _preference(table, reverse)
    grounds = story.grounds() if story.table.holds else story.without_grounds()
    faults = [*story.missed(), *story.wrong_weights()]
    return " ".join([opening, *_shortfall(table), *grounds, *faults, *_caveats(table)])


def weight_fault(name: str, weight: float, true: float) -> str:
    return f'"{name}" at {number(weight, True)} where the rewards give {number(true, True)}'


def _horizon(discount: float) -> str:
    """The span of a discounted sum, whose weights add up to 1 / (1 - discount) steps."""
    if discount == 1:
        return "by the end of the episode"
    steps = round(float(f"{1 / (1 - discount):.2g}"))
    return f"over the next {steps:,} steps" if steps > 1 else "on the next step"


def _actions(table: Table) -> tuple[str, str]:
    return f'"{table.actions[0]}"', f'"{table.actions[1]}"'


def _is_tie(table: Table) -> bool:
    return bool(abs(table.gap) <= _ROUNDING * abs(table.values[0]))


def _largest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -abs(row.contribution))


def _standing(row: Row) -> str:
    if not row.verdict:
        return _UNCHECKED
    return row.verdict if row.verdict in (CONFIRMED, UNRESOLVED) else _MISTAKEN


def _amount(row: Row, value: float) -> str:
    words = number(abs(value), digits=2), row.unit, "more" if value > 0 else "less"
    return " ".join(filter(None, words))


def _preference(table: Table, reverse: Table) -> str:
    (first, second), gap = _actions(table), number(abs(table.gap))
    if reverse.holds:
        return f"The agent does not prefer {first}. It prefers {second} by {gap}."
    if _is_tie(table) and not table.holds:
        return f"It is a tie: the agent values {first} and {second} the same."
    winner, loser = (first, second) if table.gap > 0 else (second, first)
    return f"The agent prefers {winner} to {loser} by {gap}."


def _outcome(table: Table) -> str:
    """The agent's choice, and the returns of the two actions."""
    (first, second), gap = _actions(table), table.measured_gap
    assert gap is not None
    lead = f'The agent chooses "{table.chosen}". Played out,'
    if gap.beyond_noise:
        winner, loser = (first, second) if gap.value > 0 else (second, first)
        amount = number(abs(gap.value), digits=2)
        return f"{lead} {winner} earns about {amount} more return than {loser}."
    if not gap.error:
        return f"{lead} {first} and {second} earn the same return."
    spread = f"{number(gap.value, True, 2)} ± {number(gap.error, digits=1)}"
    return f"{lead} {first} earns no clearly different return from {second} ({spread})."


def _shortfall(table: Table) -> list[str]:
    """Say so if fitted weights do not account for the returns of this decision."""
    if not table.terms.fitted or (measured := table.measured_gap) is None:
        return []
    left_over = measured._replace(value=table.gap - measured.value)
    if left_over.beyond_noise <= max(abs(table.gap), abs(measured.value)) / 2:
        return []
    favoured, gap = _actions(table)[table.gap < 0], number(abs(table.gap), digits=2)
    return [
        f"The features do not account for that: by fitted weights they favour {favoured} by {gap}."
    ]


def _caveats(table: Table) -> list[str]:
    if table.terms.post_hoc:
        return ["This is post hoc: it says what follows from an action, not how the agent decides."]
    caveats, measured = [], table.measured_gap
    if measured is not None and table.regret > _LARGE * abs(table.gap):
        better, gap = _actions(table)[measured.value < 0], number(abs(measured.value), digits=2)
        caveats.append(f"Played out, it is {better} that earns more return, by about {gap}.")
    if epsilon := table.terms.epsilon:
        caveats.append(f"All this is with {100 * epsilon:.3g}% of later actions at random.")
    if not table.rollouts:
        caveats.append("Nothing was checked: these are only the agent's beliefs.")
    return caveats


class _Story:
    """The sentences on behalf of the first action. It remembers what it said, to say it once."""

    def __init__(self, table: Table) -> None:
        self.table, self.action, self.post_hoc = table, _actions(table)[0], table.terms.post_hoc
        self.largest = max(abs(row.contribution) for row in table.rows)
        self.named: set[str] = set()
        self.horizon = ""

    def grounds(self) -> list[str]:
        reasons = _largest_first(self.table.reasons)
        named = reasons if len(reasons) <= _MOST_NAMED + 1 else reasons[:_MOST_NAMED]
        told = [
            self._reasons([row for row in named if _standing(row) == standing])
            for standing in dict.fromkeys(map(_standing, named))
        ]
        if rest := reasons[len(named) :]:
            confirmed = sum(row.verdict == CONFIRMED for row in rest)
            tally = f", {confirmed} of them borne out" if self.table.rollouts else ""
            worth = number(total(rest), True)
            told.append(f"There are {len(rest)} smaller reasons ({worth}){tally}.")
        return [*told, *self._drawbacks()]

    def without_grounds(self) -> list[str]:
        rows = self.table.rows
        if not _is_tie(self.table):
            return ["No set of features accounts for it: their contributions do not favour it."]
        if not any(row.difference for row in rows):
            same = "No feature was seen to differ." if self.post_hoc else ""
            return [same or "It expects the same future after either."]
        largest = max(rows, key=lambda r: abs(r.contribution if self.largest else r.difference))
        return [f"The largest difference for {self.action} is {self._judged(largest)}."]

    def missed(self) -> list[str]:
        """Large measured effects that the agent expects less than half of."""
        large = []
        for row in self.table.rows:
            if self.post_hoc or row.measured is None or row.name in self.named:
                continue
            sure, measured = row.measured.beyond_noise, row.measured.value
            worth = sure * np.fmax(abs(row.weight), abs(row.known_weight))
            if worth > _LARGE * self.largest and sure > 2 * row.difference * np.sign(measured):
                large.append((worth, row, measured))
        effects = [
            f"{self._fact(row)} (worth {number(row.weight * measured, True)} to it)"
            for _, row, measured in sorted(large, key=lambda each: -each[0])[:_MOST_MISSED]
        ]
        return [f"The agent misses that {self.action} brings {listed(effects)}."] if effects else []

    def wrong_weights(self) -> list[str]:
        """Those that matter here, and are not within a factor of two of the rewards' own."""

        def is_wrong(row: Row) -> bool:
            low, high = sorted([row.known_weight / 2, row.known_weight * 2])
            misplaced = abs((row.weight - row.known_weight) * row.difference)
            matters = row.name in self.named or misplaced > _MATTERS * self.largest
            return matters and (row.weight < low or row.weight > high)

        wrong = [] if self.post_hoc else _largest_first(filter(is_wrong, self.table.rows))
        faults = [weight_fault(row.name, row.weight, row.known_weight) for row in wrong]
        return [f"It mistakenly weighs {listed(faults[:_MOST_NAMED])}."] if faults else []

    def _reasons(self, rows: list[Row]) -> str:
        """One sentence for reasons that all have the same standing."""
        standing, claims = _standing(rows[0]), listed([self._claim(row) for row in rows])
        if standing == CONFIRMED:
            lead = "In particular, " if self.post_hoc else "Playing both out confirms that "
            return f"{lead}{self.action} brings {claims}."
        if standing == _MISTAKEN:
            return f"It mistakenly expects {claims}."
        if standing == _UNCHECKED:
            return f"It expects {claims}."
        lead = f"Perhaps {self.action} brings" if self.post_hoc else "It expects"
        return f"{lead} {claims}, which {self.table.rollouts:,} rollouts left unresolved."

    def _drawbacks(self) -> list[str]:
        against = _largest_first(row for row in self.table.rows if row.contribution < 0)
        if not against:
            return ["No drawback was measured." if self.post_hoc else "It sees no drawback."]
        lead = "By these weights that outweighs" if self.post_hoc else "In its view that outweighs"
        if len(against) == 1:
            return [f"{lead} the one drawback, which is {self._judged(against[0])}."]
        count = "both drawbacks" if len(against) == 2 else f"all {len(against)} drawbacks"
        worth = number(total(against))
        return [f"{lead} {count} ({worth}).", f"The largest is {self._judged(against[0])}."]

    def _judged(self, row: Row) -> str:
        standing = _standing(row)
        lead = {CONFIRMED: "real:", _UNCHECKED: "that it expects"}.get(standing)
        lead = lead or f"{standing}: {'perhaps' if self.post_hoc else 'it expects'}"
        return f"{lead} {self._claim(row)}"

    def _claim(self, row: Row) -> str:
        """The amount, its unit and the horizon, then its worth."""
        standing, worth = _standing(row), self._worth(row)
        self.named.add(row.name)
        if standing == CONFIRMED:
            return f"{self._fact(row)} ({worth})"
        if standing == _MISTAKEN and row.measured:
            found = f"about {_amount(row, row.measured.value)}"
            if not row.measured.beyond_noise:
                found = "no clear difference" if row.measured.error else "no difference"
            worth += f"; measured: {found}"
        return f"{self._effect(row, row.difference)} ({worth})"

    def _fact(self, row: Row) -> str:
        assert row.measured is not None
        return f"about {self._effect(row, row.measured.value)}"

    def _effect(self, row: Row, value: float) -> str:
        said, self.horizon = self.horizon, _horizon(row.discount)
        span = f" {self.horizon}" if self.horizon != said else ""
        return f'{_amount(row, value)} "{row.name}"{span}'

    def _worth(self, row: Row) -> str:
        group = next((group for group in self.table.groups if row in group), [row])
        if any(member.name in self.named for member in group):
            return "counted above"
        holder = "" if self.post_hoc or self.named else " to the agent"
        worth = f"worth {number(total(group), signed=True)}{holder}"
        others = [f'"{other.name}"' for other in group if other is not row]
        if not others:
            return worth
        partners = listed(others) if len(others) <= _MOST_NAMED else f"{len(others)} other features"
        return f"{worth} together with {partners}, as their weights cannot be told apart"
