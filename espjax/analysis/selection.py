"""Choosing the setting with which each method enters a comparison.

A method with several settings, from a sweep or from several folders, counts as tuned. Some seeds
choose its best setting and the others score it, so that the choice does not inflate the score.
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
    """A method's result on a task, from seeds that took no part in choosing its setting."""

    method: str
    task: str
    arm: int  # the one that is scored, which is the first of `tied`
    scores: np.ndarray  # [seeds]
    tied: list[int]  # the arms that share first place
    best_of: int  # how many arms it was chosen from, or 0 if there was no choice


def candidates(results: Results) -> list[list[int]]:
    """For each method and task, the arms that compete to be its best."""
    return grouped(results.arms, lambda arm: (arm.task, arm.method))


def ranking(results: Results, arms: list[int], chooses: bool | None = True) -> list[list[int]]:
    """Groups of tied arms, from the best to the worst. Within a group, faster learners come first.

    `chooses` picks the seeds, as in `Results.scores`. An arm with none of them is left out.
    """
    tied = collections.defaultdict(list)
    for arm in sorted(arms, key=lambda n: (-results.progress.get(n, 0), results.arms[n].key)):
        if len(scores := np.sort(results.returns(arm, chooses))):
            # At a ceiling many settings have the same IQM, and differ only in their worst seeds.
            tied[statistics.iqm(scores), np.isfinite(scores).mean(), scores.mean()].append(arm)
    return [tied[score] for score in sorted(tied, reverse=True)]


def entries(results: Results) -> list[Entry]:
    """An entry for each method and task that has finished seeds to report on."""
    found = []
    for group in candidates(results):
        if len(group) == 1:
            tied, best_of, scores = group, 0, results.scores(group[0])
        elif order := ranking(results, group):
            tied, best_of = order[0], sum(map(len, order))
            scores = results.scores(tied[0], chooses=False)
        else:
            continue
        arm = results.arms[tied[0]]
        found.append(Entry(arm.method, arm.task, tied[0], scores, tied, best_of))
    return [entry for entry in found if len(entry.scores)]


def head_to_head(results: Results) -> list[list[Entry]]:
    """Both arms of each method that has exactly two, as in an ablation.

    Comparing these with each other involves no choice, so it uses all seeds.
    """
    pairs = []
    for group in candidates(results):
        arms = {number: results.arms[number] for number in group}
        if len(arms) == 2:
            both = [Entry(a.label, a.task, n, results.scores(n), [n], 0) for n, a in arms.items()]
            pairs.append([entry for entry in both if len(entry.scores)])
    return pairs


def best_first(results: Results) -> list[int]:
    """All arms: the best of every method and task, then every second best, and so on."""

    def order(arms: list[int]) -> Iterable[int]:
        chosen = [tied[0] for tied in ranking(results, arms)[:1]]
        unscored = sorted(arms, key=lambda arm: results.arms[arm].key)
        return dict.fromkeys(itertools.chain(chosen, *ranking(results, arms, None), unscored))

    groups = sorted(candidates(results), key=lambda arms: min(results.arms[n].key for n in arms))
    turns = itertools.chain.from_iterable(itertools.zip_longest(*map(order, groups)))
    return [arm for arm in turns if arm is not None]


def leading(results: Results, most: int) -> list[int]:
    """The arms to draw: all if there are at most `most`, and otherwise the best ones."""
    if len(results.arms) <= most:
        return list(results.arms)
    return best_first(results)[: np.clip(len(candidates(results)), most // 2, most)]


def common_scores(results: Results) -> dict[str, dict[str, np.ndarray]]:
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
    for entry in sorted(common, key=lambda entry: entry.task):  # the bootstrap depends on the order
        env = results.arms[entry.arm].env
        if env in scores[entry.method]:
            raise InputError(
                f"{env} has several budgets or sets of parameters, so pooling them would count "
                "its seeds more than once. Report on one at a time."
            )
        scores[entry.method][env] = entry.scores
    return scores


def normalized_scores(
    results: Results, ranges: Mapping[str, tuple[float, float]] | None = None
) -> dict[str, dict[str, np.ndarray]]:
    """`common_scores`, scaled so that each environment's range goes from 0 to 1.

    By default a range is from the lowest to the highest value at any evaluation of any run.
    """
    scores = common_scores(results)
    for env in next(iter(scores.values())):
        if ranges is None:
            seen = results.only(env).curves[results.metric].replace(-np.inf, np.nan)
            low, high = np.nan_to_num([seen.min(), seen.max()])
        elif env in ranges and ranges[env][0] < ranges[env][1]:
            low, high = ranges[env]
        else:
            raise InputError(f"ranges[{env!r}] is {ranges.get(env)}; give a rising (low, high).")
        for by_env in scores.values():
            by_env[env] = (by_env[env] - low) / (high - low or 1.0)
    return scores
