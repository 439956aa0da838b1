"""Train and audit ESP-DQN, check its confirmed reasons, and write results/faithfulness.md.

python scripts/experiments/faithfulness.py [--seeds 8] [--paper-seeds 2] [--paper-steps 100000]

Runs are kept in --runs, with those of scores.py, so only what is missing trains.
Rows that --envs or --paper-seeds 0 leave out stay as they are.
"""

import argparse
import collections
import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import espjax
from espjax import ops, rollout
from espjax.explanations.episode import EPSILON, play
from espjax.explanations.evidence import MEASURED, VERDICTS
from espjax.explanations.rollouts import joined, take
from espjax.explanations.trials import horizon

ENVS = {
    "default": ("CartPole-v1", "Acrobot-v1", "LunarLander-v3"),
    "paper": ("CartPole-v1", "Acrobot-v1"),
}
SCORES = "return", "gvf_mse", "delta_correlation", "msx_sign_agreement"
OF_BELIEFS = tuple(verdict for verdict in VERDICTS if verdict != MEASURED)
DECISIONS, EPISODES, ROLLOUTS = 64, 4, 512
RESULTS = Path(__file__).parents[2] / "results" / "faithfulness.md"


@functools.partial(jax.jit, static_argnames="count")
def plain_rollouts(agent, state, env, key, position, action, steps, count):
    """The mean discounted features after one action. It shares no code with `espjax.explain`."""
    env = env.replace(params=dataclasses.replace(env.params, max_steps_in_episode=2**31 - 1))

    def policy(key, observations):
        if hasattr(agent, "gvf_policy"):
            return jax.random.categorical(key, jnp.log(agent.gvf_policy(state, observations, None)))
        return ops.epsilon_greedy(key, agent.q_values(state, observations), agent.gvf_epsilon)

    def signal(step):
        return step.feature_signal(agent.gvf_discounts(env.spec))

    first_key, later_key = jax.random.split(key)
    envs = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], count, axis=0), position)
    envs, step = env.step(first_key, envs, jnp.full(count, action))
    later = rollout.accumulate(env, policy, later_key, envs, signal, steps)
    features, discounts = signal(step)
    return jnp.mean(features + discounts * ~step.done[:, None] * later, axis=0)


def reasons(run: espjax.Run) -> collections.Counter:
    """The verdicts on the MSX of the best action against the worst, at random steps."""
    steps = joined([play(run, EPSILON, number).position for number in range(EPISODES)])
    envs = take(steps, np.random.default_rng(run.seed).choice(len(steps[0]), DECISIONS, False))
    parts, counts = (run.experiment.agent, run.state, run.experiment.env), collections.Counter()
    for index in range(DECISIONS):
        position = take(envs, index)
        worst = np.argmin(run.q_values(position.observation))
        why = espjax.explain(run, position.observation, other=worst, state=position.state)
        counts.update(why.verdicts[why.msx].tolist())
        if (confirmed := why.msx & (why.verdicts == "confirmed")).any():
            measure = functools.partial(plain_rollouts, *parts, jax.random.key(index), position)
            size = horizon(why.gvf_discounts.max()), ROLLOUTS if why.measured_error.any() else 1
            delta = measure(why.preferred, *size) - measure(why.other, *size)
            ratios = np.asarray(delta)[confirmed] / why.delta[confirmed]
            counts["hold up"] += int(np.sum((ratios >= 0.5) & (ratios <= 2)))
    return counts


def trained(env: str, variant: str, seeds: int, steps: int | None, folder: Path) -> espjax.Runs:
    name = f"esp_dqn-{env}" if variant == "default" else f"esp_dqn-{env}-{variant}-{steps}"
    return espjax.train(espjax.preset("esp_dqn", env, variant=variant), seeds, steps, folder / name)


def score_row(runs: espjax.Runs, audits: list, variant: str) -> list:
    """Each score's median over seeds, with its range."""
    experiment, final = runs[0].experiment, runs.final
    scores = pd.DataFrame([vars(audit) for audit in audits], columns=SCORES)
    scores["return"] = final.loc[~final["diverged"].astype(bool), "eval_return"].to_numpy()
    count = f"{len(runs)}" + f" ({len(runs.diverged)} diverged)" * bool(runs.diverged)
    agent, env = experiment.agent, experiment.env
    described = env.name, variant, env.feature_set, agent.gvf_discount, agent.gvf_epsilon, count
    return [*described, f"{final['step'].min():,}", *(spread(scores[name]) for name in SCORES)]


def verdict_row(runs: list[espjax.Run], audits: list) -> list:
    counts = sum(map(reasons, runs), collections.Counter())
    held = counts.pop("hold up", 0)
    tally = collections.Counter(audit.verdict for audit in audits)
    return [
        runs[0].experiment.env.name,
        ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common()),
        spread(pd.Series([audit.reason_mse for audit in audits])),
        counts.total(),
        *(f"{counts[verdict] / counts.total():.0%}" for verdict in OF_BELIEFS),
        f"{held} of {counts['confirmed']}",
    ]


def spread(values: pd.Series) -> str:
    digits = 1 if values.abs().max() > 50 else 2
    middle, low, high = (f"{x:,.{digits}f}" for x in values.agg(["median", "min", "max"]))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(header: tuple, rows: list[list], key: int) -> str:
    """New rows, and the stored ones that do not start with the same `key` cells."""
    lines = RESULTS.read_text(encoding="utf-8").splitlines() if RESULTS.exists() else []
    stored = [text.strip("| ").split(" | ") for text in lines if text.startswith("| ")]
    every = [row for row in stored if len(row) == len(header) and row[0] in ENVS["default"]] + rows
    latest = {tuple(row[:key]): row for row in every}.values()
    cells = header, ["---"] * len(header), *sorted(latest, key=lambda row: row[1:key])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--paper-seeds", type=int, default=2)
    parser.add_argument("--paper-steps", type=int, default=100_000)
    parser.add_argument("--envs", nargs="+", default=ENVS["default"])
    parser.add_argument("--runs", type=Path, default=Path("runs/scores"))
    options = parser.parse_args()
    budgets = {
        "default": (options.seeds, None),
        "paper": (options.paper_seeds, options.paper_steps),
    }
    scores, verdicts = [], []
    for variant, (seeds, steps) in budgets.items():
        for env in (env for env in ENVS[variant] if seeds and env in options.envs):
            runs = trained(env, variant, seeds, steps, options.runs)
            finite = [run for run in runs if run.id not in runs.diverged]
            audits = [espjax.audit(run) for run in finite]
            scores.append(score_row(runs, audits, variant))
            print(*scores[-1], *(audit.cause for audit in audits), sep=" | ", flush=True)
            if variant == "default":
                verdicts.append(verdict_row(finite, audits))
                print(*verdicts[-1], sep=" | ", flush=True)
    of_scores = "environment", "preset", "features", "discount", "ε", "seeds", "steps", *SCORES
    of_verdicts = (
        "environment",
        "audits",
        "reason_mse",
        "reasons",
        *OF_BELIEFS,
        "confirmed that hold up",
    )
    parts = (
        "# Faithfulness of ESP-DQN\n\n## What the agents learn",
        table(of_scores, scores, key=2),
        "The median over seeds from 0, and the range. The discount and ε are those of the GVFs. "
        "The return is the final policy's, played greedily. [The audit](../docs/audit.md) defines "
        "the scores. The `paper` preset plans 1,000,000 steps, so on fewer its rows show a start, "
        "not where it would end.",
        "## What the default presets say",
        table(of_verdicts, verdicts, key=1),
        f"The reasons are the MSX members of {DECISIONS} random steps of each seed's ε-greedy "
        "play, the best action against the worst, each at the default budget. One holds up if a "
        f"plain loop of {ROLLOUTS:,} new rollouts (one, where chance plays no part) also finds it "
        "within a factor of two.",
        "Made by `python scripts/experiments/faithfulness.py` on "
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}.",
    )
    RESULTS.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
