"""Explaining the decisions of an episode: which steps, and which actions against which."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from espjax.errors import InputError
from espjax.explanations import answers, ranking, requests
from espjax.explanations.episode import Episode
from espjax.explanations.explainer import Explainer, Features
from espjax.explanations.explanation import Explanation
from espjax.explanations.trials import Progress, silent

# If there are many actions, a page keeps only as many as give this number of contributions.
_MOST_CONTRIBUTIONS = 50_000
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 6, 16
_STRETCHES = 50  # steps closer than this share of an episode count as one moment


class ActionPairs(NamedTuple):
    """Pairs of actions to compare, each at one step of an episode."""

    times: np.ndarray  # [pairs]
    actions: np.ndarray  # [pairs, 2], preferred and other
    gaps: np.ndarray  # [pairs], by how much the agent prefers the first

    def take(self, index: Any) -> "ActionPairs":
        return ActionPairs(*(array[index] for array in self))

    def widest(self, count: int = 5) -> list[int]:
        return peaks(self.times, np.abs(self.gaps), count)


class Decisions(NamedTuple):
    """Explanations, and the step of the episode that each is about."""

    times: np.ndarray  # [decisions]
    why: Explanation  # [decisions]

    def take(self, index: Any) -> "Decisions":
        return Decisions(self.times[index], self.why[index])

    def widest(self, count: int = 5) -> list[int]:
        return peaks(self.times, np.abs(self.why.q_gap), count)

    def most_doubtful(self, count: int = 5) -> list[int]:
        doubt = self.why.doubt
        return [index for index in peaks(self.times, doubt, count) if doubt[index] > 0]


def peaks(times: np.ndarray, sizes: np.ndarray, count: int) -> list[int]:
    """The indices of the largest sizes, largest first, skipping any close in time to a larger."""
    chosen: list[int] = []
    reach = times.max() // _STRETCHES
    for index in np.argsort(-sizes, kind="stable").tolist():
        if all(abs(times[index] - times[larger]) > reach for larger in chosen):
            chosen.append(index)
        if len(chosen) == count:
            break
    return chosen


@dataclasses.dataclass(frozen=True)
class Review:
    """Explains the steps of an episode, and measures the answers if its states are known."""

    run: Any  # with discrete actions
    episode: Episode  # as `play` gives it
    features: Features = None  # a set's name or a list; by default the run's own
    rollouts: int = answers.ROLLOUTS  # the most for each action of a decision; 0 measures nothing
    progress: Progress = silent  # told how far the rollouts have come
    # By step and pair, so that a question gets one answer however often it is asked.
    _evidence: dict[tuple, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.episode.position.state is None:
            answers.check_alone(self.explainer, np.asarray(self.episode.position.observation))
        if self.explainer.post_hoc and not self.rollouts:
            raise InputError("A post hoc explanation is all measurement; give it some rollouts.")

    @functools.cached_property
    def explainer(self) -> Explainer:
        return Explainer.of(self.run, self.features)

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """How the agent ranks the actions: [steps, actions], -inf for an illegal one."""
        return ranking.scores(self.explainer, self.episode.position)

    def decisions(self, preferred: Any = None, other: Any = None) -> Decisions:
        """The answers to `questions`: their steps as `times`, and the explanations as `why`."""
        return self.answers(self.questions(preferred, other))

    def questions(self, preferred: Any = None, other: Any = None) -> ActionPairs:
        """A pair of actions, given by name or number, for each step at which both are legal.

        By default, as in the paper, the best action is compared with the worst. An action that
        is given alone is compared with the best of the others.
        """
        env, legal = self.explainer.env, self.scores != -np.inf
        roles = {"preferred": preferred, "other": other}
        asked = np.stack([requests.read_actions(env, *role, ()) for role in roles.items()], -1)
        requests.refuse_repeats(env, asked)
        given = asked[asked != requests.DEFAULT].tolist()
        possible = (legal.sum(axis=1) > 1) & legal[:, given].all(axis=1)
        if not (times := np.flatnonzero(possible)).size:
            names = " and ".join(f'"{env.action_name(action)}"' for action in given)
            needs = f" in which {names} would be legal" if given else ""
            raise InputError(f"The agent never had a choice{needs}; try other actions or states.")

        def pair(order: list[int]) -> list[int]:
            if not given:
                return [order[0], order[-1]]
            best = next((action for action in order if action not in given), order[0])
            return [best if action == requests.DEFAULT else action for action in asked[0].tolist()]

        return self._questions([(time, *pair(self._ranking(time))) for time in times.tolist()])

    def pairs(self, including: ActionPairs) -> ActionPairs:
        """Every two legal actions of every step, the better one first.

        If there are very many, a step keeps those that `including` compares, the one played, the
        worst, and then the best.
        """
        wanted = dict(zip(including.times.tolist(), including.actions.tolist(), strict=True))
        rows, most = [], self._candidates()
        for time in range(len(self.episode)):
            order = self._ranking(time)
            played = [] if self.episode.action is None else [self.episode.action[time]]
            in_order = *wanted.get(time, ()), *played, order[-1], *order
            kept = set(list(dict.fromkeys(in_order))[:most])
            actions = [action for action in order if action in kept]
            rows += [(time, *pair) for pair in itertools.combinations(actions, 2)]
        return self._questions(rows)

    def answers(self, questions: ActionPairs) -> Decisions:
        (times, actions, _), envs = questions, self.episode.at(questions.times)
        if envs.state is None or not self.rollouts:
            why = answers.believed(self.explainer, envs.observation, actions, envs.mask)
            return Decisions(times, why)
        measurement = answers.Measurement(self.explainer, envs, actions)
        table = measurement.evidence.table
        keys = list(zip(times.tolist(), *actions.T.tolist(), strict=True))
        for row, key in enumerate(keys):
            if key in self._evidence:
                table[row] = self._evidence[key]
        why = measurement.settle(times, self.rollouts, len(self.episode) == 1, self.progress)
        swapped = measurement.evidence.swapped()
        for row, (time, one, two) in enumerate(keys):
            self._evidence[time, one, two] = table[row]
            self._evidence[time, two, one] = swapped[row]
        return Decisions(times, why)

    def _questions(self, rows: list[tuple]) -> ActionPairs:
        table = np.array(rows, np.int32)
        scores = self.scores[table[:, :1], table[:, 1:]]
        return ActionPairs(table[:, 0], table[:, 1:], scores[:, 0] - scores[:, 1])

    def _ranking(self, time: int) -> list[int]:
        """The legal actions, best first."""
        scores = self.scores[time]
        legal = np.flatnonzero(scores != -np.inf)
        return legal[np.argsort(-scores[legal], kind="stable")].tolist()

    def _candidates(self) -> int:
        features = len(self.explainer.env.features)
        affordable = math.isqrt(2 * _MOST_CONTRIBUTIONS // (features * len(self.episode)))
        return min(max(affordable, _FEWEST_CANDIDATES), _MOST_CANDIDATES)
