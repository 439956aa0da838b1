"""Episodes within a rollout.

Args:
    done: [time, ...], true on the last step of each episode.
"""

import jax
import jax.numpy as jnp

from espjax.ops.losses import discounted_sums
from espjax.types import Scalar


def episode_starts(done: jax.Array) -> jax.Array:
    """The time at which the episode of each step began: [time, ...]."""
    after = jnp.where(done, jnp.indices(done.shape)[0] + 1, 0)
    return jax.lax.cummax(jnp.roll(after, 1, axis=0).at[0].set(0), axis=0)


def episode_ages(done: jax.Array) -> jax.Array:
    """How many steps of its episode came before each step: [time, ...]."""
    return jnp.indices(done.shape)[0] - episode_starts(done)


def episode_returns(rewards: jax.Array, discount: Scalar, done: jax.Array) -> jax.Array:
    """R(τ) = Σ_t γ^t r_t of the whole episode, at each of its steps.

    Args:
        rewards: [time, ...], as is the result.
    """
    to_go = discounted_sums(rewards, discount, done)
    return jnp.take_along_axis(to_go, episode_starts(done), axis=0)


def next_actions(actions: jax.Array, done: jax.Array, drawn: jax.Array) -> jax.Array:
    """Sarsa's a': the action taken next, or `drawn` where the episode or the rollout ended.

    Args:
        actions: [time, ..., *action_shape], those taken.
        drawn: the same shape, drawn from the policy in each next state.
    """
    cut = jnp.asarray(done, bool).at[-1].set(True)
    cut = jnp.expand_dims(cut, range(cut.ndim, actions.ndim))
    return jnp.where(cut, drawn, jnp.roll(actions, -1, axis=0))
