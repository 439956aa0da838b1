"""Means and standard errors of measured differences, and the verdict on a belief."""

import statistics

import numpy as np

CONFIRMED, WRONG_SIZE, CONTRADICTED, UNRESOLVED = VERDICTS = (
    "confirmed",
    "wrong size",
    "contradicted",
    "unresolved",
)
ROUNDING = 1e-6  # a difference below this share of a float32 sum is only rounding
_FALSE_VERDICTS = 0.01  # the chance that a decision gets any false verdict, under normal noise
_LOOKS = 8  # how often the rollouts so far may be judged; each time risks a false verdict


class Evidence:
    """Running sums of the differences between two actions. Arrays are [pairs, signals]."""

    def __init__(self, pairs: int, signals: int, exact: bool) -> None:
        fields = [(name, float) for name in ("count", "total", "squares", "largest", "level")]
        self.table, self.exact = np.zeros((pairs, signals), fields), exact

    def add(self, rows: np.ndarray, sums: np.ndarray, peak: np.ndarray, level: float = 0) -> None:
        """Count the sums [trials, 2, signals]. Each trial has the weight `level` in `level`."""
        difference = sums[:, 0] - sums[:, 1]
        difference[np.abs(difference) <= ROUNDING * np.abs(sums).max(axis=1)] = 0
        np.add.at(self.table["count"], rows, 1)
        np.add.at(self.table["total"], rows, difference)
        np.add.at(self.table["squares"], rows, difference**2)
        np.add.at(self.table["level"], rows, level * sums.mean(axis=1))
        np.maximum.at(self.table["largest"], rows, np.maximum(np.abs(difference), peak))

    def swapped(self) -> np.ndarray:
        """The table with the two actions the other way round."""
        table = self.table.copy()
        table["total"] *= -1
        return table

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
    }
    return np.select(list(cases.values()), list(cases), UNRESOLVED)


def beyond_noise(difference: np.ndarray, error: np.ndarray, features: int) -> np.ndarray:
    """The part of a difference's size that chance cannot account for."""
    return np.maximum(np.abs(difference) - margin(features) * error, 0)
