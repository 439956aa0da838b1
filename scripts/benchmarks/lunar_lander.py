"""Lunar Lander's steps per CPU-second, ours and Gymnasium's, with random actions and resets.

Run it on one core: taskset -c 0 python scripts/benchmarks/lunar_lander.py
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import jax
import numpy as np

from espjax.envs.lunar_lander import LunarLander

RESULTS = Path(__file__).parents[2] / "results" / "lunar_lander_speed.json"
STEPS = 1000
REPEATS = 5


def rate(run: Callable[[], object], steps: int) -> int:
    """The median steps per CPU-second, after a warm-up."""
    times = []
    for _ in range(REPEATS + 1):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return round(steps / statistics.median(times[1:]))


def gymnasium_rate() -> int:
    env = gymnasium.make("LunarLander-v3").unwrapped  # its wrappers would only slow it
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(4, size=5 * STEPS).tolist()

    def run() -> None:
        for action in actions:
            if env.step(action)[2]:
                env.reset()

    return rate(run, len(actions))


def our_rate(batch: int) -> dict[str, float]:
    """Through gymnax's `step`, which computes a reset at every step, with traced parameters."""
    env = LunarLander()

    def rollout(state, keys, actions, params):
        def advance(state, inputs):
            step = jax.vmap(env.step, (0, 0, 0, None))
            observation, state, reward, *_ = step(inputs[0], state, inputs[1], params)
            return state, (observation, reward)

        return jax.lax.scan(advance, state, (keys, actions))

    keys = jax.random.split(jax.random.key(0), (STEPS + 1, batch))
    actions = np.random.default_rng(0).integers(4, size=(STEPS, batch), dtype=np.int32)
    inputs = jax.vmap(env.reset)(keys[0])[1], keys[1:], actions, env.default_params
    start = time.process_time()
    compiled = jax.jit(rollout).lower(*inputs).compile()
    compile_seconds = round(time.process_time() - start, 1)
    speed = rate(lambda: jax.block_until_ready(compiled(*inputs)), STEPS * batch)
    return {"batch": batch, "steps_per_second": speed, "compile_seconds": compile_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 128, 1024])
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)

    baseline = gymnasium_rate()
    rows = [our_rate(batch) for batch in options.batches]
    result = {
        "versions": {"jax": jax.__version__, "gymnasium": gymnasium.__version__},
        "gymnasium_steps_per_second": baseline,
        "espjax": [row | {"ratio": round(row["steps_per_second"] / baseline, 1)} for row in rows],
    }
    text = json.dumps(result, indent=2)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
