"""One decision as a table, with notes on how to read it."""

import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.explanations.evidence import CONFIRMED
from espjax.explanations.wording import listed, number

if TYPE_CHECKING:
    from espjax.explanations.explanation import Explanation

MOST_ROWS = 16
LINE = 100
_LONG_NAME = 18
_MOST_VALUES = 12


def shown_features(why: "Explanation", most: int = MOST_ROWS) -> tuple[list[int], list[int]]:
    """The features that get a row, from the best reason to the worst drawback, and the rest."""
    size, marked = np.abs(why.contributions), why.reasons | why.drawbacks
    order = np.lexsort((-size, ~marked)).tolist()
    most += len(order) == most + 1  # a row for "1 other feature" would save nothing
    return sorted(order[:most], key=lambda index: -why.contributions[index]), order[most:]


def roles(why: "Explanation") -> np.ndarray:
    """The mark of each feature, MSX, MSX- or none, on behalf of whichever action wins."""
    return np.where(why.reasons, "MSX", np.where(why.drawbacks, "MSX-", ""))


def observed(env: Env, position: EnvBatch) -> dict[str, str]:
    """The entries of one observation by name, if they are few."""
    names, values = env.traits.observation_names, np.ravel(position.observation)
    if len(values) > _MOST_VALUES:
        return {}
    if len(names) != len(values):
        names = [f"observation {index}" for index in range(len(values))]
    return dict(zip(names, map(_value, values), strict=True))


def underlying(env: Env, position: EnvBatch) -> dict[str, str]:
    """The single numbers of the environment's own state by name, if they are few."""
    leaves = jax.tree.leaves_with_path(env.inner_state(position.state))
    named = {
        jax.tree_util.keystr(path, simple=True, separator="."): _value(leaf)
        for path, leaf in leaves
        if np.ndim(leaf) == 0
    }
    return named if len(named) <= _MOST_VALUES else {}


def _value(value: np.ndarray) -> str:
    return f"{int(value):,}" if float(value).is_integer() else number(value)


def report(why: "Explanation") -> str:
    """The sentence, a table of features, and how to read it."""
    names, notes = [why.preferred_name, why.other_name], []
    if max(map(len, names)) > _LONG_NAME:
        names, notes = ["A", "B"], [f'A is "{names[0]}". B is "{names[1]}".']
    notes += [f"Under each action is {gvf_note(why)}", "Difference x weight = contribution."]
    if why.rollouts is not None:
        notes += [*rollout_notes(why), "Confirmed means the right sign, within a factor of two."]
    if why.post_hoc:
        notes.append(weight_note(why))
    if why.reasons.any():
        notes.append(
            "MSX marks the fewest reasons that outweigh all drawbacks; MSX- the drawbacks that "
            "make each of them necessary."
        )
    notes += group_notes(why)
    if not why.post_hoc:
        notes.append(f"The contributions miss the Q gap by {number(abs(why.residual), digits=2)}.")
    words, legend = (textwrap.fill(text, LINE) for text in (why.sentence, " ".join(notes)))
    return "\n\n".join([words, _table(why, names), legend])


def gvf_note(why: "Explanation") -> str:
    """What a GVF is, and which policy and discounts it is of."""
    low, high = min(why.terms.discounts), max(why.terms.discounts)
    discounts = f"{low:g}" if low == high else f"each feature's own factor, {low:g} to {high:g},"
    decay = ", and by any decay" * why.terms.decays
    policy = f"at ε = {why.gvf_epsilon:g}" if why.gvf_epsilon else "greedily"
    source = "that follows" if why.post_hoc else "that the agent expects"
    return (
        f"the sum of the feature {source} if it plays on {policy} (its GVF), discounted by "
        f"{discounts} a step{decay}."
    )


def rollout_notes(why: "Explanation") -> list[str]:
    if why.measured_error is None:
        return []
    if not why.measured_error.any():
        return ["Chance plays no part, so one rollout of each action measures it exactly."]
    return [
        f"Measured by {why.rollouts:,} rollouts of each action under the same luck; ± is a "
        "standard error."
    ]


def weight_note(why: "Explanation") -> str:
    """Where the weights of a post hoc explanation come from."""
    if why.terms.fitted:
        return "The weights are as declared, or else a linear fit to measured returns."
    return "The weights are those of the rewards."


def group_notes(why: "Explanation") -> list[str]:
    def note(group: tuple[int, ...]) -> str:
        names = listed([f'"{why.feature_names[index]}"' for index in group])
        total = number(why.contributions[list(group)].sum(), signed=True)
        return f"The weights of {names} cannot be told apart; together they are worth {total}."

    shown = set(shown_features(why)[0])
    return [note(group) for group in why.terms.groups if shown.intersection(group)]


def measured_texts(why: "Explanation") -> list[str]:
    """Each measured difference, with its standard error unless it is exact."""
    assert why.measured_delta is not None and why.measured_error is not None
    pairs = zip(why.measured_delta.tolist(), why.measured_error.tolist(), strict=True)
    return [with_error(*pair) for pair in pairs]


def with_error(value: float, error: float) -> str:
    return number(value, True) + (f" ± {number(error, digits=1)}" if error else "")


def _table(why: "Explanation", actions: list[str]) -> str:
    shown, rest = shown_features(why)

    def column(title: str, cells: list[str], folded: str = "", total: str = "") -> list[str]:
        return [title, *(cells[index] for index in shown), *[folded] * bool(rest), total]

    def texts(values: np.ndarray, signed: bool = True) -> list[str]:
        return [number(value, signed, 3 if signed else 4) for value in values]

    others, gap = number(why.contributions[rest].sum(), True), number(why.q_gap, True)
    qs = texts(np.array([why.preferred_q, why.other_q]), False)
    numbers = [
        column(actions[0], texts(why.preferred_gvfs, False), total=qs[0]),
        column(actions[1], texts(why.other_gvfs, False), total=qs[1]),
        column("difference", measured_texts(why) if why.post_hoc else texts(why.delta)),
        column("weight", texts(why.theta)),
        column("contribution", texts(why.contributions), others, gap),
    ]
    columns = [
        _aligned(column("feature", list(why.feature_names), f"{len(rest)} others", "Q"), str.ljust),
        *(_aligned(cells, str.rjust) for cells in numbers),
        _aligned(column("", roles(why).tolist()), str.ljust),
    ]
    if why.verdicts is not None:
        if not why.post_hoc:
            columns.append(_aligned(column("measured", measured_texts(why)), str.rjust))
        columns.append(column("verdict", why.verdicts.tolist()))
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    rule = "-" * max(map(len, lines))
    return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1]])


def _aligned(cells: list[str], justify: Callable[[str, int], str]) -> list[str]:
    width = max(map(len, cells))
    return [justify(cell, width) for cell in cells]


def batch_summary(why: "Explanation") -> str:
    size = " x ".join(f"{length:,}" for length in why.shape)
    text = f"Explanation of {size} decisions in {len(why.feature_names)} features"
    if why:
        text += (
            f": median Q gap {number(np.median(why.q_gap))}, "
            f"median MSX size {np.median(why.msx.sum(axis=-1)):g}, "
            f"largest residual {number(np.abs(why.residual).max(), digits=2)}"
        )
    if why.verdicts is not None and why.reasons.any():
        text += f", {np.mean(why.verdicts[why.reasons] == CONFIRMED):.0%} of reasons confirmed"
    if doubtful := np.sum(~why.holds):
        text += f", {doubtful:,} tied or not preferred"
    return f"<{text}. Index it to read one.>"
