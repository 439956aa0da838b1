"""A fixed controller that lands about nine times in ten."""

import jax
import jax.numpy as jnp

from espjax.envs.lunar_lander.engines import IDLE, LEFT, MAIN, RIGHT

DEAD_BAND = 0.05


def heuristic(observation: jax.Array) -> jax.Array:
    """The action [...] of Gymnasium's demonstration controller.

    Args:
        observation: [..., 8].
    """
    x, y, x_speed, y_speed, angle, spin, right, left = jnp.moveaxis(observation, -1, 0)
    airborne = right + left == 0
    # Lean towards the pad, and stay high while far from it. Once down, only brake.
    lean = jnp.clip(x / 2 + x_speed, -0.4, 0.4)
    turn = airborne * ((lean - angle) / 2 - spin)
    climb = (airborne * (0.55 * jnp.abs(x) - y) - y_speed) / 2
    steer = jnp.where(turn > DEAD_BAND, LEFT, jnp.where(turn < -DEAD_BAND, RIGHT, IDLE))
    return jnp.where(climb > jnp.maximum(jnp.abs(turn), DEAD_BAND), MAIN, steer).astype(jnp.int32)
