"""Train three models with Stable-Baselines3, then evaluate, explain and audit them here.

    python scripts/experiments/stable_baselines.py > results/stable_baselines.md

It needs stable-baselines3 and box2d. The models are kept in `runs/stable_baselines`, and reused.
"""

import sys
import time
from pathlib import Path

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import espjax

FOLDER, EPISODES = Path("runs/stable_baselines"), 200
MODELS = {  # the task, its steps, its environments, and the settings
    "DQN": ("CartPole-v1", 30_000, 1, {
        "learning_rate": 2.3e-3, "batch_size": 64, "target_update_interval": 10, "train_freq": 256,
        "gradient_steps": 128, "exploration_fraction": 0.16,
    }),
    "PPO": ("LunarLander-v3", 300_000, 16, {
        "n_steps": 256, "batch_size": 256, "n_epochs": 8, "gamma": 0.995, "learning_rate": 1e-3,
    }),
    "SAC": ("Pendulum-v1", 8_000, 1, {
        "learning_rate": 1e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]},
    }),
}  # fmt: skip


def trained(name: str) -> tuple:
    """The model as it is loaded from its file, and the `VecNormalize` of PPO."""
    (task, steps, count, settings), algorithm = MODELS[name], getattr(sb3, name)
    file, statistics = FOLDER / f"{name}.zip", FOLDER / f"{name}.pkl"
    if not file.exists():
        envs = make_vec_env(task, count, seed=0)
        envs = VecNormalize(envs) if name == "PPO" else envs
        algorithm("MlpPolicy", envs, seed=0, **settings).learn(steps).save(file)
        if name == "PPO":
            envs.save(statistics)
    envs = make_vec_env(task, 20, seed=1000)
    if name == "PPO":
        envs = VecNormalize.load(statistics, envs)
        envs.training = False
    return algorithm.load(file), envs


def timed(function, run) -> tuple:
    began = time.perf_counter()
    print(result := function(run), file=sys.stderr)
    return result, f"{time.perf_counter() - began:.0f} s"


def row(name: str) -> str:
    task, (model, envs) = MODELS[name][0], trained(name)
    theirs = evaluate_policy(model, envs, EPISODES, return_episode_rewards=True)[0]
    run = espjax.from_policy(model, f"gymnasium/{task}", normalize=name == "PPO" and envs)
    ours = espjax.evaluate(run, episodes=EPISODES).iloc[0]
    (_, explained), (audit, audited) = timed(espjax.explain, run), timed(espjax.audit, run)
    cells = [
        f"{name} on {task}",
        f"{np.mean(theirs):.1f} ± {np.std(theirs, ddof=1) / EPISODES**0.5:.1f}",
        f"{ours['eval_return']:.1f} ± {ours['eval_error']:.1f}",
        explained,
        audited,
        timed(espjax.summarize, run)[1],
        ", ".join([audit.verdict, *(finding.kind for finding in audit.findings)]),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(
        "# Models of Stable-Baselines3\n\n"
        f"From `scripts/experiments/stable_baselines.py`, with version {sb3.__version__}, on two "
        "cores. The models are briefly trained, and PPO has a `VecNormalize`. A return is the mean "
        f"of {EPISODES} episodes, with its standard error. The two play different episodes.\n\n"
        "| Model | `evaluate_policy` | `evaluate` | `explain` | `audit` | `summarize` | Verdict |\n"
        "|---|--:|--:|--:|--:|--:|---|"
    )
    for name in sys.argv[1:] or MODELS:
        print(row(name), flush=True)
