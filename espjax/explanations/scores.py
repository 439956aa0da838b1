"""How close beliefs are to measurements, once the noise of the rollouts is taken out."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from espjax.explanations.answers import Measurement
from espjax.explanations.evidence import ROUNDING, squared_means
from espjax.explanations.explanation import Explanation
from espjax.explanations.rollouts import Columns

_CLEAR = 3  # a variance within this many standard errors of zero may be all noise


class Ratio(NamedTuple):
    value: float  # NaN if the denominator cannot be told from zero
    error: float

    @property
    def at_least(self) -> float:
        return self.value - 2 * self.error


class Levels(NamedTuple):
    """The true GVFs of some states and actions: each [features]."""

    mean: np.ndarray
    variance: np.ndarray  # NaN if it never varies
    error: np.ndarray  # the mean squared error of the predictions, over that variance


class Scores(NamedTuple):
    """A score is NaN if noise hides it, or if the agent holds no belief to score."""

    levels: Levels
    correlations: np.ndarray  # [features], of believed with true differences
    agreement: float  # the share of MSX members with the true sign, where that is clear
    reasons: Ratio  # the relative error of the contributions
    gaps: Ratio  # and of the Q gaps
    regret: Ratio

    @property
    def gvf_mse(self) -> float:
        return known(np.mean, self.levels.error)


class Sample(NamedTuple):
    """Rollouts of k actions in some states. The first is greedy, and is paired with each other."""

    measurement: Measurement  # [pairs]
    why: Explanation  # [pairs]
    sums: Columns  # [states, rollouts, k, ...]; states 2i and 2i + 1 share their seed
    legal: np.ndarray  # [states, k], false for padding
    values: np.ndarray | None  # [pairs, 2], the agent's Q, if it is of the policy that was played

    @property
    def state(self) -> np.ndarray:
        """The state that each pair belongs to."""
        return np.nonzero(self.legal[:, 1:])[0]

    def differences(self, sums: np.ndarray) -> np.ndarray:
        """The greedy action's sums less the other's: [states, rollouts, k] to [pairs, rollouts]."""
        both = paired(sums.swapaxes(1, 2), self.legal)
        return both[:, 0] - both[:, 1]


def paired(table: np.ndarray, legal: np.ndarray) -> np.ndarray:
    """Pair the first action with each other legal one: [states, k, ...] to [pairs, 2, ...]."""
    state, other = np.nonzero(legal[:, 1:])
    return np.stack([table[state, 0], table[state, other + 1]], axis=1)


def of(sample: Sample) -> Scores:
    why, evidence, legal = sample.why, sample.measurement.evidence, sample.legal
    mean, variance = Columns.of(evidence.mean), Columns.of(evidence.noise)
    truth, noise = mean.features, variance.features
    lost = regret(sample.sums.reward[legal[:, 0]])
    gaps = unknown = Ratio(math.nan, math.nan)
    if sample.values is not None:
        gaps = relative_error(
            -np.diff(sample.values), mean.reward[:, None], variance.reward[:, None]
        )
    if why.post_hoc:
        nothing = np.full(len(why.feature_names), math.nan)
        return Scores(Levels(nothing, nothing, nothing), nothing, math.nan, unknown, gaps, lost)
    predicted = np.zeros((*legal.shape, len(why.feature_names)))
    predicted[sample.state, 0], predicted[:, 1:][legal[:, 1:]] = why.preferred_gvfs, why.other_gvfs
    clear = why.msx & (truth**2 >= 2**2 * noise)
    return Scores(
        levels(predicted, sample.sums.features, legal),
        correlations(why.delta, truth, noise),
        known(np.mean, (np.sign(why.delta) == np.sign(truth))[clear]),
        relative_error(why.contributions, why.theta * truth, why.theta**2 * noise),
        gaps,
        lost,
    )


def levels(
    predicted: np.ndarray,  # [states, k, features]
    samples: np.ndarray,  # [states, rollouts, k, features]; states 2i and 2i + 1 share their seed
    legal: np.ndarray,  # [states, k], false for padding
) -> Levels:
    """Score the predicted GVFs themselves, and not their differences.

    The noise in a long sum can dwarf its true variance. Most of it cancels between two states
    that share a seed, so the variance is estimated from such couples.
    """
    truth = samples.mean(axis=1)[legal]
    if samples.shape[1] == 1:
        variance, squared = truth.var(axis=0), np.mean((predicted[legal] - truth) ** 2, axis=0)
    else:
        errors = predicted[:, None] - samples
        variance, uncertainty = _variance(samples, legal)
        variance = np.where(variance > _CLEAR * uncertainty, variance, 0)
        squared = np.maximum(_variance(errors, legal)[0], 0) + _squared_bias(errors, legal)
    variance = np.where(variance > (ROUNDING * np.abs(truth).max(axis=0)) ** 2, variance, np.nan)
    return Levels(truth.mean(axis=0), variance, squared / variance)


def correlations(guess: np.ndarray, truth: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Pearson's correlation for each column of [pairs, features], corrected for the `noise`.

    A constant guess scores 0; a constant truth has no score.
    """

    def one(guess: np.ndarray, truth: np.ndarray, noise: np.ndarray) -> float:
        if not len(truth) or np.ptp(truth) <= ROUNDING * np.abs(truth).max():
            return math.nan
        guess, truth = guess - guess.mean(dtype=float), truth - truth.mean()
        if not _is_clear(truth**2 - noise, noise.any()):
            return math.nan
        spread = math.sqrt(np.mean(guess**2) * np.mean(truth**2 - noise))
        return float(np.clip(np.mean(guess * truth) / spread, -1, 1)) if np.ptp(guess) else 0.0

    return np.array(list(map(one, guess.T, truth.T, noise.T)))


def relative_error(guess: np.ndarray, truth: np.ndarray, noise: np.ndarray) -> Ratio:
    """The squared error of differences [pairs, parts], over that of guessing no difference."""
    errors, sizes = (np.sum(each**2 - noise, axis=-1) for each in (guess - truth, truth))
    return _ratio(errors, sizes, noisy=noise.any())


def regret(returns: np.ndarray) -> Ratio:
    """What the best action earns over the first, as a share of what it earns over the worst.

    Half of the rollouts [states, rollouts, k] rank the actions, and the others score them.
    """
    return _ratio(*losses(returns), noisy=returns.shape[1] > 1)


def losses(returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each state, what the best action earns over the first, and over the worst."""
    half, states = returns.shape[1] // 2, np.arange(len(returns))
    ranking, scoring = returns[:, : max(half, 1)].mean(axis=1), returns[:, half:].mean(axis=1)
    best, worst = (scoring[states, pick(ranking, axis=1)] for pick in (np.argmax, np.argmin))
    return best - scoring[:, 0], best - worst


def _ratio(above: np.ndarray, below: np.ndarray, noisy: Any) -> Ratio:
    """The ratio of two means over the same samples, with its standard error."""
    if not _is_clear(below, noisy):
        return Ratio(math.nan, math.nan)
    ratio = above.mean() / below.mean()
    error = np.std(above - ratio * below) / math.sqrt(len(below)) / below.mean()
    return Ratio(max(float(ratio), 0.0), float(error))


def known(statistic: Callable[[np.ndarray], np.floating], values: np.ndarray) -> float:
    """A statistic of the values that are not NaN, or NaN if there are none."""
    values = values[~np.isnan(values)]
    return float(statistic(values)) if len(values) else math.nan


def _is_clear(terms: np.ndarray, noisy: Any) -> bool:
    """Whether the mean of some terms is above zero."""
    uncertainty = terms.std() / math.sqrt(len(terms)) if noisy else 0
    return bool(len(terms) and terms.mean() > _CLEAR * uncertainty)


def _variance(samples: np.ndarray, legal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Half the squared difference between two states that share a seed, and its standard error."""
    ones, twos = slice(0, len(legal) - 1, 2), slice(1, None, 2)
    weights = legal[ones, :, None] & legal[twos, None]  # [couples, k, k]
    terms = np.zeros((len(weights), samples.shape[-1]))
    for action in range(legal.shape[1]):
        apart = samples[ones, :, action, None] - samples[twos]
        terms += np.sum(weights[:, action, :, None] * squared_means(apart), axis=1) / 2
    return terms.sum(axis=0) / weights.sum(), terms.std(axis=0) * len(terms) ** 0.5 / weights.sum()


def _squared_bias(errors: np.ndarray, legal: np.ndarray) -> np.ndarray:
    by_state = np.sum(errors * legal[:, None, :, None], axis=2) / legal.sum()
    by_couple = np.add.reduceat(
        by_state, np.arange(0, len(legal), 2)
    )  # [couples, rollouts, features]
    noise = by_couple.var(axis=1, ddof=1).sum(axis=0) / errors.shape[1]
    return np.maximum(by_couple.mean(axis=1).sum(axis=0) ** 2 - noise, 0)
