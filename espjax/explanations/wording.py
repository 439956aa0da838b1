"""One decision in words. The terminal, the figure and the page all say this.

Only what was measured and confirmed is stated as fact. The rest is called the agent's belief.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from espjax.explanations.evidence import CONFIRMED, UNRESOLVED, beyond_noise

if TYPE_CHECKING:
    from espjax.explanations.explanation import Explanation

_MOST_NAMED = 3
_MOST_MISSED = 2
_LARGE = 0.25  # of the largest contribution: a missed effect that is worth this much is named
_MATTERS = 0.1  # and a wrong weight that moves this much
_ROUNDING = 16 * np.finfo(np.float32).eps  # of a Q-value, relative to its size
_MISTAKEN, _UNCHECKED = "mistaken", "unchecked"


def number(value: float | np.ndarray, signed: bool = False, digits: int = 3) -> str:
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


def weight_fault(name: str, weight: float, true: float) -> str:
    return f'"{name}" at {number(weight, True)} where the rewards give {number(true, True)}'


def horizon(discount: float) -> str:
    """The span that a discounted sum is of: its weights add up to 1 / (1 - discount) steps."""
    if discount == 1:
        return "by the end of the episode"
    steps = round(float(f"{1 / (1 - discount):.2g}"))
    return f"over the next {steps:,} steps" if steps > 1 else "on the next step"


def sentence(why: "Explanation") -> str:
    reverse = why.swapped()
    story = _Story(reverse if reverse.holds else why)
    opening = _outcome(why) if why.post_hoc else _preference(why)
    grounds = story.grounds() if story.why.holds else story.without_grounds()
    return " ".join(
        [
            opening,
            *_shortfall(why),
            *grounds,
            *story.missed(),
            *story.wrong_weights(),
            *_caveats(why),
        ]
    )


def _actions(why: "Explanation") -> tuple[str, str]:
    return f'"{why.action_names[why.preferred]}"', f'"{why.action_names[why.other]}"'


def _is_tie(why: "Explanation") -> bool:
    return bool(abs(why.q_gap) <= _ROUNDING * abs(why.preferred_q))


def _preference(why: "Explanation") -> str:
    (first, second), gap = _actions(why), number(abs(why.q_gap))
    if why.swapped().holds:
        return f"The agent does not prefer {first}. It prefers {second} by {gap}."
    if _is_tie(why) and not why.holds:
        return f"It is a tie: the agent values {first} and {second} the same."
    winner, loser = (first, second) if why.q_gap > 0 else (second, first)
    return f"The agent prefers {winner} to {loser} by {gap}."


def _outcome(why: "Explanation") -> str:
    """The agent's choice, and the returns of the two actions."""
    assert why.measured_gap is not None and why.measured_gap_error is not None
    assert why.chosen is not None
    (first, second), gap, error = _actions(why), why.measured_gap, why.measured_gap_error
    choice = f'The agent chooses "{why.action_names[why.chosen]}".'
    if beyond_noise(gap, error, len(why.feature_names)):
        winner, loser = (first, second) if gap > 0 else (second, first)
        amount = number(abs(gap), digits=2)
        return f"{choice} Played out, {winner} earns about {amount} more return than {loser}."
    if not error:
        return f"{choice} Played out, {first} and {second} earn the same return."
    spread = f"{number(gap, True, 2)} ± {number(error, digits=1)}"
    return (
        f"{choice} Played out, {first} earns no clearly different return from {second} ({spread})."
    )


def _shortfall(why: "Explanation") -> list[str]:
    """Fitted weights need not account for the returns of this decision."""
    if not why.terms.fitted or why.measured_gap is None or why.measured_gap_error is None:
        return []
    left_over = why.q_gap - why.measured_gap
    sure = beyond_noise(left_over, why.measured_gap_error, len(why.feature_names))
    if sure <= max(abs(why.q_gap), abs(why.measured_gap)) / 2:
        return []
    favoured = _actions(why)[int(why.q_gap < 0)]
    gap = number(abs(why.q_gap), digits=2)
    return [
        f"The features do not account for that: by fitted weights they favour {favoured} by {gap}."
    ]


def _caveats(why: "Explanation") -> list[str]:
    if why.post_hoc:
        return ["This is post hoc: it says what follows from an action, not how the agent decides."]
    caveats = []
    if why.measured_gap is not None and why.regret > _LARGE * abs(why.q_gap):
        better, gap = (
            _actions(why)[int(why.measured_gap < 0)],
            number(abs(why.measured_gap), digits=2),
        )
        caveats.append(f"Played out, it is {better} that earns more return, by about {gap}.")
    if why.gvf_epsilon:
        caveats.append(f"All this is with {100 * why.gvf_epsilon:.3g}% of later actions at random.")
    if why.verdicts is None:
        caveats.append("Nothing was checked: these are only the agent's beliefs.")
    return caveats


class _Story:
    """The sentences on behalf of `preferred`. It remembers what has been said, to say it once."""

    def __init__(self, why: "Explanation") -> None:
        self.why, self.action = why, _actions(why)[0]
        self.named: list[int] = []
        self.horizon = ""

    def grounds(self) -> list[str]:
        why, reasons = self.why, self._ranked(self.why.msx)
        named = reasons if len(reasons) <= _MOST_NAMED + 1 else reasons[:_MOST_NAMED]
        told = []
        for standing in dict.fromkeys(map(self._standing, named)):
            told.append(self._reasons([i for i in named if self._standing(i) == standing]))
        if rest := reasons[len(named) :]:
            total = number(why.contributions[rest].sum(), True)
            checked = sum(self._standing(index) == CONFIRMED for index in rest)
            tally = f", {checked} of them borne out" * (why.verdicts is not None)
            told.append(f"There are {len(rest)} smaller reasons ({total}){tally}.")
        return [*told, *self._drawbacks()]

    def without_grounds(self) -> list[str]:
        why = self.why
        if not _is_tie(why):
            return ["No set of features accounts for it: their contributions do not favour it."]
        if not why.delta.any():
            same = "No feature was seen to differ." if why.post_hoc else ""
            return [same or "It expects the same future after either."]
        sizes = np.abs(why.contributions if why.contributions.any() else why.delta)
        largest = int(sizes.argmax())
        return [f"The largest difference for {self.action} is {self._judged(largest)}."]

    def missed(self) -> list[str]:
        """Large measured effects that the agent expects less than half of."""
        why = self.why
        if why.post_hoc or why.measured_delta is None or why.measured_error is None:
            return []
        sure = beyond_noise(why.measured_delta, why.measured_error, len(why.feature_names))
        worth = sure * np.fmax(np.abs(why.theta), np.abs(why.terms.known_weights or 0))
        expected = why.delta * np.sign(why.measured_delta)
        large = (worth > _LARGE * np.abs(why.contributions).max()) & (sure > 2 * expected)
        order = [i for i in np.argsort(-worth).tolist() if large[i] and i not in self.named]
        effects = [
            f"{self._fact(i)} (worth {number(why.theta[i] * why.measured_delta[i], True)} to it)"
            for i in order[:_MOST_MISSED]
        ]
        return [f"The agent misses that {self.action} brings {listed(effects)}."] if effects else []

    def wrong_weights(self) -> list[str]:
        """Those that matter here, and are not within a factor of two of the rewards' own."""
        why, known = self.why, np.array(self.why.terms.known_weights)
        if why.post_hoc or not known.size:
            return []
        low, high = np.sort([known / 2, known * 2], axis=0)
        misplaced = np.abs((why.theta - known) * why.delta)
        matters = misplaced > _MATTERS * np.abs(why.contributions).max()
        matters[self.named] = True
        wrong = self._ranked(matters & ((why.theta < low) | (why.theta > high)))
        faults = [weight_fault(why.feature_names[i], why.theta[i], known[i]) for i in wrong]
        return [f"It mistakenly weighs {listed(faults[:_MOST_NAMED])}."] if faults else []

    def _standing(self, index: int) -> str:
        if self.why.verdicts is None:
            return _UNCHECKED
        verdict = str(self.why.verdicts[index])
        return verdict if verdict in (CONFIRMED, UNRESOLVED) else _MISTAKEN

    def _reasons(self, indices: list[int]) -> str:
        """Reasons of one standing."""
        why, standing = self.why, self._standing(indices[0])
        claims = listed([self._claim(index) for index in indices])
        if standing == CONFIRMED:
            lead = "In particular, " if why.post_hoc else "Playing both out confirms that "
            return f"{lead}{self.action} brings {claims}."
        if standing == _MISTAKEN:
            return f"It mistakenly expects {claims}."
        if standing == _UNCHECKED:
            return f"It expects {claims}."
        lead = f"Perhaps {self.action} brings" if why.post_hoc else "It expects"
        return f"{lead} {claims}, which {why.rollouts:,} rollouts left unresolved."

    def _drawbacks(self) -> list[str]:
        why, against = self.why, self._ranked(self.why.contributions < 0)
        if not against:
            return ["No drawback was measured." if why.post_hoc else "It sees no drawback."]
        lead = "By these weights that outweighs" if why.post_hoc else "In its view that outweighs"
        if len(against) == 1:
            return [f"{lead} the one drawback, which is {self._judged(against[0])}."]
        count = "both drawbacks" if len(against) == 2 else f"all {len(against)} drawbacks"
        total = number(why.contributions[against].sum())
        return [f"{lead} {count} ({total}).", f"The largest is {self._judged(against[0])}."]

    def _judged(self, index: int) -> str:
        standing = self._standing(index)
        lead = {CONFIRMED: "real:", _UNCHECKED: "that it expects"}.get(standing)
        lead = lead or f"{standing}: {'perhaps' if self.why.post_hoc else 'it expects'}"
        return f"{lead} {self._claim(index)}"

    def _claim(self, index: int) -> str:
        """The amount, its unit and the horizon, then its worth."""
        why, standing, worth = self.why, self._standing(index), self._worth(index)
        self.named.append(index)
        if standing == CONFIRMED:
            return f"{self._fact(index)} ({worth})"
        if standing == _MISTAKEN:
            assert why.measured_delta is not None and why.measured_error is not None
            measured, error = why.measured_delta[index], why.measured_error[index]
            found = f"about {self._amount(index, measured)}"
            if not beyond_noise(measured, error, len(why.feature_names)):
                found = "no clear difference" if error else "no difference"
            worth += f"; measured: {found}"
        return f"{self._effect(index, why.delta[index])} ({worth})"

    def _fact(self, index: int) -> str:
        assert self.why.measured_delta is not None
        return f"about {self._effect(index, self.why.measured_delta[index])}"

    def _effect(self, index: int, value: float) -> str:
        said, self.horizon = self.horizon, horizon(self.why.terms.discounts[index])
        span = f" {self.horizon}" * (self.horizon != said)
        return f'{self._amount(index, value)} "{self.why.feature_names[index]}"{span}'

    def _amount(self, index: int, value: float) -> str:
        words = number(abs(value), digits=2), self.why.terms.units[index]
        return " ".join([*filter(None, words), "more" if value > 0 else "less"])

    def _worth(self, index: int) -> str:
        why = self.why
        group = list(next((each for each in why.terms.groups if index in each), (index,)))
        if set(group) & set(self.named):
            return "counted above"
        holder = " to the agent" * (not why.post_hoc and not self.named)
        worth = f"worth {number(why.contributions[group].sum(), signed=True)}{holder}"
        others = [f'"{why.feature_names[other]}"' for other in group if other != index]
        if not others:
            return worth
        partners = listed(others) if len(others) <= _MOST_NAMED else f"{len(others)} other features"
        return f"{worth} together with {partners}, as their weights cannot be told apart"

    def _ranked(self, members: np.ndarray) -> list[int]:
        order = np.argsort(-np.abs(self.why.contributions), kind="stable")
        return order[members[order]].tolist()
