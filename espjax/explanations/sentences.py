"""One decision in words. The terminal, the figure and the page all say this.

Every number is one of the table's, or a sum of its rows. Only what was measured beyond noise is
stated as fact. The rest is called the agent's belief.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from espjax.explanations.evidence import CONFIRMED, RIGHT_SIGN, UNRESOLVED
from espjax.explanations.table import Estimate, Row, Table, total
from espjax.explanations.text import listed, number, quoted

_POST_HOC = "This is post hoc: it says what follows from an action, not how the agent decides."
_MOST_NAMED = 3
_MOST_MISSED = 2
_LARGE = 0.25  # a missed effect is named if it is worth this share of the largest contribution
_MATTERS = 0.1  # a wrong weight is named if it moves this share of the largest contribution
_OFF = 0.1  # a second number is given beside the first if they differ by this share
_ROUNDING = 16 * np.finfo(np.float32).eps  # a gap below this share of a Q-value is a tie


def of(table: Table, reverse: Table, opposite: Table | None = None) -> str:
    """The words for a decision.

    Args:
        reverse: the same decision with the actions swapped.
        opposite: for continuous actions, the comparison with a change in the other direction.
    """
    if table.terms.post_hoc:
        also = [outcome(opposite)] if opposite else []
        parts = [_POST_HOC, _choice(table), outcome(table), *_effects(table), *also]
    else:
        parts = [_preference(table, reverse), *_beliefs(reverse if reverse.holds else table)]
    return " ".join([*parts, *_caveats(table)])


def weight_fault(name: str, weight: float, true: float) -> str:
    return f'"{name}" at {number(weight, True)} where the rewards give {number(true, True)}'


def outcome(table: Table) -> str:
    """How the returns of the two actions compare."""
    (first, second), gap, within = _actions(table), table.measured_gap, table.episode_gap
    assert gap is not None
    if not gap.beyond_noise:
        found = f"no clear difference in return ({gap})" if gap.error else "no difference in return"
        return f"Played out, there is {found} between {first} and {second}."
    said = f"Played out, {first} earns about {_amount(gap.value)} return than {second}"
    if within and (share := within.value / gap.value) < _OFF:
        return f"{said}, but {'only' if share <= 0 else 'mostly'} after the time limit."
    return f"{said}."


def _choice(table: Table) -> str:
    if table.terms.random:
        return f'The policy draws its actions at random, and typically chooses "{table.chosen}".'
    return f'The agent chooses "{table.chosen}".'


def _effects(table: Table) -> Iterator[str]:
    """Post hoc: the largest sure differences, from the side of the first action."""
    gap, sure = table.measured_gap, _largest_first(r for r in table.shown_rows()[0] if r.is_sure)
    assert gap is not None
    if not sure:
        differs = any(row.difference for row in table.rows)
        yield "No feature differs clearly." if differs else "No feature was seen to differ."
        return
    missed = abs(table.unexplained) > abs(gap.value) / 2 + gap.margin * gap.error
    with_worth = any(row.weight for row in sure) and not (missed and table.terms.fitted)
    side = np.sign(gap.value) if gap.beyond_noise and with_worth else 0
    along = [row for row in sure if row.contribution * side > 0]
    named = ([row for row in along if row.role] or along[:1] or sure[:2])[:_MOST_NAMED]
    for place, row in enumerate(named):
        lead = "Also" if place else "In particular" if along else "Still"
        yield f"{lead}, {_fact(table, row, with_worth)}."
    for row in [row for row in sure if row.contribution * side < 0 and along][:1]:
        yield f"On the other hand, {_fact(table, row)}."
    if missed and gap.beyond_noise:
        yield f"The features leave {table.worth(table.unexplained)} of the return unexplained."


def _preference(table: Table, reverse: Table) -> str:
    (first, second), gap = _actions(table), number(abs(table.gap))
    if reverse.holds:
        return f"The agent does not prefer {first}. It prefers {second} by {gap}."
    if _is_tie(table) and not table.holds:
        return f"It is a tie: the agent values {first} and {second} the same."
    winner, loser = (first, second) if table.gap > 0 else (second, first)
    return f"The agent prefers {winner} to {loser} by {gap}."


def _beliefs(table: Table) -> Iterator[str]:
    """An ESP agent's reasons for the first action, and what is wrong with them."""
    reasons, against = _largest_first(table.reasons), [r for r in table.rows if r.contribution < 0]
    named: list[Row] = []
    if table.holds:
        named = reasons[:_MOST_NAMED] if len(reasons) > _MOST_NAMED + 1 else reasons[:]
        for place, row in enumerate(named):
            yield f"Also, {_judged(table, row)}" if place else _capitalised(_judged(table, row))
        if rest := reasons[len(named) :]:
            confirmed = sum(row.verdict == CONFIRMED for row in rest)
            tally = f", {confirmed} of them confirmed" if table.rollouts else ""
            yield f"It has {len(rest)} smaller reasons ({table.worth(total(rest))}){tally}."
        for row in _largest_first(against)[:1]:
            named.append(row)
            yield f"On the other hand, {_judged(table, row)}"
        yield _balance(table, reasons, against)
    elif not _is_tie(table):
        yield "No set of features accounts for it: their contributions do not favour it."
    elif named := _largest_first(row for row in table.rows if row.difference)[:1]:
        yield _capitalised(_judged(table, named[0]))
    else:
        yield "It expects the same future after either."
    yield from _missed(table, named)
    yield from _impossible(table)
    yield from _wrong_weights(table, named)
    gap = table.measured_gap
    if gap and gap.value * table.gap < 0 and gap.beyond_noise > _LARGE * abs(table.gap):
        yield outcome(table)


def _balance(table: Table, reasons: list[Row], against: list[Row]) -> str:
    if not against:
        return "It sees no drawback."
    pro, con = table.worth(total(reasons)), table.worth(total(against))
    ours = "the reason" if len(reasons) == 1 else f"the {len(reasons)} reasons"
    verb = f"{'just ' * (pro[1:] == con[1:])}outweigh{'s' * (len(reasons) == 1)}"
    theirs = {1: "the drawback", 2: "both drawbacks"}.get(
        len(against), f"all {len(against)} drawbacks"
    )
    return f"In its view, {ours} ({pro}) {verb} {theirs} ({con})."


def _judged(table: Table, row: Row) -> str:
    """What the agent expects of one feature, and what became of that."""
    action, worth = _actions(table)[0], table.worth(row.contribution)
    belief = (
        f'expects {action} to bring {_amount(row.difference, row)} "{row.name}" (worth {worth})'
    )
    if row.measured is None:
        return f"it {belief}."
    if row.verdict == UNRESOLVED:
        return f"it {belief}, which {table.rollouts:,} rollouts left unresolved."
    if row.verdict in (CONFIRMED, RIGHT_SIGN) and row.is_sure:
        lead = "playing both out confirms that" if row.verdict == CONFIRMED else "played out,"
        if abs(row.difference - row.measured.value) <= _OFF * abs(row.measured.value):
            return f"{lead} {_fact(table, row)}."
        expected = f"{_amount(row.difference, row)} (worth {worth})"
        return f"{lead} {_fact(table, row)}, where the agent expects {expected}."
    found = f"no clear difference ({row.measured})" if row.measured.error else "no difference"
    found = _fact(table, row, named=False) if row.is_sure else f"there is {found}"
    return f"it mistakenly {belief}; played out, {found}."


def _fact(table: Table, row: Row, with_worth: bool = True, named: bool = True) -> str:
    """A sure measured difference, with what that very amount is worth."""
    measured, plain = row.measured, row.undiscounted
    assert measured is not None
    action, name = _actions(table)[0], f' "{row.name}"' if named else ""
    error = f" ± {number(measured.error, digits=1)}" if row.verdict == RIGHT_SIGN else ""
    amount = f"about {_amount(measured.value, row, error)}"
    notes = [f"worth {table.measured_worth(row)}"] if with_worth else []
    (low, high), evens_out = row.range, _evens_out(measured, plain)
    claim = f"{action} brings {amount}{name}"
    if evens_out and not low < 0 < high:
        timing = "sooner" if (measured.value > 0) == (low >= 0) else "later"
        claim = f"{action} brings{name or ' it'} {timing}, which discounting counts as {amount}"
    elif evens_out:  # with both gains and losses, either could be the one that moves
        notes.append("only the timing differs")
    elif plain and plain.beyond_noise and abs(plain.value / measured.value - 1) > _OFF:
        notes.append(f"{_amount(plain.value, row)} without discounting")
    return f"{claim} ({'; '.join(notes)})" if notes else claim


def _evens_out(measured: Estimate, plain: Estimate | None) -> bool:
    """Whether the two actions bring the same amount in the end, without discounting."""
    if plain is None:
        return False
    size, left = abs(measured.value), abs(plain.value)
    return left <= max(2 * plain.error, _OFF * size) and left + plain.error <= size / 2


def _missed(table: Table, named: list[Row]) -> Iterator[str]:
    """Large measured effects of which the agent expects less than half."""
    largest, said, large = _largest(table), {row.name for row in named}, []
    for row in table.shown_rows()[0]:
        if row.measured and row.name not in said:
            sure = row.measured.beyond_noise
            worth = sure * np.fmax(abs(row.weight), abs(row.known_weight))
            if worth > _LARGE * largest and sure > 2 * row.difference * np.sign(row.measured.value):
                large.append((worth, row))
    for _, row in sorted(large, key=lambda each: -each[0])[:_MOST_MISSED]:
        yield f"The agent misses that {_fact(table, row)}."


def _impossible(table: Table) -> Iterator[str]:
    """GVFs that lie outside what their features can add up to, by more than a trifle."""
    faults = []
    for row in _largest_first(table.shown_rows()[0]):
        excess = [max(row.range[0] - gvf, gvf - row.range[1]) for gvf in row.gvfs]
        side = int(np.argmax(excess))
        if excess[side] > _OFF * row.step_size:
            gvf, is_low = row.gvfs[side], row.gvfs[side] < row.range[0]
            bound = f"at least {row.range[0]:.3g}" if is_low else f"at most {row.range[1]:.3g}"
            after = _actions(table)[side]
            faults.append(f'{number(gvf, digits=4)} "{row.name}" after {after} (it is {bound})')
    if faults:
        yield f"By all steps seen, it expects the impossible: {listed(faults[:_MOST_MISSED])}."


def _wrong_weights(table: Table, named: list[Row]) -> Iterator[str]:
    """Those that matter here, and are not within a factor of two of the rewards' own."""
    largest, said = _largest(table), {row.name for row in named}

    def is_wrong(row: Row) -> bool:
        low, high = sorted([row.known_weight / 2, row.known_weight * 2])
        misplaced = abs((row.weight - row.known_weight) * row.difference)
        matters = misplaced > _MATTERS * largest or (row.name in said and row.known_weight != 0)
        return matters and (row.weight < low or row.weight > high)

    wrong = _largest_first(filter(is_wrong, table.shown_rows()[0]))[:_MOST_NAMED]
    if faults := [weight_fault(row.name, row.weight, row.known_weight) for row in wrong]:
        yield f"It mistakenly weighs {listed(faults)}."


def _caveats(table: Table) -> Iterator[str]:
    terms = table.terms
    if names := [table.rows[index].name for index in terms.contradicted]:
        yield f"The rewards contradict the weight or sign that is declared for {quoted(names)}."
    if min(terms.discounts) < 1:
        yield f"Amounts are discounted by {table.discounts()} a step."
    if terms.later:
        yield f"Later actions are {terms.later}."
    if not table.rollouts:
        yield "Nothing was checked: these are only the agent's beliefs."


def _actions(table: Table) -> tuple[str, str]:
    return f'"{table.actions[0]}"', f'"{table.actions[1]}"'


def _amount(value: float, row: Row | None = None, error: str = "") -> str:
    words = number(abs(value)) + error, row.unit if row else "", "more" if value > 0 else "less"
    return " ".join(filter(None, words))


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _is_tie(table: Table) -> bool:
    return bool(abs(table.gap) <= _ROUNDING * abs(table.values[0]))


def _largest(table: Table) -> float:
    return max(abs(row.contribution) for row in table.rows)


def _largest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (-abs(row.contribution), -abs(row.difference)))
