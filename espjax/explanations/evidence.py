"""Means and standard errors of measured differences, and the verdict on a belief."""

import functools
import statistics
from typing import Any

import numpy as np

CONFIRMED, RIGHT_SIGN, WRONG_SIZE, CONTRADICTED, UNRESOLVED, MEASURED = VERDICTS = (
    "confirmed",
    "right sign",
    "wrong size",
    "contradicted",
    "unresolved",
    "measured",
)
ROUNDING = 1e-6  # a difference below this share of a float32 sum is only rounding
_FALSE_VERDICTS = 0.01  # the chance that a decision gets any false verdict, under normal noise
_LOOKS = 8  # how often the rollouts so far may be judged; each time risks a false verdict
_TIMELINE_NUMBERS = 2**24  # that the timelines of one batch may hold


class Evidence:
    """Running sums of the differences between two actions. Arrays are [pairs, columns]."""

    def __init__(self, pairs: int, features: int, exact: bool) -> None:
        names = "count", "cut", "total", "squares", "largest", "level"
        self.table = np.zeros((pairs, 2 * features + 2), [(name, float) for name in names])
        self.exact = exact
        self._steps = np.zeros((pairs, 1, features), np.float32)  # the differences, step by step

    def add(
        self, rows: np.ndarray, sums: np.ndarray, peak: np.ndarray, cut: Any, level: float = 0
    ) -> None:
        """Count the sums [trials, 2, columns]. Each trial has the weight `level` in `level`."""
        difference = sums[:, 0] - sums[:, 1]
        difference[np.abs(difference) <= ROUNDING * np.abs(sums).max(axis=1)] = 0
        np.add.at(self.table["count"], rows, 1)
        np.add.at(self.table["cut"][:, 0], rows, cut)
        np.add.at(self.table["total"], rows, difference)
        np.add.at(self.table["squares"], rows, difference**2)
        np.add.at(self.table["level"], rows, level * sums.mean(axis=1))
        np.maximum.at(self.table["largest"], rows, np.maximum(np.abs(difference), peak))

    def add_steps(self, rows: np.ndarray, time: int, differences: np.ndarray) -> None:
        """Count the differences [steps, trials, features] in the steps from `time` on."""
        pairs, length, features = self._steps.shape
        end = min(time + len(differences), max(_TIMELINE_NUMBERS // (pairs * features), 1))
        if end <= time:
            return
        if end > length:  # growing by half again saves most of the copying
            self._steps = np.pad(self._steps, ((0, 0), (0, end + time // 2 - length), (0, 0)))
        order = np.argsort(rows, kind="stable")
        unique, starts = np.unique(rows[order], return_index=True)
        sums = np.add.reduceat(differences[: end - time, order], starts, axis=1, dtype=float)
        self._steps[unique, time:end] += sums.swapaxes(0, 1)

    def saved(self, row: int, swapped: bool) -> tuple[np.ndarray, np.ndarray]:
        """All that is known of one pair, for `restore`. Its two actions can be `swapped`."""
        table = self.table[row].copy()
        table["total"] *= -1 if swapped else 1
        return table, -self._steps[row] if swapped else self._steps[row]

    def restore(self, row: int, saved: tuple[np.ndarray, np.ndarray]) -> None:
        self.table[row] = saved[0]
        self.add_steps(np.array([row]), 0, saved[1][:, None])

    @property
    def timeline(self) -> np.ndarray:
        """The mean difference in each step, up to the last with any: [pairs, steps, features]."""
        length = np.flatnonzero(self._steps.any(axis=(0, 2))).max(initial=0) + 1
        return self._steps[:, :length] / self.rollouts.astype(np.float32)[:, None, None]

    @property
    def finished(self) -> np.ndarray:
        """Whether nearly all rollouts were played until no difference was left: [pairs]."""
        return self.table["cut"][:, 0] <= 0.01 * self.rollouts

    @property
    def rollouts(self) -> np.ndarray:
        return self.table["count"][:, 0].astype(int)

    @property
    def level(self) -> np.ndarray:
        """The mean of the two actions' sums."""
        return self.table["level"]

    @property
    def mean(self) -> np.ndarray:
        return self.table["total"] / self.table["count"]

    @property
    def noise(self) -> np.ndarray:
        """An unbiased estimate of the variance of `mean`."""
        count = self.table["count"]
        variance = np.maximum(self.table["squares"] / count - self.mean**2, 0)
        return variance / np.maximum(count - 1, 1)

    @property
    def error(self) -> np.ndarray:
        """The standard error of `mean`, allowing for a rare event that no rollout met.

        The event is taken to be as large as the largest difference or single step seen, or else 1.
        """
        if self.exact:
            return np.zeros(self.table.shape)
        unseen = np.where(self.table["largest"] > 0, self.table["largest"], 1) / self.table["count"]
        return np.sqrt(self.noise + unseen**2)


@functools.cache
def margin(features: int) -> float:
    """How many standard errors a verdict allows for: 3.5 with 5 features, and 4.3 with 131."""
    return statistics.NormalDist().inv_cdf(1 - _FALSE_VERDICTS / (_LOOKS * features))


def judge(belief: np.ndarray, measured: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The verdict on each belief [..., features]. It must hold across the whole error bar."""
    reach, size = margin(belief.shape[-1]) * error, np.abs(belief)
    along = np.where(belief == 0, np.abs(measured), measured * np.sign(belief))
    low, high = along - reach, along + reach
    cases = {
        CONFIRMED: (low >= size / 2) & (high <= 2 * size),
        CONTRADICTED: high <= 0,
        WRONG_SIZE: (low > 2 * size) | ((high < size / 2) & (low > -size / 2)),
        RIGHT_SIGN: (low > 0) & (size > 0),
    }
    return np.select(list(cases.values()), list(cases), UNRESOLVED)


def judge_alone(measured: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The verdict where there is no belief to check: how well each difference is known."""
    verdicts = judge(measured, measured, error)
    return np.where(verdicts == CONFIRMED, MEASURED, verdicts)


def beyond_noise(difference: np.ndarray, error: np.ndarray, features: int) -> np.ndarray:
    """The part of a difference's size that chance cannot account for."""
    return np.maximum(np.abs(difference) - margin(features) * error, 0)


def squared_means(samples: np.ndarray) -> np.ndarray:
    """An unbiased estimate of the square of each true mean, from [pairs, rollouts, ...]."""
    return samples.mean(axis=1) ** 2 - samples.var(axis=1) / max(samples.shape[1] - 1, 1)
