"""How fast Gymnasium's simulators step under espjax's adapter, against `SyncVectorEnv`.

    python scripts/benchmarks/simulators.py [NAME ...] [--envs N ...]

Both sides take the same random actions, reset by themselves, and keep every observation and reward.
They take turns, and each counts its median time on the clock. Under `taskset -c 0` the adapter
starts no workers, so the two then have the same one core.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import gymnasium
import jax
import numpy as np

from espjax._jax.keys import Stream, stream_key
from espjax.envs import Env

NAMES = "CartPole-v1", "FrozenLake-v1", "Pendulum-v1", "LunarLander-v3", "Hopper-v5"
STEPS, TURNS = 8192, 11


def adapter(name: str, actions: np.ndarray) -> Callable[[], None]:
    env, key = Env.create(f"gymnasium/{name}"), stream_key(0, Stream.TRAIN)

    def step(envs, drawn):
        envs, transition = env.step(drawn[0], envs, drawn[1])
        return envs, (envs.observation, transition.reward)

    @jax.jit
    def scan(envs, key):
        key, own = jax.random.split(key)
        envs, seen = jax.lax.scan(step, envs, (jax.random.split(own, len(actions)), actions))
        return envs, key, seen

    envs = env.reset(key, actions.shape[1])

    def play() -> None:
        nonlocal envs, key
        envs, key, _ = jax.block_until_ready(scan(envs, key))

    return play


def measure(name: str, count: int) -> tuple[float, float]:
    """The steps per second of the adapter, and of `SyncVectorEnv`."""
    vector = gymnasium.make_vec(name, count, "sync", disable_env_checker=True)
    vector.reset(seed=0)
    vector.action_space.seed(0)
    actions = np.array([vector.action_space.sample() for _ in range(STEPS // count)])
    players = adapter(name, actions), lambda: [vector.step(action)[:2] for action in actions]

    def rate(play: Callable) -> float:
        began = time.perf_counter()
        play()
        return len(actions) * count / (time.perf_counter() - began)

    ours, theirs = zip(*([*map(rate, players)] for _ in range(TURNS)), strict=True)
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--envs", type=int, nargs="+", default=[8, 64])
    options = parser.parse_args()
    print("| Steps per second | At once | Adapter | `SyncVectorEnv` | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for name in options.names:
        for count in options.envs:
            ours, theirs = measure(name, count)
            print(f"| {name} | {count} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.0%} |")


if __name__ == "__main__":
    main()
