"""How fast each suite steps under espjax's adapter, against its own vmapped step.

    taskset -c 0 python scripts/benchmarks/suites.py [NAME ...] [--envs N] [--threefry]

Each side is one compiled scan over a batch of environments. Both get the same keys, of the kind
that espjax trains with or else JAX's default, and the same random numbers, from which they choose a
legal action. Both return every step's observation, reward and end. The sides take turns, and each
counts its median CPU time.

The suite's side resets with its own wrapper: navix's `step`, pgx's `auto_reset`, the quicker of
jumanji's two, or brax's `AutoResetWrapper`. That last one only copies back the episode's first
state, where the adapter draws a new one. "No resets" is the suite's bare step, which plays on
past the end of an episode. navix has no such step in its public interface.
"""

import argparse
import collections
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from espjax._jax.keys import Stream, stream_key
from espjax.envs import Env, suites

NAMES = (
    *("brax/inverted_pendulum", "brax/hopper"),
    *("navix/Navix-Empty-5x5-v0", "navix/Navix-DoorKey-8x8-v0"),
    *("jumanji/Game2048-v1", "jumanji/Snake-v1"),
    *("pgx/minatar-breakout", "pgx/2048"),
)
STEPS, TURNS, SECONDS = 128, 21, 0.03


class Side(NamedTuple):
    reset: Callable  # key -> state
    step: Callable  # key, state, action -> state, (observation, reward, done)
    mask: Callable = lambda _: True  # state -> [envs, actions]


def adapter(env: Env, count: int) -> Side:
    def step(key: jax.Array, envs: Any, action: jax.Array) -> tuple:
        envs, transition = env.step(key, envs, action)
        return envs, (envs.observation, transition.reward, transition.done)

    def mask(envs: Any) -> Any:
        legal = env.spec.legal(envs.observation, envs.mask)
        return True if legal is None else legal

    return Side(lambda key: env.reset(key, count), step, mask)


def brax_sides(name: str, keys: Callable) -> Iterator[tuple[str, Side]]:
    import brax.envs

    def side(env: Any) -> Side:
        def step(_: jax.Array, state: Any, action: jax.Array) -> tuple:
            state = env.step(state, action)
            return state, (state.obs, state.reward, state.done)

        return Side(lambda key: env.reset(jax.random.key_data(keys(key))), step)

    env = suites.make(f"brax/{name}").build()  # brax's own, loaded without its notices
    yield "own", side(brax.envs.training.wrap(env))
    yield "bare", side(brax.envs.training.VmapWrapper(env))


def navix_sides(name: str, keys: Callable) -> Iterator[tuple[str, Side]]:
    import navix

    def step(_: jax.Array, timestep: Any, action: jax.Array) -> tuple:
        timestep = jax.vmap(env.step)(timestep, action)
        return timestep, (timestep.observation, timestep.reward, timestep.is_done())

    env = navix.make(name)
    yield "own", Side(lambda key: jax.vmap(env.reset)(keys(key)), step)


def jumanji_sides(name: str, keys: Callable) -> Iterator[tuple[str, Side]]:
    import jumanji
    from jumanji import wrappers

    def side(env: Any) -> Side:
        def kept(state: Any, timestep: Any) -> tuple:
            return state, timestep.observation.action_mask

        def step(_: jax.Array, carried: tuple, action: jax.Array) -> tuple:
            state, timestep = env.step(carried[0], action)
            return kept(state, timestep), (timestep.observation, timestep.reward, timestep.last())

        return Side(lambda key: kept(*env.reset(keys(key))), step, lambda carried: carried[1])

    env = jumanji.make(name)
    yield "own", side(wrappers.VmapWrapper(wrappers.AutoResetWrapper(env)))
    yield "own", side(wrappers.VmapAutoResetWrapper(env))
    yield "bare", side(wrappers.VmapWrapper(env))


def pgx_sides(name: str, keys: Callable) -> Iterator[tuple[str, Side]]:
    import pgx
    from pgx.experimental import auto_reset

    def side(one: Callable) -> Side:
        def step(key: jax.Array, state: Any, action: jax.Array) -> tuple:
            state = jax.vmap(one)(state, action, keys(key))
            return state, (state.observation, state.rewards, state.terminated)

        return Side(lambda key: jax.vmap(env.init)(keys(key)), step, lambda s: s.legal_action_mask)

    env = pgx.make(name)
    yield "own", side(auto_reset(env.step, env.init))
    yield "bare", side(env.step)


SIDES = {"brax": brax_sides, "navix": navix_sides, "jumanji": jumanji_sides, "pgx": pgx_sides}


def player(side: Side, env: Env, count: int, key: jax.Array) -> Callable[[], Any]:
    """A compiled call that plays `STEPS` steps, from the start of an episode."""

    def one(state: Any, drawn: tuple) -> tuple:
        key, noise = drawn
        legal = jnp.argmax(jnp.where(side.mask(state), noise, -2), axis=1)
        return side.step(key, state, legal if env.spec.discrete else noise)

    shape = STEPS, count, env.spec.num_actions or len(env.spec.action_low)
    noise = jax.random.uniform(jax.random.key(0), shape, minval=-1)
    drawn = jax.random.split(jax.random.fold_in(key, 1), STEPS), noise
    state = jax.jit(side.reset)(jax.random.fold_in(key, 2))
    play = jax.jit(lambda *given: jax.lax.scan(one, *given)).lower(state, drawn).compile()
    return lambda: jax.block_until_ready(play(state, drawn))


def rate(play: Callable[[], Any], count: int) -> float:
    """Steps per second of CPU time."""
    began, calls = time.process_time(), 0
    while (spent := time.process_time() - began) < SECONDS:
        play()
        calls += 1
    return calls * STEPS * count / spent


def measure(name: str, count: int, key: jax.Array) -> dict[str, float]:
    env = Env.create(name)
    suite, _, own_name = env.name.partition("/")
    sides = SIDES[suite](own_name, lambda key: jax.random.split(key, count))
    sides = [("adapter", adapter(env, count)), *sides]
    players = [(label, player(side, env, count, key)) for label, side in sides]
    turns = [[rate(play, count) for _, play in players] for _ in range(TURNS)]
    best: dict[str, float] = collections.defaultdict(float)
    for (label, _), rates in zip(players, zip(*turns, strict=True), strict=True):
        best[label] = max(best[label], statistics.median(rates))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--threefry", action="store_true")
    arguments = parser.parse_args()
    key = jax.random.key(0) if arguments.threefry else stream_key(0, Stream.TRAIN)
    print("| Steps per CPU second | Adapter | The suite's own | Ratio | No resets | Ratio |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in arguments.names:
        best = measure(name, arguments.envs, key)
        ours, others = best["adapter"], (best.get(label) for label in ("own", "bare"))
        cells = (f"{other:,.0f} | {ours / other:.0%}" if other else " | " for other in others)
        print(f"| {name} | {ours:,.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
