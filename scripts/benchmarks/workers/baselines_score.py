"""Train Stable-Baselines3 or SBX with RL Zoo's settings, and print each evaluation for score.py.

It gets a process per core, which is its fastest way. The seeds of a process share its imports, and
take turns from one of their 20 evaluations to the next.
"""

import importlib
import json
import os
import subprocess
import sys
import threading
import warnings

library, name, case = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
task, cores = case["env"].removeprefix("gymnasium/"), sorted(os.sched_getaffinity(0))
if len(cores) > 1:
    shares = (case | {"seeds": case["seeds"][i :: len(cores)]} for i in range(len(cores)))
    commands = (
        ["taskset", "-c", str(core), sys.executable, *sys.argv[:3], json.dumps(share)]
        for core, share in zip(cores, shares, strict=True)
    )
    sys.exit(max(process.wait() for process in [*map(subprocess.Popen, commands)]))

from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402

# The steps, the environments and the settings in rl_zoo3 2.9.2.
DQN = {"gamma": 0.99, "policy_kwargs": {"net_arch": [256, 256]}}
PUBLISHED = {
    ("CartPole-v1", "PPO"): (100_000, 8, {
        "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20,
        "learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left,
    }),
    ("CartPole-v1", "DQN"): (50_000, 1, DQN | {
        "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000,
        "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128,
        "exploration_fraction": 0.16, "exploration_final_eps": 0.04,
    }),
    ("LunarLander-v3", "PPO"): (1_000_000, 16, {
        "n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4,
        "ent_coef": 0.01,
    }),
    ("LunarLander-v3", "DQN"): (100_000, 1, DQN | {
        "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0,
        "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1,
        "exploration_fraction": 0.12, "exploration_final_eps": 0.1,
    }),
}  # fmt: skip
steps, count, settings = PUBLISHED[task, name]
turns = [threading.Semaphore(number == 0) for number in range(len(case["seeds"]))]


def train(number, seed):
    def evaluate(*_):
        if (step := model.num_timesteps) % (steps // 20) < count:
            score = evaluate_policy(model, trial, case["episodes"])[0]
            os.write(1, f"{json.dumps({'step': step, 'score': float(score)})}\n".encode())
            turns[(number + 1) % len(turns)].release()
            turns[number].acquire()
        return True

    turns[number].acquire()
    algorithm = getattr(importlib.import_module(library), name)
    model = algorithm("MlpPolicy", make_vec_env(task, count, seed), seed=seed, **settings)
    trial = make_vec_env(task, case["episodes"], 10_000 + 100 * seed)
    model.learn(steps, evaluate)
    turns[(number + 1) % len(turns)].release()


warnings.simplefilter("ignore")
threads = [threading.Thread(target=train, args=each) for each in enumerate(case["seeds"])]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
