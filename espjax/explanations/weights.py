"""What one unit of each feature is worth, as the rewards tell it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from espjax.explanations.episode import Purpose, survey
from espjax.explanations.explainer import Explainer, once
from espjax.explanations.ranking import candidates, own_scores
from espjax.explanations.rollouts import take
from espjax.explanations.trials import Trials
from espjax.types import FeatureSpec

_EXACT = 1e-3  # a fit is exact if its residual is below this share of the rewards
_COLLINEAR = 1e-4  # a combination of features that varies less than this counts as constant
_RETURNS_RIDGE = 0.03
_FITTED_STATES, _FITTED_ROLLOUTS = 256, 8


class RewardWeights(NamedTuple):
    """A regression of single steps' rewards on their features."""

    weights: np.ndarray  # [features]
    exact: bool  # whether a difference in return is exactly the GVFs' differences times these
    groups: tuple[tuple[int, ...], ...]  # features whose weights cannot be told apart
    seen: np.ndarray  # [features], false for one that never occurred

    @property
    def known(self) -> np.ndarray:
        """The weights that are beyond doubt, and NaN for the others."""
        alone = ~np.isin(np.arange(len(self.weights)), sum(self.groups, ()))
        return np.where(self.exact & self.seen & alone, self.weights, np.nan)


@once
def reward_weights(explainer: Explainer) -> RewardWeights:
    """Fit the weights. Declared weights and signs are kept, unless the rewards disprove them."""
    visits, features = survey(explainer), explainer.env.features
    if not np.isfinite(visits.signals).all():
        return RewardWeights(np.zeros(len(features)), False, (), np.zeros(len(features), bool))
    # The columns are the features, a constant and the reward. Least squares on the small R of
    # their QR decomposition gives the same answers as on all the steps.
    steps = np.asarray(np.linalg.qr(np.insert(visits.signals.astype(float), -1, 1, axis=1), "r"))
    rewards, seen = steps[:, -1], np.abs(visits.signals[:, :-1]).max(axis=0) > 0
    undeclared = [FeatureSpec(feature.name) for feature in features]

    def fit(declared: Sequence[FeatureSpec], constant: bool) -> RewardWeights:
        columns = [*declared, *[FeatureSpec("constant")] * constant]
        inputs = steps[:, : len(columns)]
        needed = inputs * _adds_something(inputs, columns)
        weights = _least_squares(needed, rewards, columns, np.zeros(len(columns)), _COLLINEAR)
        allowed = _EXACT * np.linalg.norm(rewards)
        # A constant reward counts where actions change how long the episode lasts.
        exact = np.linalg.norm(inputs @ weights - rewards) < allowed
        exact &= not (constant and visits.terminates)
        weights[np.abs(weights) * np.linalg.norm(inputs, axis=0) < _EXACT * allowed] = 0
        groups = _groups(inputs * [column.weight is None for column in columns], len(features))
        return RewardWeights(weights[: len(features)], bool(exact), groups, seen)

    fits = (fit(*case) for case in itertools.product((features, undeclared), (False, True)))
    found = next((each for each in fits if each.exact), None) or fit(features, True)
    like_reward = [
        discount == explainer.reward_discount and not feature.decay
        for feature, discount in zip(features, explainer.discounts, strict=True)
    ]
    return found._replace(exact=found.exact and all(like_reward | (found.weights == 0)))


@once
def post_hoc_weights(explainer: Explainer) -> tuple[np.ndarray, bool]:
    """The weights of a linear combiner, and whether they had to be fitted to measured returns.

    Only the part of the returns that the rewards' weights leave out is fitted.
    Declared weights and signs always hold.
    """
    features, found = explainer.env.features, reward_weights(explainer)
    weights = np.clip(found.weights, *_bounds(features))
    if found.exact and np.array_equal(weights, found.weights):
        return weights, False
    envs = survey(explainer).envs
    envs = take(envs, slice(None, None, len(envs.observation) // _FITTED_STATES))
    actions, _ = candidates(own_scores(explainer, envs), np.random.default_rng(0))
    trials = Trials(explainer, envs, actions, np.arange(len(actions)), Purpose.FIT)
    sums = trials.samples(_FITTED_ROLLOUTS, whole=False)[0].mean(axis=1)
    gaps = (sums[:, :1] - sums[:, 1:]).reshape(-1, sums.shape[-1])
    gaps = gaps[np.isfinite(gaps).all(axis=1)]
    return _least_squares(gaps[:, :-1], gaps[:, -1], features, weights, _RETURNS_RIDGE), True


def _bounds(features: Sequence[FeatureSpec]) -> tuple[np.ndarray, np.ndarray]:
    def bounds(feature: FeatureSpec) -> tuple[float, float]:
        if feature.weight is not None:
            return feature.weight, feature.weight
        return 0 if feature.sign > 0 else -np.inf, 0 if feature.sign < 0 else np.inf

    low, high = np.array(list(map(bounds, features)), float).T
    return low, high


def _least_squares(
    inputs: np.ndarray,  # [samples, features]
    targets: np.ndarray,  # [samples]
    features: Sequence[FeatureSpec],
    prior: np.ndarray,  # [features], the weights to keep where the samples do not decide
    ridge: float,
) -> np.ndarray:
    low, high = _bounds(features)
    weights, sizes = np.clip(prior, low, high), np.linalg.norm(inputs, axis=0)
    free = (low < high) & (sizes > 0)
    system = np.vstack([inputs[:, free] / sizes[free], ridge * np.eye(free.sum())])
    wanted = np.pad(targets - inputs @ weights, (0, free.sum()))
    lowest, highest = ((bound - weights)[free] * sizes[free] for bound in (low, high))
    change = np.linalg.lstsq(system, wanted)[0]
    if ((change < lowest) | (change > highest)).any():
        from scipy.optimize import lsq_linear  # slow to import

        change = lsq_linear(system, wanted, (lowest, highest), method="bvls").x
    weights[free] += change / sizes[free]
    return np.clip(weights, low, high)


def _adds_something(inputs: np.ndarray, features: Sequence[FeatureSpec]) -> np.ndarray:
    """False for a column that is a combination of earlier ones, which then take its weight."""
    basis, adds = np.zeros((len(inputs), 0)), np.ones(len(features), bool)
    for index, (column, feature) in enumerate(zip(inputs.T, features, strict=True)):
        rest = column - basis @ (basis.T @ column)
        if feature.weight is None:
            adds[index] = np.linalg.norm(rest) > _COLLINEAR * np.linalg.norm(column)
            if adds[index] and not feature.sign:
                basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
    return adds


def _groups(inputs: np.ndarray, features: int) -> tuple[tuple[int, ...], ...]:
    """The sets of collinear columns."""
    sizes = np.linalg.norm(inputs, axis=0)
    scaled = inputs / np.where(sizes > 0, sizes, 1)
    variances, directions = np.linalg.eigh(scaled.T @ scaled)
    flat = directions[:, variances < _COLLINEAR**2]
    tied = (np.abs(flat @ flat.T) > 1e-3) | np.eye(len(sizes), dtype=bool)
    tied = np.linalg.matrix_power(tied, len(sizes))[:features, :features]
    return tuple(sorted({tuple(np.flatnonzero(row).tolist()) for row in tied if row.sum() > 1}))
