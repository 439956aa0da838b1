"""Measure Tug-of-War: its combat against recorded games, its players, and its speed.

Writes results/tug_of_war.json. For timings, run it alone on one core:
`taskset -c 0 python scripts/experiments/tug_of_war.py`.
"""

import itertools
import json
import time
from pathlib import Path

import jax
import numpy as np

from espjax.envs.tug_of_war import Params, TugOfWar, combat, game, opponents

# Games of the original, from the osu-xai/abp repository. "301" is 3 marine, 0 baneling and
# 1 immortal buildings. Attacker by wave, defender by wave, defender's base from wave 2 on.
RECORDED = (
    ("020 020 030 030", "000 000 000 000", (1840, 1680, 1440)),
    ("300 300 500", "000 000 020", (1607, 1392)),
    ("300 400 400", "000 200 200", (1779, 1003)),
    ("300 500 500", "000 001 001", (1762, 883)),
    ("300 300 301 301", "000 010 010 030", (1641, 1162, 496)),
    ("200 200 200 200", "000 000 000 000", (1740, 1140, 385)),
    ("300 300 300", "000 000 000", (1605, 700)),
    ("500 500 500", "000 000 000", (1350, 0)),
    ("001 001 001", "000 000 000", (1456, 198)),
)
ENV = TugOfWar()
play_wave = jax.jit(jax.vmap(combat.play_wave, (0, None, 0)))


def replay(attacker: str, defender: str, games: int = 100) -> np.ndarray:
    """Both top bases' health after each wave, [waves, games, sides]."""
    battle = jax.vmap(game.new_game)(np.zeros(games, int)).battle
    random, spread, history = np.random.default_rng(0), Params().luck, []
    for owned in zip(attacker.split(), defender.split(), strict=True):
        buildings = np.array([[list(map(int, top)), [0, 0, 0]] for top in owned])
        luck = random.uniform(1 - spread, 1 + spread, (games, 2, 2)).astype(np.float32)
        battle = play_wave(battle, buildings, luck)
        history.append(battle.base_health[..., 0])
    return np.array(history)


def match(player: str, opponent: str, batch: int, games: int) -> dict[str, float]:
    """Play whole games, `batch` at a time, each for 40 steps whenever it ends."""
    params = Params(opponent=opponent)

    def step(carry: tuple, keys: jax.Array) -> tuple:
        action = opponents.PLAYERS[player](keys[0], carry[0])
        observation, state, reward, over, *_ = ENV.step(keys[1], carry[1], action, params)
        return (observation, state), (reward, over)

    def play(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(key, (params.max_steps_in_episode, 2))
        rewards, over = jax.lax.scan(step, ENV.reset(key, params), keys)[1]
        return rewards[over.argmax()], over.argmax() + 1

    keys = jax.random.split(jax.random.key(0), (games // batch, batch))
    start = time.process_time()
    compiled = jax.jit(jax.vmap(play)).lower(keys[0]).compile()
    ready = time.process_time()
    rewards, waves = np.concatenate([np.array(compiled(some)) for some in keys], axis=1)
    steps = games * params.max_steps_in_episode
    return {
        "wins": round(float(np.mean(rewards == 1)), 4),
        "draws": round(float(np.mean(rewards == 0.5)), 4),
        "waves": round(float(waves.mean()), 1),
        "compile_cpu_seconds": round(ready - start, 1),
        "cpu_microseconds_per_wave": round((time.process_time() - ready) / steps * 1e6, 1),
    }


def main() -> None:
    results: dict[str, object] = {"jax": jax.__version__}
    for attacker, defender, recorded in RECORDED:
        health = replay(attacker, defender)[1:, :, 1]
        ours = [f"{wave.mean():.0f} +- {wave.std():.0f}" for wave in health]
        results[f"{attacker} against {defender}"] = {"recorded": recorded, "ours": ours}
    for pair in itertools.combinations_with_replacement(["scripted", "random"], 2):
        results[" against ".join(pair)] = match(*pair, batch=64, games=2048)
    text = json.dumps(results, indent=1) + "\n"
    path = Path(__file__).parents[2] / "results" / "tug_of_war.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    print(text)


if __name__ == "__main__":
    main()
