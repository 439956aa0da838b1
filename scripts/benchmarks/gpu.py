"""Check and time espjax on one NVIDIA GPU. It needs no network, and ends within ten minutes.

    python scripts/benchmarks/gpu.py --prepare    # once, with a network: installs rejax
    python scripts/benchmarks/gpu.py --rehearse   # on a CPU: tiny, and no speed is judged
    python scripts/benchmarks/gpu.py              # on the GPU

It races the peers, times each GPU mechanism on and off, compares the returns of the fused and plain
networks, repeats commands with fresh compilations, and checks the kernel's numbers. Each result is
written as it comes, to speed_gpu.csv, mechanisms_gpu.csv, checks_gpu.csv and networks_gpu.csv.
A part that fails does not stop the others, and a check that compared nothing says "not run".
The second peer joins with `--peer`; see speed.py.
"""

import collections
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
]
SWITCHED = RACES[:4]
# PPO's rollout is one block already, so it has no blocks to turn off.
MECHANISMS = {"dqn": ["kernel", "blocks", "hoisting"], "ppo": ["kernel", "hoisting"]}
# With replay, samples of a batch meet in one entry of the table.
REPEATED = ["ppo Acrobot-v1", "esp_dqn CartPole-v1", "q_learning GridWorld-v0 --variant replay"]
COMPARED = ["dqn", "esp_dqn", "ppo"]
LEAST_LEAD, MOST_ESP_COST, LEAST_GAIN = 2.0, 1.5, 1.3
REHEARSAL_SEEDS, REHEARSAL_STEPS = 2, 1024
CORES = len(os.sched_getaffinity(0))
DEVICE = "import jax; print(f'{jax.devices()[0].device_kind}, jax {jax.__version__}')"


class Report:
    """A new row replaces that of the same case and device, and leaves the others in the file."""

    def __init__(self, folder, device):
        self.folder, self.device, self.checks = folder, device, []

    def timings(self, name, rows):
        self._write(name, rows, ["algorithm", "env", "seeds", "library"])

    def check(self, name, passed, found):
        """`passed` is None for a check that had nothing to compare."""
        outcome = "not run" if passed is None else "passed" if passed else "FAILED"
        print(f"{outcome:7} {name}: {found}", flush=True)
        self.checks.append({"check": name, "outcome": outcome, "found": found})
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
    errors = pd.read_csv(report.folder / out)["error"].dropna()  # it fails if one is too large
    found = f"{len(errors)} kernels, off by at most {errors.max():.1e}"
    report.check(
        "kernel against the plain network",
        True if len(errors) else None,
        found if len(errors) else "the kernel needs a Hopper card",
    )


def race_peers(report, options):
    def entrants(key):
        return speed.entrants(key, peers, spread=False, esp=key["env"] == "CartPole-v1")

    peers = speed.peer_commands(options)
    if len(peers) < 2:
        report.check("race against a second peer", None, "none was given with --peer")
    cases = [RACES[0], RACES[4], RACES[6]] if options.rehearse else RACES  # one of each kind
    for name, rows in timed(report, options, cases, entrants):
        report.timings("speed_gpu.csv", rows)
        speeds = {row["library"]: row["steps_per_second"] for row in rows}
        ours, esp = speeds.pop("espjax", None), speeds.pop("espjax esp_dqn", None)
        if ours and esp:
            cheap = None if options.rehearse else ours / esp <= MOST_ESP_COST
            report.check(f"{name}: cost of ESP", cheap, f"{ours / esp:.2f}× DQN")
        leads = {peer: ours / rate for peer, rate in speeds.items() if ours}
        ahead = min(leads.values()) >= LEAST_LEAD if leads and not options.rehearse else None
        found = ", ".join(f"{lead:.2f}× {peer}" for peer, lead in leads.items())
        report.check(f"{name}: speed", ahead, found or "there is nobody to compare")


def switch_mechanisms(report, options):
    """A mechanism earns its place if `espjax.train` is clearly faster with it in some case."""

    def entrants(key):
        command, case = speed.entrants(key, {}, spread=False, esp=False)["espjax"]
        each = {f"no {name}": [name] for name in MECHANISMS[key["algorithm"]]}
        return {name: (command, case | {"off": off}) for name, off in ({"all": []} | each).items()}

    gains = {mechanism: {} for mechanism in MECHANISMS["dqn"]}
    cases = SWITCHED[:2] if options.rehearse else SWITCHED
    for name, rows in timed(report, options, cases, entrants):
        report.timings("mechanisms_gpu.csv", rows)
        by_name = {row["library"]: row for row in rows}
        for mechanism, found in gains.items():
            on, off = by_name.get("all"), by_name.get(f"no {mechanism}")
            if on and off and (mechanism != "kernel" or on["network"] == "fused"):
                later = on["compile_seconds"] - off["compile_seconds"]
                found[name] = on["steps_per_second"] / off["steps_per_second"], later
    for mechanism, found in gains.items():
        judged = found and not options.rehearse
        report.check(
            f"gain of the {mechanism}",
            max(gain for gain, _ in found.values()) >= LEAST_GAIN if judged else None,
            "; ".join(f"{k}: {gain:.2f}×, {s:+.1f} s to start" for k, (gain, s) in found.items())
            or "it did not run on this device",
        )


def timed(report, options, cases, entrants):
    """Each case's name and rows. Entrants compile side by side, and are then timed alone."""
    tiny = {"seeds": REHEARSAL_SEEDS, "steps": REHEARSAL_STEPS} if options.rehearse else {}
    keys = [dict(zip(("algorithm", "env", "seeds", "steps"), c, strict=True)) | tiny for c in cases]
    for heat in in_heats(keys, max(1, CORES // len(entrants(keys[0])))):
        with ThreadPoolExecutor(CORES) as pool:
            started = [
                {name: pool.submit(speed.Worker, *each) for name, each in entrants(key).items()}
                for key in heat
            ]
        for key, jobs in zip(heat, started, strict=True):
            name, workers = "{algorithm}, {env}, {seeds} seeds".format(**key), {}
            for library, job in jobs.items():
                if error := job.exception():
                    report.check(f"{name}: {library}", False, f"did not start: {error}")
                else:
                    workers[library] = job.result()
            try:
                rows = speed.race(key, workers, repeats=1 if key["seeds"] >= 1024 else 3)
            except ChildProcessError as error:
                report.check(name, False, f"did not finish: {error}")
                continue
            if rows:
                yield name, rows


def in_heats(items, size):
    return (items[first : first + size] for first in range(0, len(items), size))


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

    def train(algorithm, off):
        case = {"algorithm": algorithm, "off": off, "seeds": seeds, "changes": changes}
        return json.loads(python(speed.WORKERS / "returns_worker.py", json.dumps(case)))

    with ThreadPoolExecutor(CORES) as pool:
        jobs = {a: [pool.submit(train, a, off) for off in ([], ["kernel"])] for a in COMPARED}
        for (algorithm, pair), part in itertools.product(jobs.items(), ("final", "mean")):
            both = [job.result() for job in pair]
            (mean, margin), (other, other_margin) = (interval(each[part]) for each in both)
            ran = ["+".join(each["networks"]) for each in both]
            diverged = sum(each["diverged"] for each in both)
            agree = not diverged and abs(mean - other) <= margin + other_margin
            report.check(
                f"{algorithm}, {part} return over {seeds} seeds",
                agree if ran == ["fused", "plain"] else None,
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
    "race": race_peers,
    "mechanisms": switch_mechanisms,
    "returns": compare_paths,
    "repeat": repeat_commands,
    "kernel": check_kernel,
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
    counts = collections.Counter(row["outcome"] for row in report.checks)
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    print(f"Checks on {device}: {outcomes}. See {folder}.")
    return "FAILED" in counts


if __name__ == "__main__":
    sys.exit(main())
