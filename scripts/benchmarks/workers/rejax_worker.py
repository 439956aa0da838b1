"""Time rejax on one case. It needs rejax's folder on its path; see ../speed.py."""

import json
import os
import sys
import time

case = json.loads(sys.argv[1])
if case["spread"]:  # a CPU device per core, which must be asked for before JAX starts
    os.environ["JAX_NUM_CPU_DEVICES"] = str(min(case["seeds"], len(os.sched_getaffinity(0))))

import gymnax  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import rejax  # noqa: E402
from gymnax.wrappers import FlattenObservationWrapper  # noqa: E402
from jax.sharding import Mesh, PartitionSpec  # noqa: E402
from rejax.evaluate import evaluate  # noqa: E402

work = case["work"]
env, params = gymnax.make(case["env"])
env = FlattenObservationWrapper(env) if len(env.observation_space(params).shape) > 1 else env
common = {
    "env": env,
    "env_params": params,
    "total_timesteps": case["steps"],
    "eval_freq": case["steps"],
    "skip_initial_evaluation": True,
    "num_envs": work["loop.num_envs"],
    "learning_rate": work["agent.learning_rate"],
    "gamma": work["agent.discount"],
}
layers = {"activation": work["agent.activation"]}
if case["algorithm"] == "dqn":
    algorithm, own = rejax.DQN, {
        "buffer_size": work["loop.buffer_size"],
        "fill_buffer": work["loop.warmup_steps"],
        "batch_size": work["loop.batch_size"],
        "target_update_freq": work["agent.target_period"] * work["loop.steps_per_update"],
        "exploration_fraction": work["agent.exploration_fraction"],
        "eps_end": work["agent.epsilon_end"],
        "polyak": 0.0,
        "ddqn": False,
    }  # fmt: skip
else:
    layers["hidden_layer_sizes"] = work["agent.hidden"]
    algorithm, own = rejax.PPO, {
        "num_steps": work["loop.rollout_length"],
        "num_epochs": work["agent.epochs"],
        "num_minibatches": work["agent.minibatches"],
        "max_grad_norm": work["agent.max_grad_norm"],
    }  # fmt: skip
# `create` copies its arguments, which gymnax's wrappers do not survive.
FlattenObservationWrapper.__deepcopy__ = lambda self, _: self
algorithm = algorithm.create(**common, **own, agent_kwargs=layers)


def final_return(algorithm, state, key):
    episodes, limit = work["loop.eval_episodes"], params.max_steps_in_episode
    return evaluate(algorithm.make_act(state), key, env, params, episodes, limit)[1].mean()


algorithm = algorithm.replace(eval_callback=final_return)
train = jax.vmap(lambda key: algorithm.train(key)[1][-1])
if case["spread"] and jax.device_count() > 1:
    mesh, seeds = Mesh(jax.devices(), ("seeds",)), PartitionSpec("seeds")
    train = jax.shard_map(train, mesh=mesh, in_specs=seeds, out_specs=seeds, check_vma=False)
keys = jax.random.split(jax.random.PRNGKey(0), case["seeds"])
train = jax.jit(train)

for _ in sys.stdin:
    began = time.perf_counter()
    score = float(np.asarray(train(keys)).mean())
    print(json.dumps({"seconds": time.perf_counter() - began, "return": score}), flush=True)
