"""What a sweep and its planning cost: python scripts/benchmarks/sweeps.py

Times are CPU seconds. They go to results/sweeps.json.
"""

import argparse
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import espjax
from espjax.store.folder import Folder, Shard
from espjax.sweeps.api import Subject, make_request
from espjax.sweeps.space import Space
from espjax.training.machine import Machine, versions
from espjax.training.schedule import Schedule

GRID = {"agent.learning_rate": [1e-4, 3e-4, 1e-3, 3e-3], "agent.discount": [0.9, 0.95, 0.98, 0.99]}
PLANS = {  # the values of each of two settings, and the seeds
    "100 settings x 1,000 seeds": ("agent.discount", 10, 10, 1000),
    "100,000 settings x 1 seed": ("agent.discount", 100, 1000, 1),
    "1,000 settings with env.gravity x 100 seeds": ("env.gravity", 10, 100, 100),
}


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return round(time.process_time() - began, 2)


def grid_against_seeds(algorithm: str, steps: int, repeats: int) -> dict[str, object]:
    experiment = espjax.preset(algorithm, "CartPole-v1").set({"loop.evaluations": 2})
    compiled: list[str] = []

    def note(event: str, _: float, fun_name: str = "", **__: object) -> None:
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    def grid() -> None:
        espjax.sweep(experiment, GRID, seeds=16, steps=steps, progress=False)

    def plain() -> None:
        espjax.train(experiment, seeds=256, steps=steps, progress=False)

    jax.monitoring.register_event_duration_secs_listener(note)
    grid()
    times = [(cpu_seconds(grid), cpu_seconds(plain)) for _ in range(repeats)]
    return {
        "steps": steps,
        "compilations of the training loop": sum("advance" in name for name in compiled),
        "grid": [pair[0] for pair in times],
        "plain": [pair[1] for pair in times],
        "median ratio": round(statistics.median(a / b for a, b in times), 3),
    }


def plan(path: str, first: int, second: int, seeds: int) -> None:
    """Everything before the first compilation: check, number, cut into waves, and store."""
    experiment = espjax.preset("dqn", "CartPole-v1")
    grid = {path: np.linspace(0.5, 1, first), "agent.learning_rate": np.logspace(-5, -2, second)}
    subject = Subject(experiment, experiment.set)
    request = make_request([subject], {}, Space.read(grid), range(seeds))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder(scratch)
        folder.save_plan(Schedule(request, folder, Machine.local(), Shard()).plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4096)
    options = parser.parse_args()
    results: dict[str, object] = {"machine": f"{Machine.local()}, jax {versions()['jax']}"}
    parts = {
        name: functools.partial(cpu_seconds, functools.partial(plan, *sizes))
        for name, sizes in PLANS.items()
    }
    parts["dqn"] = functools.partial(grid_against_seeds, "dqn", options.steps, options.repeats)
    for name, measure in parts.items():
        results[name] = measure()
        print(name, results[name], flush=True)
    path = Path(__file__).parents[2] / "results/sweeps.json"
    path.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
