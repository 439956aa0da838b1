"""Tuning against the full grid over the same ranges.

python scripts/experiments/tuning_against_grid.py [TASK]

The agents' settings are spelled out here, so that retuning a preset does not move the figures.
"""

import argparse
import functools
import itertools

import numpy as np

import espjax
from espjax import presets
from espjax.tuning.ranking import ranked

SEEDS, JUDGING_SEEDS = 4, range(100, 132)
RATE, DISCOUNT = "agent.learning_rate", "agent.discount"
LOW, HIGH, DISCOUNTS = 1e-6, 1.0, [0.5, 0.9, 0.99]
TASKS = {  # the algorithm, the return below which a setting has failed, and the settings
    "CartPole-v1": (
        "dqn",
        400,
        {
            "agent.hidden": [32, 32],
            "agent.double_q": True,
            "agent.dueling": True,
            "agent.standardize": True,
            "agent.final_rate_fraction": 0.0,
            "agent.target_period": 50,
            "agent.exploration_fraction": 0.3,
            "agent.epsilon_end": 0.25,
            "loop.steps": 20_000,
            "loop.steps_per_update": 2,
            "loop.batch_size": 64,
            "loop.lookahead": 4,
            "loop.evaluations": 9,
        },
    ),
    "Acrobot-v1": (
        "ppo",
        -100,
        {
            "agent.hidden": [32, 32],
            "agent.normalize_observations": True,
            "agent.trace_decay": 0.85,
            "agent.epochs": 4,
            "agent.minibatches": 8,
            "agent.reward_scale": 0.05,
            "loop.steps": 73_728,
            "loop.num_envs": 16,
            "loop.rollout_length": 64,
            "loop.evaluations": 3,
        },
    ),
}


def compare(env: str, repeats: int) -> None:
    algorithm, failure, settings = TASKS[env]
    experiment = presets.blank(algorithm, env).checked(settings)

    @functools.cache
    def judged(rate: float, discount: float) -> tuple[float, str]:
        chosen = experiment.set({RATE: rate, DISCOUNT: discount})
        returns = espjax.train(chosen, JUDGING_SEEDS, progress=False).final["eval_return"]
        mean, error = returns.mean(skipna=False), returns.sem()
        return mean, f"rate {rate:.2g}, discount {discount}: {mean:.1f} ± {error:.1f}"

    axes = {RATE: np.geomspace(LOW, HIGH, 9), DISCOUNT: DISCOUNTS}
    grid = espjax.sweep(experiment, axes, SEEDS, progress=False)
    runs = dict(enumerate(np.reshape(grid.ids, (-1, SEEDS)).tolist()))
    table, steps = ranked(grid.curves, runs, list(axes), "final"), grid.final["step"].sum()
    target, line = judged(*table.loc[0, list(axes)])
    print(f"{algorithm} on {env}: {(~(table['final'] >= failure)).sum()} of {len(table)} fail")
    print(f"  grid, {steps:,} steps: {line}", flush=True)
    ranges = {RATE: {"low": LOW, "high": HIGH, "log": True}, DISCOUNT: DISCOUNTS}
    for sampler, seed in itertools.product(("sobol", "tpe"), range(repeats)):
        tuned = espjax.tune(
            experiment, ranges, SEEDS, sampler=sampler, sampler_seed=seed, progress=False
        )
        spent = SEEDS * tuned.trials["steps"].sum() + tuned.runs.final["step"].sum()
        score, line = judged(*tuned.settings.values())
        gap = (score - target) / abs(target)
        print(f"  {sampler} {seed}, {spent / steps:.1%} of them: {line}, {gap:+.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=list(TASKS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for task in [options.task] if options.task else TASKS:
        compare(task, options.repeats)
