"""What explanations need to know of an environment: whether it is random, and its bounds."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax._jax.keys import is_key
from espjax.envs.adapter.env import Env, EnvBatch
from espjax.envs.adapter.observations import part_at
from espjax.envs.adapter.stepping import shows_final_state
from espjax.envs.adapter.trees import depends_on
from espjax.envs.features import Feature, Step
from espjax.simulators import spaces
from espjax.types import PyTree

# These always draw random numbers, which have no effect while one parameter is zero.
_NOISE: dict[str, Callable[[Any], Any]] = {
    "gymnax.environments.classic_control.acrobot.Acrobot": lambda params: params.torque_noise_max,
    "espjax.envs.grid_world.GridWorld": lambda params: params.slip,
}


def is_deterministic(env: Env) -> bool:
    """Whether no step can depend on its random key. The start of an episode may still do so.

    This is read from the traced step, since sample rollouts could all miss a rare event.
    """
    kind = type(env.gymnax)
    if noise := _NOISE.get(f"{kind.__module__}.{kind.__name__}"):
        return not noise(env.params)

    if env.simulator or not shows_final_state(env.form.convention):
        return False

    def whole_state(step: Step) -> jax.Array:
        return jnp.asarray(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(step.next_state)))

    spec = env.spec
    action = np.zeros(1, np.int32) if spec.discrete else np.zeros((1, len(spec.action_low)), "f")

    def outcome(key: jax.Array, envs: EnvBatch) -> PyTree:
        watched = env.replace(features=(*env.features, Feature("state", whole_state)))
        moved, step = watched.step(key, envs, action)
        # The inner state may come from a random reset, so only the wrappers' states are returned.
        inner = set(map(id, jax.tree.leaves(env.inner_state(moved.state))))
        return step, [leaf for leaf in jax.tree.leaves(moved.state) if id(leaf) not in inner]

    key = jax.eval_shape(jax.random.key, 0)
    envs = jax.eval_shape(lambda key: env.reset(key, 1), key)
    if any(map(is_key, jax.tree.leaves(envs))):
        return False
    return not depends_on(lambda key: outcome(key, jax.tree.map(jnp.zeros_like, envs)), key)


def observation_bounds(env: Env) -> np.ndarray:
    """The declared lowest and highest value of each entry: [2, entries]. Infinite if unknown."""
    size = math.prod(env.spec.observation_shape)
    try:
        space = env.gymnax.observation_space(env.params)
        paths = (path for path, _ in jax.tree.leaves_with_path(env.layout.like))
        bounds = np.hstack(
            [spaces.bounds(part_at(space, path, lambda s: s.spaces)) for path in paths]
        )
    except (NotImplementedError, AttributeError, LookupError, TypeError, ValueError):  # or none
        bounds = np.zeros((2, 0))
    return bounds if bounds.shape == (2, size) else np.repeat([[-np.inf], [np.inf]], size, axis=1)
