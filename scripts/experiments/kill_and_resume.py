"""Kill training at random moments, repeat its command, and compare it with an unbroken run.

python scripts/experiments/kill_and_resume.py [--kills 20] [--seed 0]
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

from espjax.store.folder import Folder

# Each process is forked with these imported. None of them starts JAX's backend, as gymnax does.
PRELOADED = [
    *("espjax.cli", "espjax.store.folder", "espjax.agents", "rich.progress"),
    *("gymnasium", "matplotlib.pyplot", "seaborn"),
]
COMMON = "CartPole-v1 --seeds 4 --set agent.hidden=32,32 --set loop.evaluations=40"
COMMANDS = {
    "dqn": (12_000, "--set loop.batch_size=32 --set loop.buffer_size=4096 --set loop.num_envs=4"),
    "ppo": (15_360, "--set loop.rollout_length=32 --set loop.num_envs=4"),
}
MOMENTS = ["start-up", "training", "training", "checkpoint", "checkpoint"]


def command_line(arguments: list[str], log: Path) -> None:
    from espjax.cli import main

    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = ["espjax", *arguments]
    main()


def start(algorithm: str, out: Path, *options: str) -> BaseProcess:
    steps, own = COMMANDS[algorithm]
    words = [*f"train {algorithm} {COMMON} {own} --steps {steps}".split(), *options]
    process = multiprocessing.Process(
        target=command_line, args=([*words, "--out", str(out)], out.with_suffix(".log"))
    )
    process.start()
    return process


def wait_until(process: BaseProcess, condition: Callable[[], object]) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.001)


def saved_step(out: Path) -> int:
    return max(
        (step for wave in Folder(out).waves() for step in wave.checkpoint_steps()), default=0
    )


def kill_once(algorithm: str, out: Path, moment: str, step: float, chance: random.Random) -> bool:
    """Kill the command at such a moment, past `step`. Tells whether it was writing a checkpoint."""
    before, process = saved_step(out), start(algorithm, out, "--checkpoint-seconds", "0")
    if moment != "start-up":
        wait_until(process, lambda: saved_step(out) > max(step, before))
    if moment == "checkpoint":
        wait_until(process, lambda: list(out.glob("waves/*/checkpoint-*.partial")))
    time.sleep(chance.uniform(0, {"start-up": 2, "training": 0.3, "checkpoint": 0.002}[moment]))
    process.kill()
    process.join()
    if process.exitcode != -signal.SIGKILL:
        sys.exit(f"The command ended before its kill:\n{out.with_suffix('.log').read_text()}")
    return moment != "start-up" and any(out.glob("waves/*/checkpoint-*.partial"))


def finish(algorithm: str, out: Path) -> tuple[bytes, dict[str, bytes]]:
    """Run the command to its end, and give the bytes of its curves and of its agents."""
    process = start(algorithm, out)
    process.join()
    if process.exitcode:
        sys.exit(out.with_suffix(".log").read_text())
    (wave,) = Folder(out).waves()
    agents = wave.policy(wave.policy_steps()[-1])
    return (out / "curves.csv").read_bytes(), {k: array.tobytes() for k, array in agents.items()}


def check(algorithm: str, kills: int, chance: random.Random, scratch: Path) -> bool:
    unbroken, out = finish(algorithm, scratch / f"{algorithm}-unbroken"), scratch / algorithm
    steps = sorted(chance.uniform(0, 0.75 * COMMANDS[algorithm][0]) for _ in range(kills))
    moments = chance.sample((MOMENTS * kills)[:kills], kills)
    writing = sum(
        kill_once(algorithm, out, moment, step, chance)
        for moment, step in zip(moments, steps, strict=True)
    )
    last, same = saved_step(out), finish(algorithm, out) == unbroken
    print(
        f"{algorithm}: {kills} kills, {writing} of them during a checkpoint's write, the last "
        f"after step {last:,}. Curves and agents are {'bit-identical' if same else 'DIFFERENT'}.",
        flush=True,
    )
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED)
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        results = [check(name, options.kills, chance, Path(scratch)) for name in COMMANDS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
