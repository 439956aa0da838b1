"""A few steps and one update on fixed keys, as one function with a result for each program.

Its trace gives each program's digest. Its results stand in for the digests where another version
of JAX, or another kind of device, traces the same code in another way.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax import rollout
from espjax._jax.bit_width import in_32_bits
from espjax._jax.keys import Stream, as_threefry, stream_key
from espjax.agents import Agent
from espjax.envs import Env, EnvBatch, shaping
from espjax.loops import Loop
from espjax.loops.base import init_agent, update_agent
from espjax.training.tracing import Inputs
from espjax.types import PyTree, Transition

_ENVS, _STEPS = 4, 8
_STEPS_IN_PYTHON = 64  # No digest sees a simulator's code, so only these steps show an edit.


@functools.partial(jax.jit, static_argnames="task")
def probe(inputs: Inputs, loop: Loop, task: Env | None) -> dict[str, jax.Array]:
    """A summary of each program's results: [groups, 4].

    `task` is what `without_shaping` gives, and takes its parameters from `inputs`.
    """
    agent, env, key = inputs.agent, inputs.env, stream_key(inputs.seed, Stream.INIT)
    first, steps = _play(env, key)
    results = {"features": _summary(steps.features, steps.feature_discounts)}
    if task is None:
        results |= _of_task(first, steps)
    else:
        results |= _of_task(*_play(task.replace(params=env.params), key))
        results["shaping"] = _summary(steps.reward)
    return results | _of_agent(agent, loop, env.spec, as_threefry(key), first, steps)


def without_shaping(env: Env) -> Env | None:
    """The environment inside any shaping, by which runs are scored; None if there is no shaping."""
    inner = env.gymnax
    while isinstance(inner, shaping.ShapedReward | shaping.PotentialShaping):
        inner = inner._env
    return None if inner is env.gymnax else Env.create(inner, env.params).replace(params=None)


def _play(env: Env, key: jax.Array) -> tuple[EnvBatch, Transition]:
    """Where the environments start, and their steps [time, envs] under fixed legal actions."""
    spec, length = env.spec, _STEPS_IN_PYTHON if env.simulator else _STEPS

    def step(envs: EnvBatch, given: tuple) -> tuple[EnvBatch, Transition]:
        time, noise = given
        if spec.discrete:
            legal = spec.legal(envs.observation, envs.mask)
            action = jnp.int32((noise if legal is None else jnp.where(legal, noise, -2)).argmax(-1))
        else:
            action = spec.clip(noise)
        return env.step(jax.random.fold_in(key, time), envs, action)

    first = env.reset(key, _ENVS)
    noise = _fixed_numbers(length, _ENVS, spec.num_actions or len(spec.action_low))
    return first, jax.lax.scan(step, first, (np.arange(length), noise))[1]


def _of_task(first: EnvBatch, steps: Transition) -> dict[str, jax.Array]:
    outcomes = steps.next_observation, steps.reward, steps.terminated, steps.truncated
    return {"reset": _summary(*first.seen), "step": _summary(*outcomes, steps.next_mask)}


@in_32_bits
def _of_agent(
    agent: Agent, loop: Loop, spec: Any, key: jax.Array, first: EnvBatch, steps: Transition
) -> dict[str, jax.Array]:
    state = init_agent(agent, key, spec)
    exploring, greedy = rollout.acting(agent, state), rollout.greedy(agent, state)
    memory = jax.tree.map(lambda x: jnp.stack([x] * _ENVS), greedy.initial_carry)
    actions = [policy.step(key, memory, *first.seen) for policy in (exploring, greedy)]

    def filled(path: tuple, like: jax.ShapeDtypeStruct) -> jax.Array:
        values = getattr(steps, getattr(path[-1], "name", ""), None)
        return jnp.resize(1 if values is None else values, like.shape).astype(like.dtype)

    like = loop.batch_like(spec, jax.tree.map(lambda x: x[0], steps).replace(carry=memory))
    after, _ = update_agent(agent, state, jax.tree.map_with_path(filled, like))
    before, moved = (_weights(each.params) for each in (state, after))
    changes = jax.tree.map(lambda new, old: jnp.float32(new) - old, moved, before)
    return {
        "init": _summary(before),
        "act": _summary(*actions),
        "update": _summary(changes, _floats(after.optimizer_state)),
    }


def _weights(params: PyTree) -> list[jax.Array]:
    """Without any statistics, whose counts would swamp the weights."""
    return _floats(params | {"statistics": None} if isinstance(params, dict) else params)


def _floats(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def _summary(*groups: PyTree) -> jax.Array:
    """For each group of arrays, its root mean square and three weighted sums of about that size."""
    rows = []
    for leaves in filter(None, map(jax.tree.leaves, groups)):
        values = jnp.concatenate([jnp.float32(leaf).ravel() for leaf in leaves])
        phases = jnp.arange(values.size) % 1009 * np.array([[0.7], [1.3], [2.9]], np.float32)
        sums = jnp.vstack([values**2, values * jnp.cos(phases)]).sum(axis=1)
        rows.append(sums.at[0].power(0.5) / max(values.size, 1) ** 0.5)
    return jnp.array(rows, jnp.float32).reshape(-1, 4)


def _fixed_numbers(*shape: int) -> np.ndarray:
    """Irregular numbers between -1 and 1, which no version of any library changes."""
    return (np.arange(np.prod(shape)) ** 2 * 37 % 101 / 50 - 1).astype(np.float32).reshape(shape)
