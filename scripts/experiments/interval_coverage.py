"""How often the 95% intervals hold the true value. Writes results/coverage.md.

python scripts/experiments/interval_coverage.py
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from espjax import analysis

TRIALS, BATCH, POPULATION = 2000, 100, 1_000_000
RATES = np.arange(1, 200) / 200
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "uniform": lambda rng, size: rng.random(size),
    "skewed (lognormal)": lambda rng, size: -rng.lognormal(size=size),
    "heavy tails (t, 2 degrees)": lambda rng, size: rng.standard_t(2, size),
    "two modes, 50% solve": lambda rng, size: rng.normal(10 * (rng.random(size) < 0.5)),
    "two modes, 70% solve": lambda rng, size: rng.normal(10 * (rng.random(size) < 0.7)),
    "half at a ceiling": lambda rng, size: np.minimum(rng.normal(size=size), 0),
    "70% at a ceiling": lambda rng, size: np.minimum(rng.random(size), 0.3),
    "10% diverge": lambda rng, size: np.where(rng.random(size) < 0.1, -np.inf, rng.random(size)),
}


def covered(truth, low, high):
    """Of the intervals that are given."""
    return 100 * np.mean(((low <= truth) & (truth <= high))[~np.isnan(low)])


def iqm_coverage(rng, draws, seeds):
    truth = stats.trim_mean(np.concatenate([draw(rng, POPULATION) for draw in draws]), 0.25)
    batches = ([draw(rng, (BATCH, seeds)) for draw in draws] for _ in range(TRIALS // BATCH))
    return np.mean([covered(truth, *analysis.iqm_interval(*strata)[1:]) for strata in batches])


def improvement_coverage(rng, draw, seeds):
    """Against a method that takes the better of two tries."""

    def pair(size):
        return draw(rng, (2, size)).max(axis=0), draw(rng, size)

    first, second = pair(POPULATION)
    truth = np.mean((first > second) + 0.5 * (first == second))
    estimates = [analysis.probability_of_improvement([pair(seeds)]) for _ in range(TRIALS // 2)]
    return covered(truth, *np.transpose(estimates)[1:])


def profile_coverage(rng, draw, seeds):
    population = draw(rng, POPULATION)
    thresholds = np.quantile(population, [0.2, 0.35], method="inverted_cdf")
    truth = (population[:, None] > thresholds).mean(axis=0)
    samples = draw(rng, (TRIALS // 2, seeds))
    bands = np.array([analysis.performance_profile([sample], thresholds) for sample in samples])
    return covered(truth, bands[:, 1], bands[:, 2])


def exact_coverage(seeds):
    """For scores of 0 or 1, summed over every outcome."""
    wins = np.arange(seeds + 1)
    samples = 1.0 * (np.arange(seeds) < wins[:, None])
    chances = 100 * stats.binom.pmf(wins, seeds, RATES[:, None])

    def holds(truth, low, high):
        return (low <= truth) & (truth <= high)

    true_iqm = np.clip(2 * RATES[:, None] - 0.5, 0, 1)
    iqm = (chances * holds(true_iqm, *analysis.iqm_interval(samples)[1:])).sum(axis=1)
    bands = np.transpose([analysis.performance_profile([sample], 0.5) for sample in samples])
    profile = (chances * holds(RATES[:, None], *bands[1:])).sum(axis=1)
    pairs = [[analysis.probability_of_improvement([(a, b)]) for b in samples] for a in samples]
    truth = (0.5 + np.subtract.outer(RATES, RATES) / 2)[..., None, None]
    held = holds(truth, *np.moveaxis(pairs, -1, 0)[1:])
    improvement = np.einsum("pa,qb,pqab->pq", chances, chances / 100, held)
    return {
        "seeds": seeds,
        "IQM, 70% succeed": iqm[np.isclose(RATES, 0.7)].item(),
        "IQM, lowest": iqm.min(),
        "profile, lowest": profile.min(),
        "improvement, lowest": improvement.min(),
        "improvement, mean": improvement.mean(),
    }


def main():
    rng = np.random.default_rng(0)
    rows = [
        {
            "scores": name,
            **{f"IQM, {seeds} seeds": iqm_coverage(rng, [draw], seeds) for seeds in (16, 8, 6, 5)},
            "improvement, 16": improvement_coverage(rng, draw, 16),
            "profile, 16": profile_coverage(rng, draw, 16),
        }
        for name, draw in SHAPES.items()
    ]
    strata = list(SHAPES.values())[:4]
    stratified = {f"IQM, {n} seeds": iqm_coverage(rng, strata, n) for n in (16, 8, 6, 5)}
    table = pd.DataFrame([*rows, {"scores": "the first four as strata", **stratified}])
    exact = pd.DataFrame(map(exact_coverage, (5, 8, 16, 32)))
    text = (
        "# Coverage of the 95% intervals\n\nPercent of simulations, from "
        f"`python scripts/experiments/interval_coverage.py`: {TRIALS:,} for each IQM and "
        f"{TRIALS // 2:,} for the others.\n\n{analysis.to_markdown(table)}\n"
        "Where fewer than eight seeds all have one score, there is no interval, and the sample is "
        "left out here. With 70% at a ceiling, that is 17% of the samples of five. From eight "
        "seeds on, `low` and `high` are that score, which counts as a miss.\n\n"
        "For scores of 0 or 1 the coverage is exact: a sum over every outcome, at each rate of "
        f"success from 0.5% to 99.5% in steps of 0.5%.\n\n{analysis.to_markdown(exact)}"
    )
    (Path(__file__).parents[2] / "results" / "coverage.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
