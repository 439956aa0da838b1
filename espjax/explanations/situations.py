"""A few states that stand out, each with the two actions that are worth comparing there."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from espjax.envs import EnvBatch
from espjax.explanations.episode import Episode, Purpose, entries, observed
from espjax.explanations.evidence import ROUNDING
from espjax.explanations.explainer import Explainer, Features, Trained
from espjax.explanations.review import ActionPairs, Review
from espjax.explanations.rollouts import take
from espjax.explanations.text import Section
from espjax.explanations.trials import Progress, Trials, first_alike
from espjax.types import PyTree

MOST_TRIED = 256  # states in which actions are played out, to find those that stand out
_SHORTLISTED, _SHOWN = 24, 5
_APART = 0.5  # states are unlike if their entries differ by this many standard deviations


@dataclasses.dataclass(frozen=True)
class Situation:
    """A state, and two actions in it. `explain` takes all but the last two fields."""

    observation: np.ndarray  # [*observation_shape]
    state: PyTree = dataclasses.field(repr=False)  # the environment's
    carry: PyTree = dataclasses.field(repr=False)  # a recurrent agent's memory
    preferred: Any  # the agent's action: a number, or a list if it is continuous
    other: Any  # the one that it is compared with
    gap: float  # how much more discounted return the first was measured to earn
    sentence: str  # the explanation in words


class Situations(NamedTuple):
    """Some situations, and what a page needs in order to question them."""

    each: tuple[Situation, ...]
    review: Review
    questions: ActionPairs
    matter: bool  # false if the choice changed the return in none of the states that were tried

    @classmethod
    def of(
        cls,
        run: Trained,
        features: Features,
        envs: EnvBatch,
        actions: np.ndarray,
        size: Callable[[np.ndarray], np.ndarray],
        progress: Progress,
    ) -> "Situations":
        """Find the unlike states in which the first action stands out most from the best other.

        Args:
            actions: [states, k, ...]. One that equals the first is only padding.
            size: from the measured gaps [states] to how much each stands out. Of equal sizes, the
                earlier state wins.
        """
        explainer = Explainer.of(run, features)
        # A rough look at all states leaves a few, and those get a closer one with fresh noise.
        for seed, most in enumerate((_SHORTLISTED, _SHOWN)):
            seeds = seed * MOST_TRIED + np.arange(len(actions))
            trials = Trials(explainer, envs, actions, seeds, Purpose.RANK, progress=progress)
            sums, rows = trials.rough_sums(), np.arange(len(actions))
            is_other = (actions != actions[:, :1]).reshape(*sums.reward.shape, -1).any(axis=-1)
            other = np.where(is_other, sums.reward, -np.inf).argmax(axis=1)
            both = np.array([sums.reward, sums.episode_reward])
            gaps = both[:, :, 0] - both[:, rows, other]
            gaps[np.abs(gaps) <= ROUNDING * np.abs(both).max(axis=-1)] = 0
            # A gap counts as far as it is there both with the time limit and without it.
            sizes = size(np.clip(0, gaps.min(axis=0), gaps.max(axis=0)))
            chosen = unlike(envs, sizes, most, _APART * _SHOWN / most)
            if matter := bool((sizes > 0).any()):
                chosen = chosen[sizes[chosen] > 0]
            pairs = np.stack([actions[:, 0], actions[rows, other]], axis=1)[chosen]
            envs, actions = take((envs, actions), chosen)
        review = Review(run, Episode(envs), features, progress=progress)
        questions = ActionPairs(np.arange(len(chosen)), pairs, sizes[chosen])
        each = []
        for row, why in enumerate(review.answers(questions).why):
            gap = float(np.asarray(why.measured_gap))
            observation, state, carry, _ = take(envs, row)
            preferred, other = (pairs[row] + explainer.env.first_action).tolist()
            each.append(Situation(observation, state, carry, preferred, other, gap, why.sentence))
        return cls(tuple(each), review, questions, matter)

    def section(self, title: str, text: str, roles: tuple[str, str]) -> Section:
        """A row for each situation. `roles` heads the columns of the two actions."""
        env, (_, why) = self.review.explainer.env, self.review.answers(self.questions)
        rows = [
            [f"state {index + 1}", *one.table.actions, str(one.table.measured_gap)]
            for index, one in enumerate(why)
        ]
        values = (observed(env, self.review.episode.at(index)) for index in range(len(why)))
        details = [", ".join(map(" ".join, named.items())) for named in values]
        if not self.matter:
            text = "In no state that was tried did this choice cost anything within an episode."
        return Section(title, text, ("", *roles, "gap in return"), rows, details=details)


def distinct(envs: EnvBatch, random: np.random.Generator) -> np.ndarray:
    """The rows of a batch in random order, without those that repeat an observation."""
    return random.permutation(np.unique(first_alike(envs.observation)))


def unlike(envs: EnvBatch, sizes: np.ndarray, count: int, apart: float) -> np.ndarray:
    """The rows with the largest sizes, skipping any that resembles one with a larger size."""
    seen = entries(envs.observation)
    seen = seen[:, np.ptp(seen, axis=0) > 0]
    seen = seen / seen.std(axis=0)
    chosen: list[int] = []
    for row in np.argsort(-sizes, kind="stable"):
        if (np.sum((seen[chosen] - seen[row]) ** 2, axis=1) > apart**2 * seen.shape[1]).all():
            chosen.append(row)
        if len(chosen) == count:
            break
    return np.array(chosen)
