"""Seconds until the median seed reaches a score, beside peers with their own published settings.

    python scripts/benchmarks/score.py                    # results/seconds_to_score.csv
    python scripts/benchmarks/score.py --env Breakout-MinAtar --seeds 3 --cpu-time

The clock runs from the start of a fresh process, with no compilation cache, to the first evaluation
at which the median over seeds has the score. Everybody plays 16 greedy episodes in an evaluation.
On `gymnasium/` tasks the peers are stable-baselines3 and sbx-rl, which you must have installed.

Another peer joins with `--peer NAME=COMMAND`. It gets {"env", "seeds", "episodes"} as JSON in its
last argument, and prints {"step": ..., "score": ...} for each seed at each evaluation, or nothing
if it has no settings for the task. Rows already in the output are skipped.
"""

import collections
import json
import math
import os
import queue
import shlex
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import psutil
import speed

# The score, our quickest agent, and the algorithms for which the peers publish settings.
TASKS = {
    "CartPole-v1": (495, "dqn", ("ppo", "dqn", "sac", "pqn")),
    "Acrobot-v1": (-80, "ppo", ("ppo", "dqn", "sac", "pqn")),
    "Pendulum-v1": (-170, "ppo", ("ppo", "sac", "td3")),
    "Breakout-MinAtar": (86, "pqn", ()),
    "gymnasium/CartPole-v1": (495, "dqn", ("PPO", "DQN")),
    "gymnasium/LunarLander-v3": (200, "dqn", ("PPO", "DQN")),
}
EPISODES = 16


def entrants(env, options):
    _, ours, theirs = TASKS[env]
    python, rejax = sys.executable, ["env", f"PYTHONPATH={options.rejax}"]
    found = {f"espjax {ours}": [python, speed.WORKERS / "espjax_score.py", ours]}
    for name in theirs:
        if not env.startswith("gymnasium/"):
            found[f"rejax {name}"] = [*rejax, python, speed.WORKERS / "rejax_score.py", name]
            continue
        for library in "stable_baselines3", "sbx":
            worker = speed.WORKERS / "baselines_score.py"
            found[f"{library} {name.lower()}"] = [python, worker, library, name]
    given = (peer.split("=", 1) for peer in options.peer)
    return found | {name: shlex.split(line) for name, line in given}


def relay(process, lines):
    """Pass on each evaluation, with the CPU time that its process had used. Then pass on None."""
    for line in process.stdout:
        lines.put((json.loads(line), sum(psutil.Process(process.pid).cpu_times()[:2])))
    lines.put(None)


def race(command, env, seeds, cpu_time, patience):
    """The first evaluation at which the median has the score, or else the last one."""
    began, lines, processes = time.perf_counter(), queue.Queue(), []
    for own in [[seed] for seed in seeds] if cpu_time else [seeds]:
        case = json.dumps({"env": env, "seeds": own, "episodes": EPISODES})
        pinned = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if cpu_time else []
        pipes = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | speed.FRESH}
        processes.append(subprocess.Popen([*pinned, *command, case], **pipes))
        threading.Thread(target=relay, args=(processes[-1], lines), daemon=True).start()

    evaluations, row = collections.defaultdict(list), {}
    for _ in processes:
        while not (row and (row["reached"] or row["seconds"] > patience)) and (line := lines.get()):
            (found := evaluations[line[0]["step"]]).append((line[0]["score"], line[1]))
            if len(found) == len(seeds):
                scores, used = zip(*found, strict=True)
                median = round(statistics.median(scores), 1)
                seconds = round(sum(used) if cpu_time else time.perf_counter() - began, 1)
                row = {"step": line[0]["step"], "median": median, "seconds": seconds}
                row["reached"] = statistics.median(scores) >= TASKS[env][0]
                print(" ", row, file=sys.stderr, flush=True)
    for process in processes:
        if status := process.poll():
            raise ChildProcessError(f"{shlex.join(map(str, process.args))} failed")
        for each in [*psutil.Process(process.pid).children(), process] if status is None else ():
            each.kill()
        process.wait()
    return row


def main():
    parser = speed.peer_parser(__doc__)
    parser.add_argument("--env", nargs="+", choices=TASKS, default=list(TASKS)[:3])
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as 'rejax ppo'")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3, help="each has seeds of its own")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="a process for each seed, all on one core, and the sum of their CPU seconds",
    )
    parser.add_argument(
        "--patience", type=float, default=math.inf, help="give up after about this many seconds"
    )
    parser.add_argument("--out", type=Path, default=Path("results/seconds_to_score.csv"))
    options = parser.parse_args()
    if not all(env.startswith("gymnasium/") for env in options.env):
        speed.install_rejax(options.rejax)

    rows = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    for env in options.env:
        for first in range(0, options.repeats * options.seeds, options.seeds):
            for name, command in entrants(env, options).items():
                key = {"env": env, "library": name, "first_seed": first, "seeds": options.seeds}
                key["clock"] = "CPU" if options.cpu_time else "wall"
                done = any(key.items() <= row.items() for row in rows)
                if done or name not in (options.only or [name]):
                    continue
                seeds = list(range(first, first + options.seeds))
                if row := race(command, env, seeds, options.cpu_time, options.patience):
                    rows.append(key | row)
                    print(rows[-1], flush=True)
                    pd.DataFrame(rows).to_csv(options.out, index=False)


if __name__ == "__main__":
    main()
