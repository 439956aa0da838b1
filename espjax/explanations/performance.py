"""What a policy achieves: its return beside simple ways to play, and how its episodes end."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from espjax.explanations.episode import MOST_STEPS, Episodes, Purpose, play_chunks, play_many
from espjax.explanations.explainer import Explainer
from espjax.explanations.rollouts import Behaviour, action_range, joined
from espjax.explanations.text import (
    Section,
    action_names,
    listed,
    name_actions,
    number,
    percent,
    quoted,
    with_error,
)
from espjax.explanations.trials import Progress
from espjax.explanations.weights import feature_ranges, reward_weights

_MOST_TRIED = 12  # constant policies, and likewise exchanges of two actions
_MOST_ENDINGS = 4


class Score(NamedTuple):
    """A mean over episodes."""

    mean: float
    error: float  # its standard error

    @classmethod
    def of(cls, values: np.ndarray) -> "Score":
        error = values.std(ddof=1) / len(values) ** 0.5
        return cls(float(values.mean()), float(error) if np.ptp(values) else 0.0)

    def __str__(self) -> str:
        return with_error(*self)


@dataclasses.dataclass(frozen=True)
class Rival:
    """Another way to play the same episodes, with the same starts and chances."""

    name: str  # in words
    mean_return: float
    return_error: float  # its standard error
    lead: float  # how much more the agent earns
    lead_error: float  # the standard error of that


@dataclasses.dataclass(frozen=True)
class Performance:
    """What a policy achieves. Returns are undiscounted, and from before any reward shaping."""

    mean_return: float
    return_error: float  # its standard error
    episodes: int  # how many were played
    mean_length: float  # in steps
    endings: dict[str, float]  # the share of the episodes that end in each way, commonest first
    random: Rival  # every action at random
    constant: Rival  # the best single action, taken at every step
    swapped: Rival | None  # the agent with two actions exchanged, in the way that earns most
    described: Rival | None  # the policy that an ESP agent's GVFs describe, unless it is greedy

    def __str__(self) -> str:
        rivals = [rival for rival in (self.described, self.random, self.constant) if rival]
        others = listed([f"{rival.name} earns {number(rival.mean_return)}" for rival in rivals])
        endings = [f"{percent(share)} {how}" for how, share in self.endings.items()]
        return (
            f"It earns {with_error(self.mean_return, self.return_error)} in an episode of "
            f"{number(self.mean_length)} steps, on average. In comparison, {others}. Of "
            f"{self.episodes:,} episodes, {listed(endings[:_MOST_ENDINGS])}."
        )


def assess(
    explainer: Explainer, seed: int, progress: Progress, swaps: bool = False
) -> tuple[Performance, Episodes]:
    """Score the greedy policy beside its rivals. Its own episodes are returned too.

    A first round picks the best constant action and the best of the `swaps`. A second round scores
    them on new episodes, so that having been picked gives them no advantage.
    """
    explainer, budget = explainer.unshaped, explainer.budget
    progress("policies played", 0, 3)
    pilot = play_many(explainer, (Purpose.SCREEN, seed), Behaviour(), budget.width)
    count = budget.episodes(pilot.lengths.mean())

    def best(choices: dict[str, Behaviour]) -> dict[str, Behaviour]:
        if len(choices) < 2:
            return choices
        returns = _returns(
            explainer,
            (Purpose.SCREEN, seed),
            [*choices.values()],
            max(count // 16, budget.scaled(64)),
        )
        name = list(choices)[returns.mean(axis=1).argmax()]
        return {name: choices[name]}

    rivals = [{"random play": Behaviour(epsilon=1.0)}, best(_constants(explainer, pilot))]
    progress("policies played", 1, 3)
    rivals.append(best(_swaps(explainer, pilot)) if swaps else {})
    is_greedy = explainer.post_hoc or not explainer.later.phrase
    rivals.append(
        {} if is_greedy else {"the policy that its GVFs describe": explainer.later.behaviour}
    )
    progress("policies played", 2, 3)
    own = play_many(explainer, (Purpose.SCORE, seed), Behaviour(), count)

    def scored(rival: dict[str, Behaviour]) -> Rival | None:
        for name, behaviour in rival.items():
            returns = _returns(explainer, (Purpose.SCORE, seed), [behaviour], count)[0]
            return Rival(name, *Score.of(returns), *Score.of(own.returns - returns))
        return None

    random, constant, swapped, described = map(scored, rivals)
    assert random and constant
    facts = *Score.of(own.returns), count, float(own.lengths.mean()), _endings(explainer, own)
    return Performance(*facts, random, constant, swapped, described), own


class Split(NamedTuple):
    """A mean return, or a gap between two, split by feature."""

    totals: list[Score]  # of each feature in an episode
    weights: np.ndarray  # [features]; NaN where the rewards do not give one
    per_step: Score  # what the constant reward of every step adds
    rest: Score  # all that the features leave unexplained, `per_step` included

    @classmethod
    def of(cls, explainer: Explainer, totals: np.ndarray, lengths: np.ndarray) -> "Split":
        """`totals` is [episodes, features + 1], the return last."""
        found, features, returns = reward_weights(explainer.unshaped), totals[:, :-1], totals[:, -1]
        parts = features * np.nan_to_num(found.usable)
        rest = returns - parts.sum(axis=1)
        rest[np.abs(rest) < 1e-4 * np.abs(parts).sum(axis=1)] = 0  # rounding
        per_step = Score.of(found.constant * lengths)
        return cls(list(map(Score.of, features.T)), found.usable, per_step, Score.of(rest))

    @property
    def contributions(self) -> np.ndarray:
        return np.nan_to_num(self.weights) * [total.mean for total in self.totals]

    @property
    def errors(self) -> np.ndarray:
        return np.abs(np.nan_to_num(self.weights)) * [total.error for total in self.totals]

    def section(self, title: str, text: str, names: Sequence[str], amount: str) -> Section:
        """A table of the features that carry most, and then the rest."""
        worth, errors = self.contributions, self.errors
        order = np.lexsort(([total.mean == 0 for total in self.totals], -np.abs(worth)))
        shown, others = sorted(order[:16], key=lambda index: -worth[index]), order[16:]
        weights = [number(weight, True).replace("nan", "unknown") for weight in self.weights]
        parts = [(names[i], str(self.totals[i]), weights[i], worth[i], errors[i]) for i in shown]
        if len(others):
            parts.append((f"{len(others)} others", "", "", worth[others].sum(), 0))
        rest = self.rest
        if self.per_step.mean:
            parts.append(("a constant reward for each step", "", "", *self.per_step))
            left = rest.mean - self.per_step.mean
            rest = Score(left if abs(left) > 1e-4 * abs(rest.mean) else 0, 0)
        if rest.mean:
            parts.append(("unexplained", "", "", *rest))
        rows = [[*part[:3], with_error(*part[3:], signed=True)] for part in parts]
        header = "feature", amount, "weight", "return"
        return Section(title, text, header, rows, [float(part[3]) for part in parts])


def _returns(
    explainer: Explainer, seeds: tuple[int, int], behaviours: list[Behaviour], count: int
) -> np.ndarray:
    """The returns [behaviours, count] of the same episodes, played in several ways."""
    spread = joined([behaviour.spread(explainer.env.spec, count) for behaviour in behaviours])
    returns, width = np.zeros(len(behaviours) * count), explainer.budget.width
    for chunk in play_chunks(explainer.player, seeds, spread, count, width, copies=len(behaviours)):
        rewards = np.where(chunk.running, chunk.steps.signals[..., -1], 0)
        returns[chunk.episodes] += rewards.sum(axis=0, dtype=float)
    return returns.reshape(-1, count)


def _constants(explainer: Explainer, own: Episodes) -> dict[str, Behaviour]:
    """The actions that the agent takes most, or a few typical continuous ones."""
    spec, taken = explainer.env.spec, own.sample.action
    if spec.discrete:
        actions = _by_use(taken, spec.num_actions)[:_MOST_TRIED]
    else:
        low, high = action_range(spec)
        actions = np.array([(low + high) / 2, low, high, np.median(taken, axis=0)])
    names = action_names(explainer.env)
    return {
        f'always choosing "{name_actions(names, [action])[0]}"': Behaviour(
            action=action, always=True
        )
        for action in actions
    }


def _swaps(explainer: Explainer, own: Episodes) -> dict[str, Behaviour]:
    spec, names = explainer.env.spec, action_names(explainer.env)
    if spec.discrete:
        pairs = list(itertools.combinations(_by_use(own.sample.action, spec.num_actions)[:5], 2))
    else:
        dimensions = range(len(names))
        pairs = [(i, i) for i in dimensions] + list(itertools.combinations(dimensions, 2))
    return {
        f'"{names[i]}" reversed'
        if i == j
        else f"{quoted([names[i], names[j]])} exchanged": Behaviour(swap=(i, j))
        for i, j in map(sorted, pairs[:_MOST_TRIED])
    }


def _by_use(taken: np.ndarray, count: int) -> np.ndarray:
    """All discrete actions, the most used first."""
    return np.argsort(-np.bincount(taken, minlength=count), kind="stable")


def _endings(explainer: Explainer, own: Episodes) -> dict[str, float]:
    """A termination is named by the features that occur only at one."""
    names, ranges = explainer.env.spec.feature_names, feature_ranges(explainer)
    is_ending = ranges.is_ending & ~np.isin(names, ("episode ends", "reward"))  # these say nothing

    def ending(done: bool, terminated: bool, signals: np.ndarray) -> str:
        if not terminated:
            return "reach the time limit" if done else f"were cut after {MOST_STEPS:,} steps"
        events = [
            f'"{names[i]}"' if ranges.is_event[i] else f'"{names[i]}" at {signals[i]:+g}'
            for i in np.flatnonzero(is_ending & (signals[:-1] != 0))[:2]
        ]
        return f"end in {listed(events)}" if events else "terminate"

    counts = collections.Counter(map(ending, own.last.done, own.last.terminated, own.last.signals))
    return {how: count / counts.total() for how, count in counts.most_common()}
