"""Time everything around the training step, at ordinary size and at ten times that.

Writes results/commands.md. Commands are timed as whole processes, after one run that fills an
empty compilation cache.
"""

import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

HOME = Path(tempfile.mkdtemp())
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(HOME / "cache")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"

import numpy as np  # noqa: E402
import psutil  # noqa: E402

import espjax  # noqa: E402
from espjax.store import checkpoints  # noqa: E402
from espjax.store.folder import Shard  # noqa: E402
from espjax.training.machine import Machine  # noqa: E402
from espjax.training.request import Request  # noqa: E402
from espjax.training.schedule import Schedule  # noqa: E402
from espjax.training.wave import LiveWave  # noqa: E402

TRAIN = "train esp_dqn CartPole-v1 --steps 2000"
SWEEP = (
    'algorithm = "esp_dqn"\nenv = "CartPole-v1"\nsteps = 2000\nseeds = 8\n[sample]\ncount = {}\n'
)
SWEEP += "agent.learning_rate = {{ log_uniform = [1e-4, 1e-2] }}\n"
COMMANDS = {  # a number in braces is multiplied by ten for the larger size
    "train, 8 seeds": TRAIN + " --seeds {8} --out seeds{1}",
    "train, 2,000 steps": "train esp_dqn CartPole-v1 --steps {2000} --seeds 8 --out steps{1}",
    "sweep, 8 runs": "sweep {1}.toml --out sweep{1}",
    "sweep --dry-run, 8,000 runs": "sweep {1000}.toml --dry-run",
    "status, 8 runs": "status seeds{1}",
    "report --out, 8 runs": "report seeds{1} --out report.html",
    "explain, of 8 runs": "explain seeds{1}",
    "audit, 1,000 states": "audit seeds1 --seed 0 --states {1000}",
    "evaluate, 8 runs": "evaluate seeds{1}",
    "summarize, of 8 runs": "summarize seeds{1}",
    "compare, of 8 runs": "compare seeds{1} seeds{1} --seed 0 --seed 1",
    "export, of 8 runs": "export seeds{1} --seed 0 --out policy{1}.bin",
    "watch, of 8 runs": "watch seeds{1} --out episode.gif",
}
PLAYING = "explain", "evaluate", "summarize", "compare", "watch"


def command(line):
    """Its seconds and peak MiB."""
    began, quiet = time.perf_counter(), subprocess.DEVNULL
    words = [sys.executable, "-m", "espjax", *shlex.split(line)]
    process = psutil.Popen(words, cwd=HOME, stdout=quiet, stderr=quiet)
    peak = 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == 0, line
    return time.perf_counter() - began, peak >> 20


def seconds(work, repeats=3):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    work()
    return statistics.median(once() for _ in range(repeats))


def started_wave(experiment, seeds=8):
    machine = Machine.local()
    schedule = Schedule(Request([experiment], [(0, {})], range(seeds)), None, machine, Shard())
    wave = LiveWave(schedule.own[0], schedule, machine.devices, ThreadPoolExecutor(machine.threads))
    wait(wave.start())
    return wave


def command_rows():
    for count in (1, 10, 1000, 10_000):
        (HOME / f"{count}.toml").write_text(SWEEP.format(count))
    cold = command(f"{TRAIN} --seeds 8 --out cold")[0]
    compiled = set(HOME.glob("cache/jit_advance*"))
    warm = command(f"{TRAIN} --seeds 20-27 --set agent.learning_rate=0.005 --out warm")[0]
    new = len(set(HOME.glob("cache/jit_advance*")) - compiled)
    facts = [
        f"`espjax --help`: {statistics.median(command('--help')[0] for _ in range(5)):.2f} s.",
        f"`espjax {TRAIN} --seeds 8`: {cold:.1f} s with an empty cache. With other seeds and "
        f"another learning rate: {warm:.1f} s, and {new} training steps compiled.",
    ]
    rows = []
    for name, line in COMMANDS.items():
        cells = []
        for k in (1, 10):
            scaled = re.sub(r"\{(\d+)\}", lambda size, k=k: str(int(size[1]) * k), line)
            if line.startswith("audit") or (line.startswith(PLAYING) and k == 1):
                command(scaled)  # to compile
            cells.append("{:.1f} s, {} MiB".format(*command(scaled)))
        rows.append([f"`{name.replace(',', '`,', 1)}", *cells])
        print(rows[-1], flush=True)
    return rows, facts


def python_rows():
    dqn, run = espjax.preset("dqn", "CartPole-v1"), espjax.load(HOME / "steps10")[0]
    observations = np.random.default_rng(0).uniform(-0.2, 0.2, (100_000, 4))

    def evaluation(k):
        wave = started_wave(dqn.set({"loop.eval_episodes": 16 * k}))
        wait(wave.advance(wave.loop.iterations // 2))
        return lambda: wait(wave.evaluate())

    def checkpoint(k):
        wave = started_wave(dqn, 8 * k)
        wait(wave.advance(100))
        return lambda: checkpoints.save(HOME / "checkpoint.npz", wave.arrays())

    cases = {
        "An evaluation of 8 seeds, 16 episodes": evaluation,
        "A checkpoint of 8 seeds": checkpoint,
        "`load` and every agent, 8 runs": lambda k: lambda: list(espjax.load(HOME / f"seeds{k}")),
        "`explain`, 10,000 decisions": lambda k: (
            lambda: espjax.explain(run, observations[: 10_000 * k])
        ),
    }
    return [[name, *(f"{seconds(case(k)):.3f} s" for k in (1, 10))] for name, case in cases.items()]


def buffer_fact():
    dqn = espjax.preset("dqn", "CartPole-v1").set(
        {"loop.steps": 10**7, "loop.warmup_steps": 500_000}
    )
    waves = [started_wave(dqn.set({"loop.buffer_size": size})) for size in (50_000, 500_000)]
    for wave in waves:
        wait(wave.advance(500_000 // wave.loop.num_envs))
    rounds = [
        [seconds(lambda w=w: wait(w.advance(w.iteration + 300)), 1) for w in waves]
        for _ in range(7)
    ]
    change = statistics.median(large / small for small, large in rounds) - 1
    return (
        f"A full buffer of 500,000 instead of 50,000 changes DQN's time per step by {change:+.0%}."
    )


def overhead_fact(algorithm):
    experiment = espjax.preset(algorithm, "CartPole-v1")
    espjax.train(experiment, 8, steps=2048, progress=False)
    spent = {"advance": 0.0}
    advance = LiveWave.advance

    def timed(wave, stop):
        began = time.perf_counter()
        wait(futures := advance(wave, stop))
        spent["advance"] += time.perf_counter() - began
        return futures

    LiveWave.advance, began = timed, time.perf_counter()
    espjax.train(experiment, 8, out=tempfile.mkdtemp(dir=HOME))
    LiveWave.advance, total = advance, time.perf_counter() - began
    return (
        f"Default `{algorithm}` on CartPole, 8 seeds, compiled: {total:.1f} s, of which "
        f"{1 - spent['advance'] / total:.1%} is outside the training step "
        "(starting, progress, evaluation and storing)."
    )


def main():
    rows, facts = command_rows()
    rows += python_rows()
    facts += [buffer_fact(), *map(overhead_fact, ("dqn", "ppo", "esp_dqn"))]
    lines = [
        "# Commands at ordinary size and at ten times that\n",
        f"From `python scripts/benchmarks/commands.py`, on {Machine.local()}; the machine is "
        "described under [Performance](../docs/performance.md). Commands are whole processes with "
        "a filled compilation cache, on `esp_dqn` and CartPole.\n",
        "| What, at ordinary size | Ordinary | Ten times |\n|---|---|---|",
        *("| " + " | ".join(row) + " |" for row in rows),
        "",
        *(f"- {fact}" for fact in facts),
    ]
    Path("results/commands.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
