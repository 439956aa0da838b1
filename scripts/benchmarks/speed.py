"""Time espjax beside its peers, on the same work, interleaved in one run.

    python scripts/benchmarks/speed.py    # the figures of docs/performance.md, on this machine
    python scripts/benchmarks/speed.py --algorithm ppo --env Acrobot-v1 --seeds 128

rejax is installed from PyPI into a folder of its own, and runs on espjax's JAX. Another peer joins
with `--peer NAME=COMMAND`: it gets a case as JSON in its last argument, and for each line of input
trains it and prints {"seconds": ..., "return": ...}. Cases already in the output are skipped.
gpu.py is the command for a GPU.
"""

import argparse
import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import platformdirs

WORKERS = Path(__file__).parent / "workers"
# PureJaxRL's defaults, with the 64-64 layers to which rejax's DQN is fixed. Images are flattened,
# as both peers do.
COMMON = {
    "agent.discount": 0.99,
    "agent.layer_norm": False,
    "agent.learning_rate": 2.5e-4,
    "agent.hidden": [64, 64],
    "agent.channels": [],
    "loop.eval_episodes": 8,
}
DQN = COMMON | {
    "agent.activation": "relu",
    "agent.target_period": 50,
    "agent.exploration_fraction": 0.5,
    "agent.epsilon_end": 0.05,
    "loop.num_envs": 10,
    "loop.steps_per_update": 10,
    "loop.batch_size": 128,
    "loop.buffer_size": 10_000,
    "loop.warmup_steps": 200,
}
PPO = COMMON | {
    "agent.activation": "tanh",
    "agent.epochs": 4,
    "agent.minibatches": 4,
    "agent.max_grad_norm": 0.5,
    "agent.final_rate_fraction": 1.0,  # rejax does not anneal
    "loop.num_envs": 4,
    "loop.rollout_length": 128,
}
WORK = {"dqn": DQN, "ppo": PPO}
ESP = {"agent.combiner_hidden": [32]}
STEPS = {"dqn": 30_720, "ppo": 51_200}  # at 16 seeds, on small observations
ENVS = ["CartPole-v1", "Acrobot-v1", "Breakout-MinAtar"]
COLOURS = {"espjax": "#0072B2", "rejax": "#E69F00", "PureJaxRL": "#999999"}
# rejax, the gymnax that it needs, and those of their dependencies that espjax lacks.
REJAX = "rejax==0.1.3 gymnax==0.0.9 distrax tfp-nightly"
REJAX += " attrs cloudpickle decorator dm-tree gast six wrapt"
REJAX_FOLDER = platformdirs.user_cache_path("espjax") / "peers"
FRESH = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # several processes share a GPU
    "PYTHONWARNINGS": "ignore",
}


class Worker:
    """A process that trains a case once from cold, and again whenever asked."""

    def __init__(self, command, case):
        began = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(
            [*command, json.dumps(case)], env=os.environ | FRESH, **pipes
        )
        self.case, self.first, self.warm = case, self.train(), []
        self.whole = time.perf_counter() - began

    def train(self):
        print(file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise ChildProcessError(
                f"{shlex.join(map(str, self.process.args[:-1]))} gave no result"
            )
        return json.loads(answer)

    def finish(self):
        self.process.stdin.close()
        usage, warm = os.wait4(self.process.pid, 0)[2], statistics.median(self.warm)
        return {
            "steps_per_second": round(self.case["seeds"] * self.case["steps"] / warm),
            "compile_seconds": round(self.first["seconds"] - warm, 1),
            "process_seconds": round(self.whole, 1),
            "peak_mib": usage.ru_maxrss // 1024,
            "final_return": round(self.first["return"], 1),
            "network": self.first.get("network"),
        }


def install_rejax(folder):
    if not (folder / "ready").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade"]
        subprocess.run([*install, "--target", folder, *REJAX.split()], check=True)
        imported = [sys.executable, "-c", "import gymnax, rejax"]
        subprocess.run(imported, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)
        (folder / "ready").touch()


def peer_commands(options):
    rejax = ["env", f"PYTHONPATH={options.rejax}", sys.executable, WORKERS / "rejax_worker.py"]
    given = (peer.split("=", 1) for peer in options.peer)
    return {"rejax": rejax} | {name: shlex.split(line) for name, line in given}


def entrants(key, peers, spread, esp):
    """The command and the case of each library, given the algorithm, env, seeds and steps."""
    case = key | {"work": WORK[key["algorithm"]], "spread": spread}
    ours = [sys.executable, WORKERS / "espjax_worker.py"]
    found = {"espjax": (ours, case)} | {name: (peer, case) for name, peer in peers.items()}
    if esp and key["algorithm"] == "dqn":
        found["espjax esp_dqn"] = ours, case | {"algorithm": "esp_dqn", "work": DQN | ESP}
    return found


def race(key, workers, repeats):
    """Time workers in turn: a row for each."""
    for _, worker in itertools.product(range(repeats), workers.values()):
        worker.warm.append(worker.train()["seconds"])
    return [key | {"library": name} | worker.finish() for name, worker in workers.items()]


def measure(algorithm, env, seeds, peers, repeats):
    slower = max(1, seeds // 16) * (4 if "MinAtar" in env else 1)
    steps = STEPS[algorithm] * (10 if seeds == 1 else 1) // slower
    key = {"algorithm": algorithm, "env": env, "seeds": seeds, "steps": steps}
    found = entrants(key, peers, spread=True, esp=seeds == 16)
    if (env, seeds) == (ENVS[0], 16):
        plain = entrants(key, peers, spread=False, esp=False)
        found |= {f"{name}, one vmap": plain[name] for name in peers}
    return race(key, {name: Worker(*entrant) for name, entrant in found.items()}, repeats)


def plot(rows, path):
    speeds = rows.pivot_table("steps_per_second", ["algorithm", "env", "seeds"], "library")
    speeds = speeds.filter(items=COLOURS)
    ratios = speeds.div(speeds.drop(columns="espjax").max(axis=1), axis=0).iloc[::-1, ::-1]
    ratios.index = [f"{a.upper()}, {env}, {n} seed{'s' * (n > 1)}" for a, env, n in ratios.index]
    axes = ratios.plot.barh(color=COLOURS, width=0.8, figsize=(7, 0.45 * len(ratios) + 1))
    axes.bar_label(axes.containers[-1], fmt="%.2f×", padding=2, fontsize=8)
    axes.axvline(2, color="black", linewidth=0.7, linestyle=":")
    axes.set_xlabel("Steady steps per second, relative to the faster peer at its best")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(reverse=True, frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    axes.figure.savefig(path, dpi=110, bbox_inches="tight")


def peer_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--rejax", type=Path, default=REJAX_FOLDER, metavar="FOLDER")
    return parser


def main():
    parser = peer_parser(__doc__)
    parser.add_argument("--algorithm", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--env", nargs="+", default=ENVS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[16, 1, 128])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/speed_cpu.csv"))
    options = parser.parse_args()
    install_rejax(options.rejax)

    rows = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    for seeds, env, algorithm in itertools.product(options.seeds, options.env, options.algorithm):
        if (algorithm, env, seeds) not in {(r["algorithm"], r["env"], r["seeds"]) for r in rows}:
            new = measure(algorithm, env, seeds, peer_commands(options), options.repeats)
            print(pd.DataFrame(new).to_string(index=False), flush=True)
            rows += new
            pd.DataFrame(rows).to_csv(options.out, index=False)
    plot(pd.DataFrame(rows), options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
