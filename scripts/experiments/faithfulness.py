"""Train ESP agents, check their reasons, and write the tables of results/faithfulness.md.

Runs and finished rows are kept in --runs, so the same command goes on where it stopped.
"""

import argparse
import collections
import dataclasses
import fnmatch
import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import espjax
from espjax import analysis, ops, rollout
from espjax.explanations.episode import EPSILON, play
from espjax.explanations.evidence import CONFIRMED, CONTRADICTED, WRONG_SIZE
from espjax.explanations.rollouts import joined, take
from espjax.explanations.trials import horizon
from espjax.store import files

ENVS = "CartPole-v1", "LunarLander-v3", "Acrobot-v1"
ABLATIONS = {
    "no common random numbers": {"loop.paired": False},
    "a greedy policy": {"agent.softness": 0},
    "branches of 1 step": {"loop.branch_length": 1, "loop.branches": 960},
    "branches of 48 steps": {"loop.branch_length": 48, "loop.branches": 20},
}
DECISIONS, EPISODES, ROLLOUTS, STATES = 24, 8, 512, 300
RESULTS = Path(__file__).parents[2] / "results" / "faithfulness.md"


class Row(NamedTuple):
    algorithm: str
    env: str
    seeds: int
    ablation: str = ""

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.algorithm, self.env.replace(":", "."), self.ablation)))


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


def reasons(run: espjax.Run, check: bool) -> collections.Counter:
    """The verdicts on the MSX of the best action against the worst, at random steps."""
    steps = joined([play(run, EPSILON, number).position for number in range(EPISODES)])
    envs = take(steps, np.random.default_rng(run.seed).choice(len(steps[0]), DECISIONS, False))
    parts, counts = (run.experiment.agent, run.state, run.experiment.env), collections.Counter()
    for index in range(DECISIONS):
        position = take(envs, index)
        values = np.asarray(run.q_values(position.observation))
        best, *_, worst = np.argsort(-values)[: np.isfinite(values).sum()]
        why = espjax.explain(run, position.observation, best, worst, state=position.state)
        counts.update(why.verdicts[why.msx].tolist(), reasons=int(why.msx.sum()))
        if check and (confirmed := why.msx & (why.verdicts == CONFIRMED)).any():
            measure = functools.partial(plain_rollouts, *parts, jax.random.key(index), position)
            size = horizon(why.gvf_discounts.max()), ROLLOUTS if why.measured_error.any() else 1
            delta = measure(why.preferred, *size) - measure(why.other, *size)
            ratios = np.asarray(delta)[confirmed] / why.delta[confirmed]
            counts.update(checked=len(ratios), held=int(np.sum((ratios >= 0.5) & (ratios <= 2))))
    return counts


def measured(row: Row, folder: Path) -> dict[str, str]:
    """A line of a table."""
    experiment = espjax.preset(row.algorithm, row.env).set(ABLATIONS.get(row.ablation, {}))
    runs = espjax.train(experiment, row.seeds, out=folder / row.name)
    audits = [espjax.audit(run, STATES) for run in runs]
    played = [audit.performance for audit in audits]
    described = [(each.described or each).mean_return for each in played]
    counts = sum((reasons(run, check=run.seed == 0) for run in runs), collections.Counter())
    resolved = counts[CONFIRMED] + counts[WRONG_SIZE] + counts[CONTRADICTED]
    return {
        "agent": row.ablation or row.algorithm,
        "task": row.env.rpartition(":")[2],
        "γ": f"{experiment.agent.gvf_discount:g}",
        "return": spread([each.mean_return for each in played]),
        "described": f"{np.median(described):.3g}",
        "random": f"{np.median([each.random.mean_return for each in played]):.3g}",
        "reason_mse": spread([audit.reason_mse for audit in audits]),
        "reasons": str(counts["reasons"]),
        "resolved": f"{resolved / counts['reasons']:.0%}",
        "confirmed": f"{counts[CONFIRMED] / max(resolved, 1):.0%}",
        "hold up": f"{counts['held']} of {counts['checked']}",
    }


def spread(values: list[float]) -> str:
    digits = 0 if np.nanmax(np.abs(values)) > 50 else 2
    middle, low, high = (f"{x:,.{digits}f}" for x in np.nanquantile(values, [0.5, 0, 1]))
    return middle if low == high else f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", help="a pattern, such as 'esp_vine-Cart*'")
    parser.add_argument("--also", nargs="*", default=[], help="further tasks, as module:factory")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--runs", type=Path, default=Path("runs/faithfulness"))
    options = parser.parse_args()
    presets = [Row("esp_vine", env, options.seeds) for env in (*ENVS, *options.also)]
    tables = {
        "The presets": [*presets, *(Row("esp_dqn", env, 2) for env in ENVS)],
        "What esp_vine needs": [Row("esp_vine", "LunarLander-v3", 2, name) for name in ABLATIONS],
    }
    parts = [RESULTS.read_text("utf-8").partition("\n## ")[0]]  # This text is written by hand.
    for title, rows in tables.items():
        lines = []
        for row in rows:
            path = options.runs / f"{row.name}.json"
            if not path.exists() and fnmatch.fnmatch(row.name, options.only):
                files.write(path, json.dumps(line := measured(row, options.runs)))
                print(*line.values(), sep=" | ", flush=True)
            lines += [json.loads(path.read_text("utf-8"))] if path.exists() else []
        parts += [f"## {title}\n", analysis.to_markdown(pd.DataFrame(lines))] if lines else []
    RESULTS.write_text("\n".join(parts), "utf-8")


if __name__ == "__main__":
    main()
