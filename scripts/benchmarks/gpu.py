"""Check and time espjax on one NVIDIA GPU. It needs no network, and ends within ten minutes.

    python scripts/benchmarks/gpu.py --prepare    # once, with a network: installs rejax
    python scripts/benchmarks/gpu.py --rehearse   # on a CPU: tiny, and no speed is judged
    python scripts/benchmarks/gpu.py              # on the GPU

It compares the fused kernel with the plain network, races the peers, repeats commands with fresh
compilations, and compares the returns of the two paths. Each result is written as it comes, to
speed_gpu.csv, checks_gpu.csv and networks_gpu.csv. A part that fails does not stop the others.
For `--peer`, see speed.py.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import speed
from scipy import stats

# Algorithm, environment, seeds and steps. The slowest peer takes under 20 seconds on an H100.
RACES = [
    ("dqn", "CartPole-v1", 1024, 122_880),
    ("ppo", "CartPole-v1", 1024, 102_400),
    ("dqn", "CartPole-v1", 16, 102_400),
    ("ppo", "CartPole-v1", 16, 102_400),
    ("dqn", "Breakout-MinAtar", 256, 51_200),
    ("dqn", "Acrobot-v1", 1024, 122_880),
    ("ppo", "Acrobot-v1", 1024, 102_400),
    ("dqn", "Acrobot-v1", 16, 102_400),
    ("ppo", "Acrobot-v1", 16, 102_400),
]
# With replay, samples of a batch meet in one entry of the table.
REPEATED = ["ppo Acrobot-v1", "esp_dqn CartPole-v1", "q_learning GridWorld-v0 --variant replay"]
COMPARED = ["dqn", "esp_dqn", "ppo"]
LEAST_LEAD, MOST_ESP_COST = 2.0, 1.5
REHEARSAL_SEEDS, REHEARSAL_STEPS = 2, 1024
CORES = len(os.sched_getaffinity(0))
DEVICE = "import jax; print(f'{jax.devices()[0].device_kind}, jax {jax.__version__}')"


class Report:
    """A new row replaces that of the same case and device, and leaves the others in the file."""

    def __init__(self, folder, device):
        self.folder, self.device, self.checks = folder, device, []

    def timings(self, rows):
        self._write("speed_gpu.csv", rows, ["algorithm", "env", "seeds", "library"])

    def check(self, name, passed, found):
        print(f"{'ok    ' if passed else 'FAILED'} {name}: {found}", flush=True)
        self.checks.append({"check": name, "passed": bool(passed), "found": found})
        self._write("checks_gpu.csv", self.checks[-1:], ["check"])

    def attempt(self, name, work):
        try:
            work()
        except Exception as error:
            traceback.print_exc()
            self.check(name, False, f"did not finish: {error}")

    def _write(self, name, rows, key):
        path = self.folder / name
        earlier = [pd.read_csv(path)] if path.exists() else []
        table = pd.concat([*earlier, pd.DataFrame(rows).assign(device=self.device)])
        table.drop_duplicates([*key, "device"], keep="last").to_csv(path, index=False)


def python(*arguments):
    """What a fresh process prints."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | speed.FRESH
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def check_kernel(report, options):
    script, out = Path(__file__).with_name("networks.py"), "networks_gpu.csv"
    print(python(script, "--out", report.folder / out, *["--rehearse"] * options.rehearse))
    report.check("kernel against the plain network", True, f"see {out}")


def race_peers(report, options):
    """Entrants compile side by side, as many as there are cores. Each is then timed alone."""
    peers, fields = speed.peer_commands(options), ("algorithm", "env", "seeds", "steps")
    tiny = {"seeds": REHEARSAL_SEEDS, "steps": REHEARSAL_STEPS} if options.rehearse else {}
    keys = [dict(zip(fields, case, strict=True)) | tiny for case in RACES]
    if options.rehearse:  # each algorithm and each environment once
        keys = [keys[0], keys[4], keys[6]]
    size = max(1, CORES // (1 + len(peers)))
    for heat in (keys[first : first + size] for first in range(0, len(keys), size)):
        with ThreadPoolExecutor(CORES) as pool:
            started = [start(pool, key, peers) for key in heat]
        for key, workers in zip(heat, started, strict=True):
            name = "{algorithm}, {env}, {seeds} seeds".format(**key)
            report.attempt(
                name, functools.partial(judge, report, name, key, workers, options.rehearse)
            )


def start(pool, key, peers):
    found = speed.entrants(key, peers, spread=False, esp=key["env"] == "CartPole-v1")
    return {name: pool.submit(speed.Worker, *entrant) for name, entrant in found.items()}


def judge(report, name, key, started, rehearse):
    failed = {library: error for library, job in started.items() if (error := job.exception())}
    for library, error in failed.items():
        report.check(f"{name}: {library}", False, f"did not start: {error}")
    workers = {library: job.result() for library, job in started.items() if library not in failed}
    rows = speed.race(key, workers, repeats=1 if key["seeds"] >= 1024 else 3)
    report.timings(rows)
    speeds = {row["library"]: row["steps_per_second"] for row in rows}
    ours = speeds.pop("espjax")
    if esp := speeds.pop("espjax esp_dqn", None):
        report.check(
            f"{name}: cost of ESP",
            rehearse or ours / esp <= MOST_ESP_COST,
            f"{ours / esp:.2f}× DQN",
        )
    ahead = speeds and (rehearse or ours >= LEAST_LEAD * max(speeds.values()))
    leads = ", ".join(f"{ours / rate:.2f}× {peer}" for peer, rate in speeds.items())
    report.check(f"{name}: speed", ahead, leads or "no peer ran")


def repeat_commands(report, options):
    seeds, steps = (REHEARSAL_SEEDS, REHEARSAL_STEPS) if options.rehearse else (32, 50_000)

    def digest(command):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "runs"
            sizes = f"--seeds={seeds}", f"--steps={steps}"
            python("-m", "espjax", "train", *command.split(), *sizes, "--out", out)
            return hashlib.sha256((out / "curves.csv").read_bytes()).hexdigest()[:8]

    with ThreadPoolExecutor(CORES) as pool:
        jobs = {command: [pool.submit(digest, command) for _ in range(3)] for command in REPEATED}
        for command, three in jobs.items():
            found = [job.result() for job in three]
            name = f"three compilations of {command}"
            report.check(name, len(set(found)) == 1, f"curves.csv hashes to {', '.join(found)}")


def compare_paths(report, options):
    seeds, changes = (256, {})
    if options.rehearse:
        seeds, changes = REHEARSAL_SEEDS, {"loop.steps": REHEARSAL_STEPS}

    def train(algorithm, network):
        case = {"algorithm": algorithm, "network": network, "seeds": seeds, "changes": changes}
        return json.loads(python(speed.WORKERS / "returns_worker.py", json.dumps(case)))

    with ThreadPoolExecutor(CORES) as pool:
        jobs = {a: [pool.submit(train, a, path) for path in ("fused", "plain")] for a in COMPARED}
        for (algorithm, pair), part in itertools.product(jobs.items(), ("final", "mean")):
            both = [job.result() for job in pair]
            (mean, margin), (other, other_margin) = (interval(each[part]) for each in both)
            ran = ["+".join(each["networks"]) for each in both]
            sound = options.rehearse or ran == ["fused", "plain"]
            diverged = sum(each["diverged"] for each in both)
            report.check(
                f"{algorithm}, {part} return over {seeds} seeds",
                sound and not diverged and abs(mean - other) <= margin + other_margin,
                f"{ran[0]} {mean:.1f} ± {margin:.1f}, {ran[1]} {other:.1f} ± {other_margin:.1f}, "
                f"{diverged} diverged",
            )


def interval(values):
    """The mean, and half the width of its 95% interval."""
    return pd.Series(values).mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def give_up(report, minutes):
    report.check("time", False, f"stopped after {minutes:g} minutes; run the rest with --only")
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(1)


PARTS = {
    "kernel": check_kernel,
    "race": race_peers,
    "repeat": repeat_commands,
    "returns": compare_paths,
}


def main():
    parser = speed.peer_parser(__doc__)
    parser.add_argument("--prepare", action="store_true", help="install rejax, and stop")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="by default, results")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this long")
    options = parser.parse_args()
    if options.prepare:
        return speed.install_rejax(options.rejax)
    if "race" in options.only and not (options.rejax / "ready").exists():
        parser.error(f"rejax is not in {options.rejax}; run --prepare where there is a network.")
    os.environ["JAX_PLATFORMS"] = "cpu" if options.rehearse else "cuda,cpu"
    try:
        device = python("-c", DEVICE).strip()
    except subprocess.CalledProcessError:
        device = None
    if not (options.rehearse or (device and not device.startswith("cpu"))):
        parser.error("JAX finds no NVIDIA GPU. On a CPU, use --rehearse.")
    folder = options.out or Path(tempfile.mkdtemp() if options.rehearse else "results")
    folder.mkdir(parents=True, exist_ok=True)

    report = Report(folder, device)
    alarm = threading.Timer(60 * options.minutes, give_up, (report, options.minutes))
    alarm.daemon = True
    alarm.start()
    for name in options.only:
        began = time.perf_counter()
        report.attempt(name, functools.partial(PARTS[name], report, options))
        print(f"{name} took {time.perf_counter() - began:.0f} s", flush=True)
    failed = [row for row in report.checks if not row["passed"]]
    print(f"{len(failed)} of {len(report.checks)} checks failed on {device}; see {folder}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
