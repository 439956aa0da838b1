"""Train rejax with its published settings, and print each evaluation; see ../score.py.

It gets a CPU device per core, which is its fastest way, and is evaluated greedily, 20 times.
"""

import json
import os
import sys
from unittest import mock

name, case = sys.argv[1], json.loads(sys.argv[2])
os.environ["JAX_NUM_CPU_DEVICES"] = str(min(len(case["seeds"]), len(os.sched_getaffinity(0))))

import distrax  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import rejax  # noqa: E402
from jax.sharding import Mesh, PartitionSpec  # noqa: E402
from rejax.evaluate import evaluate  # noqa: E402

# The values of rejax's configs/gymnax, but for the interval between evaluations.
TANH, SWISH = {"activation": "tanh"}, {"activation": "swish"}
EPSILON = {"eps_start": 1, "eps_end": 0.05, "exploration_fraction": 0.5}
PPO = {
    "agent_kwargs": TANH, "num_envs": 5, "num_steps": 100, "num_epochs": 5, "num_minibatches": 5,
    "learning_rate": 7.5e-4, "max_grad_norm": 0.5, "total_timesteps": 100_000, "gae_lambda": 0.95,
    "clip_eps": 0.2, "ent_coef": 0.01, "vf_coef": 0.5,
}  # fmt: skip
DQN = EPSILON | {
    "agent": "DuelingQNetwork", "agent_kwargs": SWISH, "num_envs": 10, "batch_size": 100,
    "max_grad_norm": 10, "learning_rate": 1e-3, "num_epochs": 5, "total_timesteps": 100_000,
    "ddqn": True,
}  # fmt: skip
SAC = {
    "agent_kwargs": TANH, "num_envs": 5, "buffer_size": 10_000, "fill_buffer": 1000,
    "batch_size": 256, "learning_rate": 1e-3, "num_epochs": 2, "total_timesteps": 50_000,
    "polyak": 0.95,
}  # fmt: skip
PQN = EPSILON | {
    "num_envs": 16, "num_steps": 128, "num_minibatches": 16, "max_grad_norm": 10,
    "learning_rate": 3e-4, "num_epochs": 5, "total_timesteps": 524_288, "td_lambda": 0.9,
}  # fmt: skip
PUBLISHED = {
    "CartPole-v1": {
        "ppo": PPO,
        "dqn": DQN | {"buffer_size": 50_000, "fill_buffer": 5000, "polyak": 0.98},
        "sac": SAC | {"target_entropy_ratio": 0.7},
        "pqn": PQN,
    },
    "Acrobot-v1": {
        "ppo": PPO | {"normalize_observations": True},
        "dqn": DQN | {"buffer_size": 10_000, "fill_buffer": 1000, "target_update_freq": 200},
        "sac": SAC | {"target_entropy_ratio": 0.1},
        "pqn": PQN,
    },
    "Pendulum-v1": {
        "ppo": PPO | {
            "agent_kwargs": SWISH, "num_envs": 100, "num_epochs": 10, "num_minibatches": 10,
            "learning_rate": 1e-3, "max_grad_norm": 10, "gamma": 0.995, "ent_coef": 0.0,
            "normalize_observations": True,
            "total_timesteps": 750_000,  # what its 150,000 come to, at its evaluation interval
        },
        "sac": SAC | {
            "agent_kwargs": SWISH, "num_envs": 1, "fill_buffer": 256, "learning_rate": 0.01,
            "num_epochs": 1, "total_timesteps": 10_000, "polyak": 0.98,
            "target_entropy_ratio": None, "normalize_observations": True,
        },
        "td3": {
            "actor_kwargs": SWISH, "critic_kwargs": dict(SWISH), "num_envs": 1,
            "buffer_size": 10_000, "fill_buffer": 1000, "batch_size": 100, "learning_rate": 1e-3,
            "num_epochs": 1, "total_timesteps": 10_000, "polyak": 0.95, "max_grad_norm": 100,
            "exploration_noise": 0.3, "target_noise": 0.2, "target_noise_clip": 0.5,
            "policy_delay": 2, "normalize_observations": True,
        },
    },
}  # fmt: skip


def report(step, score):
    sys.stdout.write(json.dumps({"step": int(step), "score": float(score)}) + "\n")
    sys.stdout.flush()


def greedy_return(algorithm, state, key):
    task = algorithm.env, algorithm.env_params, case["episodes"]
    with mock.patch.object(distrax.Distribution, "sample", lambda self, **_: self.mode()):
        score = evaluate(algorithm.make_act(state), key, *task)[1].mean()
    jax.debug.callback(report, state.global_step, score)
    return score


settings = {"env": case["env"], "gamma": 0.99} | PUBLISHED[case["env"]][name]
settings |= {"eval_freq": settings["total_timesteps"] // 20, "skip_initial_evaluation": True}
algorithm = rejax.get_algo(name).create(**settings).replace(eval_callback=greedy_return)
train = jax.vmap(lambda seed: algorithm.train(jax.random.PRNGKey(seed))[1])
if jax.device_count() > 1:
    mesh, seeds = Mesh(jax.devices(), ("seeds",)), PartitionSpec("seeds")
    train = jax.shard_map(train, mesh=mesh, in_specs=seeds, out_specs=seeds, check_vma=False)
jax.block_until_ready(jax.jit(train)(np.array(case["seeds"])))
