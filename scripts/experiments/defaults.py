"""Train the deep agents with their defaults on tasks without a preset: results/defaults.md.

Repeat the command to resume it. With rejax on the path, its PPO's defaults are put beside ours.
"""

import argparse
import fnmatch
import importlib.util
import json
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
from gymnax.wrappers.purerl import GymnaxWrapper
from unseen_tasks import TASKS, Task

import espjax
from espjax import analysis, presets, rollout

ROOT = Path(__file__).parents[2]
DISCRETE, CONTINUOUS = ("dqn", "esp_dqn", "pqn", "esp_pqn", "esp_vine", "ppo"), ("ppo", "sac")
RANDOM, PEER = "random", "rejax's PPO"
EPISODES = 100


def experiment(algorithm: str, task: Task):
    env, params = task.env()
    made = espjax.preset(algorithm, env, features=task.features, params=params)
    return made.set({"loop.evaluations": 1, "loop.eval_episodes": EPISODES})


def our_returns(algorithm: str, task: Task, seeds: range) -> list[float]:
    curves = espjax.train(experiment(algorithm, task), seeds=seeds).curves
    return curves.groupby("seed")["eval_return"].last(skipna=False).tolist()


def random_returns(task: Task) -> list[float]:
    env = experiment("ppo", task).env

    def policy(key, observation, mask=None):
        keys = jax.random.split(key, len(observation))
        return jax.vmap(env.gymnax.action_space(env.params).sample)(keys)

    return [float(rollout.evaluate(env, policy, jax.random.key(0), 1000)[:, 0].mean())]


class OneFlag(GymnaxWrapper):
    """A task as rejax expects it, with one flag for both kinds of ending."""

    def step(self, key, state, action, params=None):
        observation, state, reward, *ends, info = self._env.step(key, state, action, params)
        return observation, state, reward, ends[0] | ends[-1], info

    def __deepcopy__(self, memo):  # rejax copies its arguments, which a wrapper does not survive.
        return self


def peer_returns(task: Task, seeds: range) -> list[float]:
    """rejax's PPO with its own defaults and our budget. It is scored greedily, as ours are."""
    import distrax
    import rejax

    ours, (env, params) = experiment("ppo", task), task.env()
    steps = presets.defaults("ppo")[1].steps
    algorithm = rejax.PPO.create(
        env=OneFlag(env),
        env_params=params,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )

    def final_return(algorithm, state, key):
        def policy(key, observation, mask=None):
            return jax.vmap(algorithm.make_act(state), (0, None))(observation, key)

        with mock.patch.object(distrax.Distribution, "sample", lambda self, **_: self.mode()):
            return rollout.evaluate(ours.env, policy, key, EPISODES)[:, 0].mean()

    train = jax.jit(algorithm.replace(eval_callback=final_return).train)
    return [float(train(jax.random.PRNGKey(seed))[1][-1]) for seed in seeds]


def measure(tasks: dict[str, Task], options: argparse.Namespace) -> None:
    """Add what is missing to the file of returns."""
    seeds = range(options.seeds)
    peers = [PEER] if importlib.util.find_spec("rejax") else []
    for name, task in tasks.items():
        ours = DISCRETE if experiment("ppo", task).env.spec.discrete else CONTINUOUS
        for player in (RANDOM, *ours, *peers):
            done = {(row["task"], row["player"]) for row in read(options.returns)}
            if (name, player) in done or not fnmatch.fnmatch(f"{player} {name}", options.only):
                continue
            began = time.process_time()
            if player == RANDOM:
                returns = random_returns(task)
            else:
                returns = (
                    our_returns(player, task, seeds)
                    if player in ours
                    else peer_returns(task, seeds)
                )
            row = {"task": name, "player": player, "returns": returns}
            line = json.dumps(row | {"cpu_seconds": round(time.process_time() - began, 1)})
            with options.returns.open("a", encoding="utf-8") as file:
                print(line, file=file)
            print(line, flush=True)
            jax.clear_caches()


def read(path: Path) -> list[dict]:
    return list(map(json.loads, path.read_text("utf-8").splitlines())) if path.exists() else []


def scores(tasks: dict[str, Task], rows: list[dict]) -> pd.DataFrame:
    """A row for each run. Random play scores 0, and the best known return scores 1."""
    runs = pd.DataFrame(rows).explode("returns").astype({"returns": float})
    runs = runs[runs["task"].isin(tasks)]
    means = runs.groupby(["task", "player"])["returns"].mean().unstack()
    known = pd.Series({name: task.best for name, task in tasks.items()}, dtype=float)
    best = np.fmax(means.max(axis=1), known.reindex(means.index))
    runs = runs.assign(random=runs["task"].map(means[RANDOM]), best=runs["task"].map(best))
    score = (runs["returns"] - runs["random"]) / (runs["best"] - runs["random"])
    held_out = runs["task"].map(lambda name: tasks[name].held_out)
    runs = runs.assign(score=score.fillna(0).clip(0, 1), held_out=held_out)
    return runs[runs["player"] != RANDOM]


def table(runs: pd.DataFrame) -> str:
    players = [p for p in dict.fromkeys((*DISCRETE, *CONTINUOUS, PEER)) if p in {*runs["player"]}]
    by_player = runs.groupby("player")["score"]
    means = runs.pivot_table("score", "task", "player", sort=False)
    lines = means.map("{:.2f}".format, na_action="ignore")
    lines.loc["Mean"] = by_player.mean().map("{:.2f}".format)
    lines.loc["Runs below 0.5"] = by_player.agg(lambda s: f"{(s < 0.5).sum()} of {len(s)}")
    ends = runs.groupby("task")[["random", "best"]].first().map("{:.4g}".format)
    return analysis.to_markdown(lines[players].join(ends).fillna("").reset_index())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", help="a pattern, such as 'dqn Cart*'")
    parser.add_argument("--also", nargs="*", default=[], help="further tasks, as module:factory")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--returns", type=Path, default=ROOT / "runs" / "defaults.jsonl")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "defaults.md")
    options = parser.parse_args()
    tasks = TASKS | {name.rpartition(":")[2]: Task(name, None) for name in options.also}
    options.returns.parent.mkdir(exist_ok=True)
    measure(tasks, options)
    runs = scores(tasks, read(options.returns))
    # The text above the tables is written by hand.
    parts = [options.out.read_text("utf-8").partition("\n## ")[0]]
    for held_out, part in runs.groupby("held_out"):
        parts += [f"## Tasks that were {'set aside' if held_out else 'tuned on'}\n", table(part)]
    options.out.write_text("\n".join(parts), "utf-8")


if __name__ == "__main__":
    main()
