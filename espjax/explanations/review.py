"""Explaining the decisions of an episode: which steps, and which actions against which."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from espjax.errors import InputError
from espjax.explanations import answers, requests
from espjax.explanations.episode import Episode
from espjax.explanations.evidence import beyond_noise
from espjax.explanations.explainer import Explainer, Features
from espjax.explanations.explanation import Explanation
from espjax.explanations.ranking import Ranking
from espjax.explanations.text import quoted
from espjax.explanations.trials import Progress, silent

# If there are many actions, a page keeps only as many as give this number of contributions.
_MOST_CONTRIBUTIONS = 50_000
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 6, 16
_FEW_STEPS = 10
_STRETCHES = 50  # steps closer than this share of an episode count as one moment


class ActionPairs(NamedTuple):
    """Pairs of actions to compare, each at one step of an episode."""

    times: np.ndarray  # [pairs]
    actions: np.ndarray  # [pairs, 2, ...], preferred and other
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
        """Post hoc the gaps are measured, and those that may be all noise are left out."""
        gaps, error = np.abs(self.why.q_gap), self.why.measured_gap_error
        if not self.why.post_hoc or error is None:
            return peaks(self.times, gaps, count)
        sure = beyond_noise(gaps, error, len(self.why.feature_names)) > 0
        return [index for index in peaks(self.times, gaps * sure, count) if sure[index]]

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

    run: Any
    episode: Episode  # as `play` gives it
    features: Features = None  # a set's name or a list; by default the run's own
    rollouts: int | None = None  # as for `espjax.explain`, but 0 measures nothing
    progress: Progress = silent  # told how far the rollouts have come
    focus: int = 0  # a step at which the actions are ranked, even if the budget skips others
    # By step and pair, so that a question gets one answer however often it is asked.
    _evidence: dict[tuple, tuple] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.episode.position.state is None:
            answers.check_alone(self.explainer, np.asarray(self.episode.position.observation))
        if self.explainer.post_hoc and self.rollouts == 0:
            raise InputError("A post hoc explanation is all measurement; give it some rollouts.")

    @functools.cached_property
    def explainer(self) -> Explainer:
        return Explainer.of(self.run, self.features)

    @functools.cached_property
    def ranking(self) -> Ranking:
        stride = self.explainer.budget.stride(len(self.episode))
        tried = slice(self.focus % stride, None, stride)
        return Ranking.of(self.explainer, self.episode.position, None, self.progress, tried)

    @property
    def scores(self) -> np.ndarray:
        """How the agent ranks the actions: [steps, actions], -inf for an illegal one."""
        return self.ranking.scores

    def decisions(self, preferred: Any = None, other: Any = None) -> Decisions:
        """The answers to `questions`: their steps as `times`, and the explanations as `why`."""
        return self.answers(self.questions(preferred, other))

    def questions(self, preferred: Any = None, other: Any = None) -> ActionPairs:
        """A pair of actions for each step at which both are legal. Defaults are `explain`'s."""
        env = self.explainer.env
        asked = requests.read_pairs(env, preferred, other, ())
        return self._possible(np.repeat(asked, len(self.episode), axis=0))

    def against_worst(self) -> ActionPairs:
        """The agent's choice and the worst legal action of each step, as in the ESP paper."""
        orders = map(self.ranking.order, range(len(self.episode)))
        ends = np.array([(order[0], order[-1]) for order in orders])
        return self._possible(self.ranking.actions[np.arange(len(ends))[:, None], ends])

    def offers(self, including: ActionPairs) -> list[list[Any]]:
        """The actions that a page offers at each step, the agent's choice first.

        If there are very many, a step keeps those that `including` compares, the one played, the
        worst, and then the best.
        """
        wanted = dict(zip(including.times.tolist(), including.actions.tolist(), strict=True))
        offers, most = [], self._candidates()
        for time, actions in enumerate(self.ranking.actions):
            order, asked = actions[self.ranking.order(time)].tolist(), wanted.get(time, [])
            if not self.explainer.env.spec.discrete:  # the agent's own, then more, then less
                order = actions[self.scores[time] != -np.inf].tolist()
                offers.append(order + [action for action in asked if action not in order])
                continue
            played = [] if self.episode.action is None else [self.episode.action[time]]
            kept = set(list(dict.fromkeys([*asked, *played, order[-1], *order]))[:most])
            offers.append([action for action in order if action in kept])
        return offers

    def pairs(self, including: ActionPairs) -> ActionPairs:
        """Every two of the actions that `offers` gives for each step."""
        offers = enumerate(self.offers(including))
        rows = [(time, pair) for time, each in offers for pair in itertools.combinations(each, 2)]
        times, actions = zip(*rows, strict=True)
        return self._pairs(np.array(times), np.array(actions, including.actions.dtype))[0]

    def answers(self, questions: ActionPairs) -> Decisions:
        """Explain each pair. A pair that was measured before keeps its measurement."""
        (times, actions, _), envs = questions, self.episode.at(questions.times)
        if envs.state is None or self.rollouts == 0:
            why = answers.believed(self.explainer, envs.observation, actions, envs.mask)
            return Decisions(times, why)
        measurement = answers.Measurement(self.explainer, envs, actions)
        evidence = measurement.evidence
        keys = [
            (t, one.tobytes(), two.tobytes()) for t, (one, two) in zip(times, actions, strict=True)
        ]
        for row, key in enumerate(keys):
            if key in self._evidence:
                evidence.restore(row, self._evidence[key])
        alone = len(self.episode) <= _FEW_STEPS
        why = measurement.settle(times, self.rollouts, alone, self.progress)
        for row, (time, one, two) in enumerate(keys):
            self._evidence[time, one, two] = evidence.saved(row, swapped=False)
            self._evidence[time, two, one] = evidence.saved(row, swapped=True)
        return Decisions(times, why)

    def answer(self, questions: ActionPairs, index: int) -> Explanation:
        """Explain one of the pairs, and for a continuous action its `opposite` too."""
        pair = questions.take([index])
        why = self.answers(pair).why[0]
        if self.explainer.env.spec.discrete:
            return why
        opposite = pair._replace(actions=self.ranking.opposites(pair.times, pair.actions))
        return dataclasses.replace(why, opposite=self.answers(opposite).why[0])

    def _possible(self, asked: np.ndarray) -> ActionPairs:
        pairs, possible = self._pairs(np.arange(len(asked)), asked)
        if not possible.any():
            env, given = self.explainer.env, asked[0].ravel()
            names = [env.action_name(a) for a in np.unique(given[given >= 0]) if env.spec.discrete]
            needs = f" in which {quoted(names)} would be legal" if names else ""
            raise InputError(f"The agent never had a choice{needs}; try other actions or states.")
        return pairs.take(possible)

    def _pairs(self, times: np.ndarray, asked: np.ndarray) -> tuple[ActionPairs, np.ndarray]:
        """The pairs with their defaults filled in, and which of them can be compared."""
        actions, legal, gaps = self.ranking.at(times).pairs(asked)
        differ = (actions[:, 0] != actions[:, 1]).reshape(len(times), -1).any(axis=1)
        return ActionPairs(times, actions, gaps), legal.all(axis=1) & differ

    def _candidates(self) -> int:
        features = len(self.explainer.env.features)
        affordable = math.isqrt(2 * _MOST_CONTRIBUTIONS // (features * len(self.episode)))
        return min(max(affordable, _FEWEST_CANDIDATES), _MOST_CANDIDATES)
