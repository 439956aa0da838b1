"""Explaining the decisions of an episode: which steps, and which actions against which.

Args:
    preferred: an action's number or name.
    other: likewise.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from espjax.errors import InputError
from espjax.explanations import answers, preferences, requests
from espjax.explanations.episode import Episode
from espjax.explanations.explanation import Explanation
from espjax.explanations.measuring import Progress, silent
from espjax.explanations.subject import Features, Subject

# Where actions are many, each step keeps as many as this number of contributions allows.
_MOST_CONTRIBUTIONS = 50_000
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 6, 16
_STRETCHES = 50  # steps closer than this share of an episode count as one moment


class Questions(NamedTuple):
    """Why one action and not another, at steps of an episode."""

    times: np.ndarray  # [questions]
    actions: np.ndarray  # [questions, 2], preferred and other
    gaps: np.ndarray  # [questions], by how much the agent prefers the first

    def take(self, index: Any) -> "Questions":
        return Questions(*(array[index] for array in self))

    def widest(self, count: int = 5) -> list[int]:
        return peaks(self.times, np.abs(self.gaps), count)


class Comparisons(NamedTuple):
    """Explanations, and the step of the episode that each is about."""

    times: np.ndarray  # [comparisons]
    why: Explanation  # [comparisons]

    def take(self, index: Any) -> "Comparisons":
        return Comparisons(self.times[index], self.why[index])

    def widest(self, count: int = 5) -> list[int]:
        return peaks(self.times, np.abs(self.why.q_gap), count)

    def most_doubtful(self, count: int = 5) -> list[int]:
        doubt = self.why.doubt
        return [index for index in peaks(self.times, doubt, count) if doubt[index] > 0]


def peaks(times: np.ndarray, sizes: np.ndarray, count: int) -> list[int]:
    """Which sizes are the largest, largest first. Neighbours of a larger one are passed over."""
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
    """An agent, looking back on an episode. Answers are measured wherever its states are known."""

    run: Any  # with discrete actions
    episode: Episode  # as `play` gives it
    features: Features = None  # a set's name or a list; by default the run's own
    rollouts: int = answers.ROLLOUTS  # the most for each action of a decision; 0 measures nothing
    progress: Progress = silent  # told how far the rollouts have come
    # By step and pair, so that a question gets one answer however often it is asked.
    _evidence: dict[tuple, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.episode.position.state is None:
            answers.check_alone(self.subject, np.asarray(self.episode.position.observation))
        if self.subject.post_hoc and not self.rollouts:
            raise InputError("A post hoc explanation is all measurement; give it some rollouts.")

    @functools.cached_property
    def subject(self) -> Subject:
        return Subject.of(self.run, self.features)

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """How the agent ranks the actions: [steps, actions], -inf for an illegal one."""
        return preferences.scores(self.subject, self.episode.position)

    def decisions(self, preferred: Any = None, other: Any = None) -> Comparisons:
        """The answers to `questions`: their steps as `times`, and the explanations as `why`."""
        return self.answers(self.questions(preferred, other))

    def questions(self, preferred: Any = None, other: Any = None) -> Questions:
        """One for each step at which it can be asked.

        By default it is the paper's, of the best action with the worst legal one. An action that
        is given alone is compared with the best of the others.
        """
        env, legal = self.subject.env, self.scores != -np.inf
        roles = {"preferred": preferred, "other": other}
        asked = np.stack([requests.read_actions(env, *role, ()) for role in roles.items()], -1)
        requests.refuse_repeats(env, asked)
        given = asked[asked != requests.DEFAULT].tolist()
        possible = (legal.sum(axis=1) > 1) & legal[:, given].all(axis=1)
        if not (times := np.flatnonzero(possible)).size:
            names = " and ".join(f'"{env.action_name(action)}"' for action in given)
            needs = f" in which {names} would be legal" if given else ""
            raise InputError(f"The agent never had a choice{needs}; try other actions or states.")

        def pair(ranking: list[int]) -> list[int]:
            if not given:
                return [ranking[0], ranking[-1]]
            best = next((action for action in ranking if action not in given), ranking[0])
            return [best if action == requests.DEFAULT else action for action in asked[0].tolist()]

        return self._questions([(time, *pair(self._ranking(time))) for time in times.tolist()])

    def pairs(self, including: Questions) -> Questions:
        """Every two legal actions of every step, the better one first.

        Of very many actions it takes those `including` compares, the one played, the worst, and
        then the best.

        Args:
            including: questions that must be among them.
        """
        wanted = dict(zip(including.times.tolist(), including.actions.tolist(), strict=True))
        rows, most = [], self._candidates()
        for time in range(len(self.episode)):
            ranking = self._ranking(time)
            played = [] if self.episode.action is None else [self.episode.action[time]]
            in_order = *wanted.get(time, ()), *played, ranking[-1], *ranking
            kept = set(list(dict.fromkeys(in_order))[:most])
            actions = [action for action in ranking if action in kept]
            rows += [(time, *pair) for pair in itertools.combinations(actions, 2)]
        return self._questions(rows)

    def answers(self, questions: Questions) -> Comparisons:
        (times, actions, _), envs = questions, self.episode.at(questions.times)
        if envs.state is None or not self.rollouts:
            why = answers.believed(self.subject, envs.observation, actions, envs.mask)
            return Comparisons(times, why)
        comparison = answers.Comparison(self.subject, envs, actions)
        table = comparison.evidence.table
        keys = list(zip(times.tolist(), *actions.T.tolist(), strict=True))
        for row, key in enumerate(keys):
            if key in self._evidence:
                table[row] = self._evidence[key]
        why = comparison.settle(times, self.rollouts, len(self.episode) == 1, self.progress)
        swapped = comparison.evidence.swapped()
        for row, (time, one, two) in enumerate(keys):
            self._evidence[time, one, two], self._evidence[time, two, one] = (
                table[row],
                swapped[row],
            )
        return Comparisons(times, why)

    def _questions(self, rows: list[tuple]) -> Questions:
        table = np.array(rows, np.int32)
        scores = self.scores[table[:, :1], table[:, 1:]]
        return Questions(table[:, 0], table[:, 1:], scores[:, 0] - scores[:, 1])

    def _ranking(self, time: int) -> list[int]:
        """The legal actions, best first."""
        scores = self.scores[time]
        legal = np.flatnonzero(scores != -np.inf)
        return legal[np.argsort(-scores[legal], kind="stable")].tolist()

    def _candidates(self) -> int:
        features = len(self.subject.env.features)
        affordable = math.isqrt(2 * _MOST_CONTRIBUTIONS // (features * len(self.episode)))
        return min(max(affordable, _FEWEST_CANDIDATES), _MOST_CANDIDATES)
