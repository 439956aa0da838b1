"""What one unit of each feature is worth, according to the rewards."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from espjax.explanations.episode import Purpose, survey
from espjax.explanations.explainer import Explainer, once
from espjax.explanations.ranking import candidates
from espjax.explanations.rollouts import take
from espjax.explanations.trials import Trials
from espjax.types import FeatureSpec

_EXACT = 1e-3  # a fit is exact if its residual is below this share of the rewards
_COLLINEAR = 1e-4  # a combination of features that varies less than this counts as constant
_MOSTLY = 0.8  # a weight is exact if it fits this share of the steps on which its feature occurs
_FEWEST_STEPS = 5  # that it must fit, since any weight can be made to fit one
_WELL_KNOWN = 0.25  # the largest error of a weight that is known well, as a share of it
_SURE = 3  # errors by which the rewards must miss a declaration to contradict it
_ROBUST_ITERATIONS = 30
_RETURNS_RIDGE = 0.03
_FITTED_STATES = 256


class RewardWeights(NamedTuple):
    """A regression of single steps' rewards on their features. Arrays are [features]."""

    weights: np.ndarray
    errors: np.ndarray  # how far each weight may be off; infinite if the steps do not tell
    constant: float  # the reward that every step earns besides
    residuals: np.ndarray  # [steps of the survey], the rewards that the fit leaves out
    groups: tuple[tuple[int, ...], ...]  # features whose weights cannot be told apart
    contradicted: np.ndarray  # true where the rewards contradict a declared weight or sign
    transfers: np.ndarray  # true where the weight also holds for the feature's discounted sum

    @property
    def exact(self) -> bool:
        """Whether a difference in return is exactly the GVFs' differences times the weights."""
        return not self.residuals.any() and bool(self.transfers.all())

    @property
    def well_known(self) -> np.ndarray:
        return self.errors <= _WELL_KNOWN * np.abs(self.weights)

    @property
    def known(self) -> np.ndarray:
        """The weights that an agent should give its GVFs, and NaN where those are not known."""
        return np.where(self.well_known & self.transfers, self.weights, np.nan)

    @property
    def usable(self) -> np.ndarray:
        """The weights by which to split an undiscounted return. One that is in doubt is NaN."""
        grouped = np.isin(np.arange(len(self.weights)), sum(self.groups, ()))
        return np.where(self.well_known | grouped, self.weights, np.nan)


class FeatureRanges(NamedTuple):
    """What the survey shows of each feature's values. Arrays are [features]."""

    low: np.ndarray  # the lowest in one step
    high: np.ndarray
    is_event: np.ndarray  # it is either 0 or one other value
    is_ending: np.ndarray  # it occurs only as an episode terminates, with one or two values


@once
def feature_ranges(explainer: Explainer) -> FeatureRanges:
    steps = survey(explainer)
    values = np.ascontiguousarray(steps.signals[:, :-1].T)
    low, high = values.min(axis=1), values.max(axis=1)
    size = np.where(high > 0, high, low)
    is_event = ((values == 0) | (values == size[:, None])).all(axis=1) & (size != 0)
    is_ending = ((values == 0) | (values == low[:, None]) | (values == high[:, None])).all(axis=1)
    is_ending &= (size != 0) & ~values[:, ~steps.terminated].any(axis=1)
    return FeatureRanges(low, high, is_event, is_ending)


@once
def reward_weights(explainer: Explainer) -> RewardWeights:
    """Fit the weights. Declared weights and signs are kept, unless the rewards contradict them."""
    steps, features = survey(explainer), explainer.env.features
    signals = np.where(np.isfinite(steps.signals).all(), steps.signals, 0).astype(float)
    inputs, rewards = np.column_stack([signals[:, :-1], np.ones(len(signals))]), signals[:, -1]
    fitted, errors, residuals = _regression(inputs, rewards)
    weights, constant = fitted[:-1], fitted[-1] if abs(fitted[-1]) > errors[-1] else 0.0
    inputs, errors = inputs[:, :-1], errors[:-1]
    # A constant reward gives an ending a worth of its own, which no single step shows.
    length_matters = bool(constant and steps.terminated.any())

    low, high = _bounds(features)
    missed = np.abs(weights - np.clip(weights, low, high))
    contradicted = missed > _SURE * errors + 10 * _EXACT * np.abs(weights)
    if length_matters:
        contradicted &= ~(feature_ranges(explainer).is_ending & (low == high))
    for group in map(list, _groups(inputs)):
        # Collinear features can share their worth in many ways, and declarations choose one.
        worth, members = inputs[:, group] @ weights[group], [features[i] for i in group]
        shared = _least_squares(inputs[:, group], worth, members, weights[group], _COLLINEAR)
        allowed = _SURE * np.linalg.norm(residuals) + _EXACT * np.linalg.norm(worth)
        fits = np.linalg.norm(inputs[:, group] @ shared - worth) <= allowed
        weights[group], errors[group] = shared if fits else weights[group], errors[group].min()
        contradicted[group] = (np.isfinite(low) | np.isfinite(high))[group] & ~fits
    weights = np.where(contradicted, weights, np.clip(weights, low, high))

    like_reward = [
        discount == explainer.reward_discount and not feature.decay
        for feature, discount in zip(features, explainer.discounts, strict=True)
    ]
    transfers = (like_reward | (weights == 0)) & (not length_matters)
    groups = _groups(inputs * (contradicted | (low < high)))
    errors[list(sum(groups, ()))] = np.inf
    return RewardWeights(weights, errors, constant, residuals, groups, contradicted, transfers)


@once
def post_hoc_weights(explainer: Explainer) -> tuple[np.ndarray, bool]:
    """The weights of a linear combiner, and whether some had to be fitted to measured returns."""
    found, steps = reward_weights(explainer), survey(explainer)
    is_open = np.isnan(found.known) & steps.signals[:, :-1].any(axis=0)
    if found.exact or not is_open.any():
        return found.weights, False
    features = [
        FeatureSpec(feature.name) if found.contradicted[i] else feature.spec
        for i, feature in enumerate(explainer.env.features)
    ]
    for i in np.flatnonzero(~is_open):
        features[i] = dataclasses.replace(features[i], weight=found.weights[i])
    random = np.random.default_rng(0)
    envs = take(
        steps.envs,
        random.integers(len(steps.done), size=explainer.budget.scaled(_FITTED_STATES, 32)),
    )
    actions, _ = candidates(explainer, envs, random)
    sums = Trials(explainer, envs, actions, np.arange(len(actions)), Purpose.FIT).rough_sums()
    both = np.dstack([sums.features, sums.reward])
    gaps = (both[:, :1] - both[:, 1:]).reshape(-1, both.shape[-1])
    gaps = gaps[np.isfinite(gaps).all(axis=1)]
    return _least_squares(gaps[:, :-1], gaps[:, -1], features, found.weights, _RETURNS_RIDGE), True


def _regression(inputs: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, ...]:
    """The weights, their errors and the residuals.

    A part of the reward that no feature names would bias every least-squares weight. So an inexact
    fit minimises absolute errors instead, and stays exact on the steps that lack that part.
    """
    used = _adds_something(inputs)
    sizes, tolerance = _rms(inputs[:, used]), _EXACT * _rms(rewards)
    scaled, trust = inputs[:, used] / sizes, np.ones(len(rewards))
    for _ in range(_ROBUST_ITERATIONS):
        weighted = scaled.T * trust
        fit = np.linalg.solve(weighted @ scaled, weighted @ rewards)
        residuals = rewards - scaled @ fit
        if _rms(residuals) <= tolerance:
            residuals[:] = 0
            break
        trust = 1 / np.maximum(np.abs(residuals), _EXACT * tolerance)
    residuals[np.abs(residuals) <= tolerance] = 0

    # What is left out on a feature's own steps could all belong to its weight.
    occurs, wrong = scaled != 0, residuals != 0
    doubt = np.sqrt(residuals**2 @ scaled**2 / np.sum(scaled**2, axis=0) * occurs.mean(axis=0))
    doubt += _rms(residuals) * np.sqrt(np.diag(np.linalg.inv(scaled.T @ scaled)))
    # A step on which a plainly inexact feature occurs says nothing against the other weights.
    is_inexact = occurs[wrong].sum(axis=0) > occurs.sum(axis=0) / 2
    fitting, failing = (
        occurs[~wrong].sum(axis=0),
        occurs[wrong & ~occurs[:, is_inexact].any(axis=1)].sum(axis=0),
    )
    is_exact = ~is_inexact & (fitting >= _MOSTLY * (fitting + failing))
    is_exact &= (fitting >= _FEWEST_STEPS) | ~wrong.any()
    weights, errors = np.zeros(len(used)), np.full(len(used), np.inf)
    weights[used] = np.where(np.abs(fit) > tolerance / 10, fit, 0) / sizes
    errors[used] = np.where(is_exact, 0, doubt) / sizes
    return weights, errors, residuals


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(values**2, axis=0))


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


def _adds_something(inputs: np.ndarray) -> np.ndarray:
    """False for a column that is a combination of earlier ones, which then take its weight."""
    # The small R of a QR decomposition has the same inner products as the tall inputs.
    columns = np.asarray(np.linalg.qr(inputs, "r")).T
    basis, adds = np.zeros((columns.shape[1], 0)), np.zeros(len(columns), bool)
    for index, column in enumerate(columns):
        rest = column - basis @ (basis.T @ column)
        adds[index] = np.linalg.norm(rest) > _COLLINEAR * np.linalg.norm(column)
        if adds[index]:
            basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
    return adds


def _groups(inputs: np.ndarray) -> tuple[tuple[int, ...], ...]:
    """The sets of collinear columns."""
    sizes = np.linalg.norm(inputs, axis=0)
    scaled = inputs / np.where(sizes > 0, sizes, 1)
    variances, directions = np.linalg.eigh(scaled.T @ scaled)
    flat = directions[:, variances < _COLLINEAR**2]
    tied = (np.abs(flat @ flat.T) > 1e-3) | np.eye(len(sizes), dtype=bool)
    tied = np.linalg.matrix_power(tied, len(sizes))
    return tuple(sorted({tuple(np.flatnonzero(row).tolist()) for row in tied if row.sum() > 1}))
