"""Who is compared with whom: a method enters with its best setting, on seeds that did not choose.

That holds whether its settings come from a sweep or from folders made by hand.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from espjax.analysis import statistics
from espjax.analysis.arms import grouped
from espjax.analysis.results import Results
from espjax.errors import InputError


class Entry(NamedTuple):
    """A method on a task, with scores that are free of selection."""

    method: str
    task: str
    arm: int  # whose scores these are: the first of `tied`
    scores: np.ndarray  # [seeds]
    tied: list[int]  # the arms that share the first place
    among: int  # arms that it was chosen from, or 0 if the method has no other

    @property
    def stands_out(self) -> bool:
        return len(self.tied) < self.among


def rivals(results: Results) -> list[list[int]]:
    """The arms of each method on each task, which compete to be its best."""
    return grouped(results.arms, lambda arm: (arm.task, arm.method))


def places(results: Results, arms: list[int], chooses: bool | None = True) -> list[list[int]]:
    """Equals together and the best first, by default on the choosing seeds.

    Among equals, the quicker learners come first. Arms with none of the seeds are left out.
    """
    equals = collections.defaultdict(list)
    for arm in sorted(arms, key=lambda n: (-results.progress.get(n, 0), results.arms[n].key)):
        if len(own := np.sort(results.returns(arm, chooses))):
            # At a ceiling many settings have the same IQM. Their worst seeds then tell them apart.
            equals[statistics.iqm(own), np.isfinite(own).mean(), own.mean()].append(arm)
    return [equals[merit] for merit in sorted(equals, reverse=True)]


def entries(results: Results) -> list[Entry]:
    """Each method on each task, if it has finished seeds to report on."""
    found = []
    for group in rivals(results):
        tuned = len(group) > 1
        if order := places(results, group) if tuned else [group]:
            first, among = order[0][0], sum(map(len, order)) * tuned
            arm, scores = results.arms[first], results.scores(first, False if tuned else None)
            found.append(Entry(arm.method, arm.task, first, scores, order[0], among))
    return [entry for entry in found if len(entry.scores)]


def duels(results: Results) -> list[list[Entry]]:
    """Both arms of each method that has just two, from separate experiments, on all seeds.

    Comparing these with each other selects nothing.
    """
    pairs = []
    for group in rivals(results):
        arms = {number: results.arms[number] for number in group}
        if len(arms) == len({arm.sweep for arm in arms.values()}) == 2:
            both = [Entry(a.label, a.task, n, results.scores(n), [n], 0) for n, a in arms.items()]
            pairs.append([entry for entry in both if len(entry.scores)])
    return pairs


def in_turn(results: Results) -> list[int]:
    """All arms, for a reader who will not see them all: each method's best, then its runners-up."""

    def order(arms: list[int]) -> Iterable[int]:
        chosen, on_all = places(results, arms)[:1], places(results, arms, chooses=None)
        rest = sorted(arms, key=lambda arm: results.arms[arm].key)
        return dict.fromkeys(itertools.chain(*(place[:1] for place in chosen), *on_all, rest))

    groups = sorted(rivals(results), key=lambda arms: min(results.arms[n].key for n in arms))
    turns = itertools.chain.from_iterable(itertools.zip_longest(*map(order, groups)))
    return [arm for arm in turns if arm is not None]


def leading(results: Results, most: int) -> list[int]:
    """The arms worth drawing: all of a few, or else the best of each method and runners-up."""
    if len(results.arms) <= most:
        return list(results.arms)
    return in_turn(results)[: np.clip(len(rivals(results)), most // 2, most)]


def shared(results: Results) -> dict[str, dict[str, np.ndarray]]:
    """Scores by method and environment, on the tasks that every method has."""
    found = entries(results)
    if not found:
        raise InputError("No setting has finished seeds to report on.")
    scores: dict[str, dict[str, np.ndarray]] = {entry.method: {} for entry in found}
    counts = collections.Counter(entry.task for entry in found)
    common = [entry for entry in found if counts[entry.task] == len(scores)]
    if not common:
        raise InputError(
            "The methods share no environment at the same budget and with the same parameters. "
            "To compare different budgets, give a step that all have reached."
        )
    for entry in sorted(common, key=lambda entry: entry.task):  # a bootstrap draws in this order
        env = results.arms[entry.arm].env
        if env in scores[entry.method]:
            raise InputError(
                f"{env} has several budgets or sets of parameters, so pooling them would count "
                "its seeds more than once. Report on one at a time."
            )
        scores[entry.method][env] = entry.scores
    return scores


def normalized(
    results: Results, ranges: Mapping[str, tuple[float, float]] | None = None
) -> dict[str, dict[str, np.ndarray]]:
    """`shared`, with each environment's range of scores mapped to 0 and 1.

    A range is by default from the lowest to the highest value at any evaluation of any run.
    """
    scores = shared(results)
    for env in next(iter(scores.values())):
        if ranges is None:
            seen = results.only(env).curves[results.metric].replace(-np.inf, np.nan)
            low, high = np.nan_to_num([seen.min(), seen.max()])
        elif env in ranges and ranges[env][0] < ranges[env][1]:
            low, high = ranges[env]
        else:
            raise InputError(f"ranges[{env!r}] is {ranges.get(env)}; give a rising (low, high).")
        for own in scores.values():
            own[env] = (own[env] - low) / (high - low or 1.0)
    return scores
