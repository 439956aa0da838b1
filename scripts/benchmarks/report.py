"""Time `espjax report --out` on made-up folders of 4,096 runs. Writes results/report.json.

python scripts/benchmarks/report.py [FOLDER to keep the pages in]
"""

import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from espjax.store.folder import Folder
from espjax.store.plan import Base, Config, Plan, Wave

STEPS, WAVE = 100_000, 256
PROGRESS = np.array([0, 0.25, 0.5, *range(1, 21)]) / 20  # at each evaluation


def rates(count):
    return [float(f"{rate:.3g}") for rate in np.geomspace(1e-5, 1e-1, count)]


# Algorithms, environments, learning rates, target periods and seeds.
SHAPES = {
    "256 settings, 16 seeds": (["dqn"], ["CartPole-v1"], rates(16), range(50, 850, 50), 16),
    "1 setting, 4096 seeds": (["dqn"], ["CartPole-v1"], [1e-3], [100], 4096),
    "4096 settings, 1 seed": (["dqn"], ["CartPole-v1"], rates(64), range(10, 650, 10), 1),
    "4 algorithms, 4 environments": (
        ["dqn", "esp_dqn", "dqn_full", "ppo"],
        ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3"],
        rates(4),
        [50, 100, 200, 400],
        16,
    ),
}


def write_folder(path, algorithms, envs, learning_rates, periods, seeds):
    fixed = {"loop.steps": STEPS} | {f"agent.other_{n}": 0.5 for n in range(45)}
    bases = [Base(algorithm, env, fixed) for env in envs for algorithm in algorithms]
    grid = itertools.product(range(len(bases)), learning_rates, periods)
    configs = [Config(b, {"agent.learning_rate": r, "agent.target_period": p}) for b, r, p in grid]
    runs = list(itertools.product(range(len(configs)), range(seeds)))
    parts = np.array_split(range(len(runs)), range(WAVE, len(runs), WAVE))
    waves = [Wave(part.tolist(), 1, "none", "0/1") for part in parts]
    folder, rng = Folder(path), np.random.default_rng(0)
    plan = Plan(bases, configs, runs, waves, {"espjax": "0.1.0"}, "none")
    folder.save_plan(plan)
    for ids, *_ in waves:
        rows = [made_up_run(run, configs[runs[run][0]], rng) for run in ids]
        wave = folder.new_wave(ids)
        wave.save_curves(pd.concat(rows).sort_values(["step", "run"]))
        wave.save_policy(STEPS, {})
        wave.finish(plan)


def made_up_run(run, config, rng):
    rate, period = config.settings.values()
    progress, count = PROGRESS, len(PROGRESS)
    skill = np.exp(-(np.log(rate / 1e-3) ** 2) / 12 - np.log(period / 200) ** 2 / 8)
    speed = (6 - config.base % 4) * skill * rng.lognormal(0, 0.5)
    returns = np.clip(520 * np.tanh(speed * progress**2 / 2) + rng.normal(10, 25, count), 9, 500)
    diverged = progress > rng.exponential(0.05 / rate) ** 2
    noise = rng.lognormal(0, 0.3, (3, count))
    metrics = {
        "eval_return": returns,
        "train_return": 0.7 * returns * noise[0],
        "episode_length": 0.7 * returns * noise[0],
        "loss": np.exp(-6 * skill * progress) * noise[1],
        "q_value": 90 * progress * skill * noise[2],
    }
    masked = {name: np.where(diverged, np.nan, values) for name, values in metrics.items()}
    steps = np.round(progress * STEPS).astype(int)
    timed = {"run": run, "step": steps, "seconds": 5 + 20 * progress}
    return pd.DataFrame({**timed, **masked, "diverged": diverged})


def measure(folder, page):
    command = [sys.executable, "-m", "espjax", "report", folder, "--out", page]
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "seconds": round(seconds, 1),
        "cpu_seconds": round(sum(after[:2]) - sum(before[:2]), 1),
        "megabytes": round(page.stat().st_size / 1e6, 2),
    }


def main(keep=None):
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, shape) in enumerate(SHAPES.items()):
            folder = Path(keep or scratch) / str(number)
            if not folder.exists():
                write_folder(folder, *shape)
            results[name] = measure(folder, folder.with_suffix(".html"))
            print(name, results[name], flush=True)
    path = Path(__file__).parents[2] / "results" / "report.json"
    path.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:2])
