"""The statistics of Agarwal et al. (2021) on plain arrays, with 95% intervals.

Each environment is a stratum of the bootstrap, and is given as an array whose last axis is its
seeds. A diverged run scores -inf, so it ranks last without a return being made up for it.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from espjax.errors import InputError

FEWEST_SEEDS = 5  # with four, even the whole range misses the median one time in eight
FEWEST_EQUAL = 13  # this many equal scores show that three quarters of all runs would have it
_FEW_SEEDS = 8  # with fewer, a bootstrap covers the truth too rarely
_QUANTILE = 0.975
_RESAMPLES = 2000
_MOST_VALUES = 2**20  # that are resampled at a time, to bound the memory


class Estimate(NamedTuple):
    """A value and its 95% interval.

    The bounds are NaN if the seeds are too few, as fewer than five always are.

    Attributes:
        value: the estimate, a number or an array.
        low: the lower bound, of the same shape.
        high: the upper bound.
    """

    value: Any
    low: Any
    high: Any


def iqm(*strata: ArrayLike) -> Any:
    """The mean of the middle half of all scores, as `scipy.stats.trim_mean(scores, 0.25)`.

    Args:
        *strata: the scores on each environment, `[..., seeds]`. Every environment weighs the same,
            whatever its number of seeds. NaN stands for a diverged run, and ranks last.

    Returns:
        The interquartile mean, `[...]`.
    """
    return _iqm(*map(_scores, strata))


def iqm_interval(*strata: ArrayLike) -> Estimate:
    """The interquartile mean with its 95% interval.

    The interval is from a bootstrap of 2,000 draws, which resamples the seeds within each stratum.
    Plain percentiles are too narrow for few seeds, so this is the expanded percentile interval,
    which is wider by as much as a t-interval is wider than a normal one. A bootstrap stays
    within the range of the scores, which is too narrow for a single stratum of under eight seeds.
    There the interval also spans Tukey and McLaughlin's t-interval for a trimmed mean.

    Scores with only two values count as successes and failures, as do scores that are all 0 or
    all 1. Their IQM follows from the success rate, which has an exact Clopper-Pearson interval.

    If every seed has some other score, nothing shows how bad a failure would be. Under eight seeds
    the bounds are then NaN, and from eight on they are that score. It takes 13 to make this point
    certain at 95% for any distribution, so until then a printed table says "all 8 equal".

    Args:
        *strata: as for `iqm`.

    Returns:
        An estimate whose fields are `[...]`.
    """
    samples = [np.sort(_scores(stratum)) for stratum in strata]  # the seeds' order must not matter
    value, seeds = _iqm(*samples), np.array([sample.shape[-1] for sample in samples])
    if seeds.min() < FEWEST_SEEDS:
        return Estimate(value, value * np.nan, value * np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        # scipy's own interval interpolates, which gives NaN beside -inf. Only its draws are used.
        draws = stats.bootstrap(
            samples,
            _iqm,
            n_resamples=_RESAMPLES,
            batch=max(1, _MOST_VALUES // sum(sample.size for sample in samples)),
            vectorized=True,
            axis=-1,
            method="percentile",
            rng=0,
        ).bootstrap_distribution
        two_valued, exact = _two_valued_interval(samples)
    freedom = (seeds - 1).sum()
    tail = stats.norm.sf(stats.t.ppf(_QUANTILE, freedom) * np.sqrt(seeds.sum() / freedom))
    drawn = np.quantile(draws, [tail, 1 - tail], axis=-1, method="inverted_cdf")
    low, high = np.where(two_valued, exact, drawn)
    if seeds.sum() < _FEW_SEEDS:
        margin = np.where(two_valued, 0, _trimmed_t_margin(samples[0]))
        low, high = np.fmin(low, value - margin), np.fmax(high, value + margin)
        low, high = np.where(low == high, np.nan, [low, high])
    return Estimate(value, low, high)


def median_interval(times: ArrayLike) -> Estimate:
    """The median time that runs take to reach a goal, with its 95% interval.

    The bounds are order statistics, so they hold for any distribution, and no time is invented
    for a censored run. With five seeds they are the whole range, which covers at least 93.75%.

    Args:
        times: `[..., seeds]`, with inf for a run that did not reach the goal.

    Returns:
        An estimate whose fields are `[...]`.
    """
    ordered = np.sort(_scores(times))
    seeds = ordered.shape[-1]
    value = np.median(ordered, axis=-1)
    if seeds < FEWEST_SEEDS:
        return Estimate(value, value * np.nan, value * np.nan)
    outside = max(0, int(stats.binom.ppf(1 - _QUANTILE, seeds, 0.5)) - 1)
    return Estimate(value, ordered[..., outside][()], ordered[..., -1 - outside][()])


def probability_of_improvement(pairs: Sequence[tuple[ArrayLike, ArrayLike]]) -> Estimate:
    """The chance that a run of the first beats a run of the second; a tie counts as a half.

    The interval is Newcombe's score interval, corrected for ties. A bootstrap would give [1, 1]
    whenever a few seeds happen not to overlap. For scores with only two values, the interval
    combines the exact intervals of the success rates. Both kinds are conservative if the
    environments differ much.

    Args:
        pairs: for each environment, the scores of both methods, `[seeds]` each.

    Returns:
        The mean over the environments, with its 95% interval.
    """
    samples = [(_scores(first), _scores(second)) for first, second in pairs]
    sizes = np.array([(len(first), len(second)) for first, second in samples])
    wins = [stats.mannwhitneyu(*pair, method="asymptotic").statistic for pair in samples]
    value = float(np.mean(wins / sizes.prod(axis=1)))
    if sizes.min() < FEWEST_SEEDS:
        return Estimate(value, np.nan, np.nan)
    levels = [np.unique(np.concatenate(pair)) for pair in samples]
    if max(map(len, levels)) <= 2:
        # The value is then the mean of the first's success rates and the second's failure rates.
        both = zip(samples, levels, strict=True)
        rates = np.array([[np.mean(a == own[-1]), np.mean(b < own[-1])] for (a, b), own in both])
        bounds = _clopper_pearson(rates, sizes)
        down, up = (np.linalg.norm(bound - rates) / rates.size for bound in bounds)
        return Estimate(value, value - down, value + up)
    # Without one extra untied score, many ties would make the interval too narrow.
    untied = [stats.tiecorrect(np.concatenate([*pair, [np.inf]])) for pair in samples]
    scale = stats.norm.ppf(_QUANTILE) ** 2 * np.array(untied) / sizes.prod(axis=1) / len(sizes) ** 2

    def excess(p: float) -> float:
        shared = (sizes.mean(axis=1) - 1) * ((1 - p) / (2 - p) + p / (1 + p))
        return (p - value) ** 2 - p * (1 - p) * np.sum(scale * (1 + shared))

    inside = np.clip(value, 1e-9, 1 - 1e-9)
    return Estimate(value, optimize.brentq(excess, 0, inside), optimize.brentq(excess, inside, 1))


def performance_profile(strata: Sequence[ArrayLike], thresholds: ArrayLike) -> Estimate:
    """The fraction of runs that score above each threshold.

    Args:
        strata: the scores on each environment, `[seeds]` each. Every environment weighs the same.
        thresholds: `[...]`.

    Returns:
        An estimate whose fields are `[...]`, with Clopper and Pearson's interval at each threshold.
    """
    samples = [np.sort(_scores(stratum)) for stratum in strata]
    below = [np.searchsorted(sample, thresholds, side="right") / len(sample) for sample in samples]
    value = 1 - np.mean(below, axis=0)
    if min(map(len, samples)) < FEWEST_SEEDS:
        return Estimate(value, value * np.nan, value * np.nan)
    return Estimate(value, *_clopper_pearson(value, _effective_trials(samples)))


def _clopper_pearson(rate: Any, trials: Any) -> np.ndarray:
    """The exact bounds on a success rate: [2, ...]."""
    wins, losses = rate * trials, (1 - rate) * trials
    low = np.where(wins > 0, special.betaincinv(wins, losses + 1, 1 - _QUANTILE), 0)
    return np.stack([low, np.where(losses > 0, special.betaincinv(wins + 1, losses, _QUANTILE), 1)])


@np.errstate(invalid="ignore")
def _trimmed_t_margin(ordered: np.ndarray) -> np.ndarray:
    """Half the width of Tukey and McLaughlin's interval, for sorted scores [..., seeds]."""
    seeds, cut = ordered.shape[-1], ordered.shape[-1] // 4
    kept = seeds - 2 * cut
    winsorized = ordered.clip(ordered[..., [cut]], ordered[..., [-1 - cut]])
    error = np.sqrt(winsorized.var(axis=-1) * seeds / (kept * (kept - 1)))
    return stats.t.ppf(_QUANTILE, kept - 1) * error


def _effective_trials(samples: Sequence[np.ndarray]) -> float:
    """The number of trials in one sample that is as precise as the mean of the strata's rates."""
    return len(samples) ** 2 / sum(1 / sample.shape[-1] for sample in samples)


def _two_valued_interval(samples: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Whether the scores have at most two values [...], and if so the IQM's bounds [2, ...]."""
    pooled = np.concatenate(samples, axis=-1)
    worst, best = pooled.min(axis=-1), pooled.max(axis=-1)
    two_valued = ((pooled == worst[..., None]) | (pooled == best[..., None])).all(axis=-1)
    binary = np.isin(pooled, (0, 1)).all(axis=-1)
    worst, best = np.where(binary, 0, worst), np.where(binary, 1, best)
    rate = np.mean([(sample == best[..., None]).mean(axis=-1) for sample in samples], axis=0)
    # The share of successes in the middle half, at each bound of the success rate.
    share = np.clip(2 * _clopper_pearson(rate, _effective_trials(samples)) - 0.5, 0, 1)
    between = np.where(share == 0, worst, (1 - share) * worst + share * best)
    return two_valued, np.where((share == 1) | (worst == best), best, between)


def _iqm(*strata: np.ndarray, axis: int = -1) -> Any:
    sizes = np.array([stratum.shape[axis] for stratum in strata])
    scores = np.ascontiguousarray(np.moveaxis(np.concatenate(strata, axis=axis), axis, -1))
    total, cut = sizes.sum(), sizes.sum() // 4
    if sizes.min() == sizes.max():
        scores.sort()  # vectorised, and several times quicker than the partition in `trim_mean`
        return scores[..., cut : total - cut].mean(axis=-1)
    # Scores are weighted so that all strata count the same, and those at the cuts count in part.
    order = scores.argsort()
    ranks = np.repeat(sizes.mean() / sizes, sizes)[order].cumsum(axis=-1)
    shares = np.diff(ranks.clip(cut, total - cut), prepend=cut)
    middle = np.where(shares > 1e-6, np.take_along_axis(scores, order, axis=-1), 0)
    return (middle * shares).sum(axis=-1) / (total - 2 * cut)


def _scores(values: ArrayLike) -> np.ndarray:
    """The values as an array, with -inf in place of a diverged run's NaN."""
    scores = np.asarray(values, dtype=float)
    if scores.ndim == 0 or scores.size == 0:
        raise InputError(f"The scores {values!r} have no seeds; give an array for each stratum.")
    return np.where(np.isnan(scores), -np.inf, scores)
