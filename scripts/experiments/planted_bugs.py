"""Audit healthy agents and agents with a planted bug, and write results/planted_bugs.md.

python scripts/experiments/planted_bugs.py [--seeds 2] [--only WORD] [--runs runs/planted]

Trained runs and finished audits are kept in --runs, so the same command goes on where it stopped.
Delete that folder to start afresh.
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import planted_tasks as tasks

import espjax
from espjax.envs.lunar_lander import heuristic
from espjax.envs.lunar_lander.rewards import FEATURES
from espjax.store import files

RESULTS = Path(__file__).parents[2] / "results" / "planted_bugs.md"
# The audit cannot know whether the reward or the declaration is the one at fault, and names both.
RIGHT_FINDING = {
    "sensor": "sensor",
    "reward sign": "declaration",
    "swapped actions": "swapped actions",
    "missing feature": "missing feature",
    "false declaration": "declaration",
    "idle policy": "no better",
}
SENSOR, SIGN, SWAP, MISSING, FALSE, IDLE = RIGHT_FINDING


class Case(NamedTuple):
    name: str
    make: Callable[[], espjax.Run]
    bug: str = ""  # its kind
    held_out: bool = False  # it was written after the audit's rules were fixed


def healthy(folder: Path, seeds: int) -> Iterator[Case]:
    policies = [
        ("dam", tasks.dam_keeper, tasks.Dam(), False),
        ("CartPole", tasks.balancer, "CartPole-v1", False),
        ("Lunar Lander", heuristic, "LunarLander-v3", False),
        ("bakery", tasks.baker, tasks.Bakery(), True),
        ("Pendulum", tasks.swinger, "Pendulum-v1", True),
    ]
    for task, policy, env, held_out in policies:
        yield Case(
            f"{task}, a rule", lambda p=policy, e=env: espjax.from_policy(p, e), "", held_out
        )
    learners = [
        ("dam", "esp_dqn", "planted_tasks:Dam", False),
        ("CartPole", "esp_dqn", "CartPole-v1", False),
        ("CartPole", "dqn", "CartPole-v1", False),
        ("Pendulum", "sac", "Pendulum-v1", False),
        ("bakery", "esp_dqn", "planted_tasks:Bakery", False),
        ("dam", "ppo", "planted_tasks:Dam", True),
        ("CartPole", "ppo", "CartPole-v1", True),
        ("Acrobot", "dqn", "Acrobot-v1", True),
    ]
    for task, algorithm, env, held_out in learners:
        for seed in range(seeds):

            def trained(
                algorithm=algorithm, env=env, seed=seed, out=folder / f"{task}-{algorithm}"
            ):
                return espjax.train(espjax.preset(algorithm, env), seeds, out=out)[seed]

            yield Case(f"{task}, {algorithm}, seed {seed}", trained, "", held_out)


def buggy() -> Iterator[Case]:
    """Each bug is a name, a kind, and the arguments of `espjax.from_policy`."""
    dam, bakery = (tasks.dam_keeper, tasks.Dam()), (tasks.baker, tasks.Bakery())
    lander, pendulum = "LunarLander-v3", "Pendulum-v1"
    no_floods = tasks.SALES, tasks.LOW_WATER
    cheap_floods = *no_floods, dataclasses.replace(tasks.FLOODS, weight=-2)
    cheap_loaves = dataclasses.replace(tasks.BAKERY[0], weight=1), *tasks.BAKERY[1:]
    good_fuel = [dataclasses.replace(f, sign=1) if "main" in f.name else f for f in FEATURES]
    good_baking = [dataclasses.replace(f, sign=1) if "baked" in f.name else f for f in tasks.BAKERY]
    no_speed = [feature for feature in FEATURES if feature.name != "speed"]
    Dam, Bakery = tasks.DamParams, tasks.BakeryParams

    def mirrored(observation):
        return jnp.array([0, 3, 2, 1])[heuristic(observation)]

    def backwards(observation):
        return -tasks.swinger(observation)

    used = [
        ("dam, the gauge stops at 0.6", SENSOR, *dam, Dam(highest_reading=0.6)),
        ("Pendulum, the spin saturates", SENSOR, tasks.swinger, tasks.ClippedPendulum()),
        ("dam, a flood is rewarded", SIGN, *dam, Dam(flood_cost=-20.0)),
        ("bakery, waste is rewarded", SIGN, *bakery, Bakery(waste_cost=-0.5)),
        ("dam, the turbine and spillway are swapped", SWAP, *dam, Dam(swapped=True)),
        ("Lunar Lander, the side engines are swapped", SWAP, mirrored, lander),
        ("dam, no feature for floods", MISSING, *dam, None, no_floods),
        ("bakery, no feature for lost customers", MISSING, *bakery, None, tasks.BAKERY[:3]),
        ("dam, a flood is said to cost 2, not 20", FALSE, *dam, None, cheap_floods),
        ("Lunar Lander, fuel is said to be good", FALSE, heuristic, lander, None, good_fuel),
        ("CartPole, always push left", IDLE, lambda _: 0, "CartPole-v1"),
        ("Pendulum, no torque", IDLE, lambda _: 0.0, pendulum),
    ]
    held_out = [
        ("bakery, the calendar is dead", SENSOR, *bakery, Bakery(knows_the_day=False)),
        ("dam, low water is rewarded", SIGN, *dam, Dam(low_water_cost=-0.5)),
        ("Pendulum, the motor is wired backwards", SWAP, backwards, pendulum),
        ("Lunar Lander, no feature for speed", MISSING, heuristic, lander, None, no_speed),
        ("bakery, a loaf is said to earn 1, not 3", FALSE, *bakery, None, cheap_loaves),
        ("MountainCar, always coast", IDLE, lambda _: 1, "MountainCar-v0"),
        ("dam, the gauge stops at 0.4", SENSOR, *dam, Dam(highest_reading=0.4)),
        ("dam, a flood earns 1", SIGN, *dam, Dam(flood_cost=-1.0)),
        ("CartPole, left and right are swapped", SWAP, lambda o: ~tasks.balancer(o), "CartPole-v1"),
        ("dam, no feature for sales", MISSING, *dam, None, (tasks.FLOODS, tasks.LOW_WATER)),
        ("bakery, baking is said to be good", FALSE, *bakery, None, good_baking),
        ("bakery, always bake 8", IDLE, lambda _: 2, tasks.Bakery()),
    ]
    for is_held_out, bugs in (False, used), (True, held_out):
        for name, kind, *arguments in bugs:
            yield Case(name, functools.partial(espjax.from_policy, *arguments), kind, is_held_out)


def audited(case: Case, folder: Path) -> dict:
    path = folder / "audits" / f"{case.name}.json"
    if not path.exists():
        result = espjax.audit(case.make())
        first = result.findings[0].kind if result.findings else ""
        record = {"return": result.performance.mean_return, "verdict": result.verdict}
        files.write(path, json.dumps(record | {"finding": first, "cause": result.cause}))
    record = json.loads(path.read_text(encoding="utf-8"))
    print(case.name, *record.values(), sep=" | ", flush=True)
    return record


def report(results: dict[Case, dict]) -> str:
    def table(header: list[str], rows: list[list]) -> str:
        lines = header, ["---"] * len(header), *rows
        return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)

    def count(cases: list[Case], passes: Callable[[Case], bool]) -> str:
        return f"{sum(map(passes, cases))} of {len(cases)}"

    def tally(name: str, cases: list[Case]) -> list[str]:
        good, bad = [c for c in cases if not c.bug], [c for c in cases if c.bug]
        return [
            name,
            count(good, lambda case: results[case]["verdict"] == "sound"),
            count(bad, lambda case: results[case]["verdict"] == "sound"),
            count(bad, lambda case: results[case]["finding"] == RIGHT_FINDING[case.bug]),
        ]

    totals = [
        tally("all", list(results)),
        tally("used to set the rules", [case for case in results if not case.held_out]),
        tally("held out", [case for case in results if case.held_out]),
    ]
    rows = [
        [c.name, c.bug, "yes" * c.held_out, f"{r['return']:.1f}", r["verdict"], r["finding"]]
        for c, r in results.items()
    ]
    parts = (
        "# Audits of healthy agents and planted bugs",
        table(["agents", "healthy and sound", "buggy and sound", "right first finding"], totals),
        table(["agent", "planted bug", "held out", "return", "verdict", "first finding"], rows),
        "Each is `espjax.audit` at its defaults. A healthy agent is a rule, or a preset's "
        "run whatever it scores. The held-out cases were written after the audit's rules were "
        "fixed. For a wrong reward sign, the right finding is that the rewards contradict a "
        "declared sign. Without a declaration, nothing says what the reward should have been. "
        "Every buggy agent is a fixed rule with a fault, and so is audited post hoc.",
        "Made by `python scripts/experiments/planted_bugs.py` on "
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}.",
    )
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--only", help="Audit only the cases with this word, and write nothing.")
    parser.add_argument("--runs", type=Path, default=Path("runs/planted"))
    options = parser.parse_args()
    cases = [*buggy(), *healthy(options.runs, options.seeds)]
    results = {c: audited(c, options.runs) for c in cases if (options.only or "") in c.name}
    if not options.only:
        RESULTS.write_text(report(results), encoding="utf-8")


if __name__ == "__main__":
    main()
