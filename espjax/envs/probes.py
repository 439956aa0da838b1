"""What can be learned of an environment without playing it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from espjax.envs.adapter import Env, EnvBatch, is_key
from espjax.envs.features import Feature, Step
from espjax.envs.observations import part_at
from espjax.envs.time_limits import varies
from espjax.types import PyTree

# These always draw random numbers, and a parameter can take away their effect.
_NOISE: dict[str, Callable[[Any], Any]] = {
    "gymnax.environments.classic_control.acrobot.Acrobot": lambda params: params.torque_noise_max,
    "espjax.envs.grid_world.GridWorld": lambda params: params.slip,
}


def is_deterministic(env: Env) -> bool:
    """Whether chance provably plays no part between an episode's start and its end.

    Rollouts that agree would not show it: they may all have missed something rare.
    """
    kind = type(env.gymnax)
    if noise := _NOISE.get(f"{kind.__module__}.{kind.__name__}"):
        return not noise(env.params)

    def whole_state(step: Step) -> jax.Array:
        if step.next_state is None:
            raise ValueError("Its own `step` keeps the state from view.")
        return jnp.asarray(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(step.next_state)))

    def outcome(key: jax.Array, envs: EnvBatch) -> PyTree:
        watched = env.replace(features=(Feature("state", whole_state),))
        moved, step = watched.step(key, envs, jnp.zeros(1, jnp.int32))
        # The inner state may be a fresh one, which chance does choose. A wrapper's is checked.
        inner = set(map(id, jax.tree.leaves(env.inner_state(moved.state))))
        return step, [leaf for leaf in jax.tree.leaves(moved.state) if id(leaf) not in inner]

    key = jax.eval_shape(jax.random.key, 0)
    envs = jax.eval_shape(lambda key: env.reset(key, 1), key)
    if any(map(is_key, jax.tree.leaves(envs))):
        return False
    return not varies(lambda key: outcome(key, jax.tree.map(jnp.zeros_like, envs)), key)


def observation_bounds(env: Env) -> np.ndarray:
    """The declared lowest and highest value of each entry: [2, entries]. Infinite if unknown."""
    size = math.prod(env.spec.observation_shape)
    try:
        space = env.gymnax.observation_space(env.params)
        paths = (path for path, _ in jax.tree.leaves_with_path(env.layout.like))
        bounds = np.hstack([_bounds(part_at(space, path, lambda s: s.spaces)) for path in paths])
    except (NotImplementedError, AttributeError, LookupError, TypeError):  # declared otherwise
        bounds = np.zeros((2, 0))
    return bounds if bounds.shape == (2, size) else np.repeat([[-np.inf], [np.inf]], size, axis=1)


def _bounds(space: Any) -> np.ndarray:
    if isinstance(space, spaces.Discrete):
        return np.array([[0.0], [space.n - 1]])
    if isinstance(space, spaces.Box):
        return np.array(
            [np.broadcast_to(end, space.shape).ravel() for end in (space.low, space.high)], float
        )
    raise NotImplementedError
