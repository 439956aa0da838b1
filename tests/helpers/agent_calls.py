"""Compiled calls of an agent, and a batch to give it."""

import functools

import jax
import numpy as np

from espjax import Spec, Transition

KEY = jax.random.key(0)
SPEC = Spec(observation_shape=(3,), num_actions=2)
update = jax.jit(lambda agent, state, batch: agent.update(state, batch))
q_values = jax.jit(lambda agent, *arguments: agent.q_values(*arguments))


@functools.partial(jax.jit, static_argnums=1)
def init(agent, spec=SPEC, seed=0):
    return agent.init(jax.random.key(seed), spec)


def random_batch(*shape):
    random = np.random.default_rng(0)
    return Transition(
        observation=random.normal(size=(*shape, 3)),
        action=random.integers(2, size=shape),
        reward=3 * random.normal(size=shape),
        next_observation=random.normal(size=(*shape, 3)),
        terminated=random.random(shape) < 0.3,
        truncated=random.random(shape) < 0.3,
    )


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
