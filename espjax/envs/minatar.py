"""The names of the actions and channels of gymnax's MinAtar games, and Breakout's features."""

from typing import Any

import jax
import numpy as np

from espjax.envs.features import Feature, Step, indicator, terminal

_ACTIONS = ("do nothing", "left", "up", "right", "down", "fire")  # `action_set` picks from these
_CHANNELS = {
    "Asterix": ("player", "enemy", "trail", "treasure"),
    "Breakout": ("paddle", "ball", "trail", "brick"),
    "Freeway": ("chicken", "car", *(f"speed-{speed} trail" for speed in range(1, 6))),
    "Seaquest": (
        *("own submarine", "own stern", "own bullet", "trail", "enemy bullet"),
        *("enemy fish", "enemy submarine", "oxygen gauge", "diver gauge", "diver"),
    ),
    "SpaceInvaders": (
        *("cannon", "alien", "alien moving left", "alien moving right"),
        *("own bullet", "enemy bullet"),
    ),
}


def _bricks_broken(name: str, row: int) -> Feature:
    def read(step: Step) -> jax.Array:
        return (step.state.brick_map[row] > step.next_state.brick_map[row]).sum()

    return Feature(f"{name} bricks broken", read, weight=1.0)


def _ball_returned(step: Step) -> jax.Array:
    """Whether the ball bounced off the paddle. Directions 0 and 1 are upwards."""
    came_down = (step.state.ball_y == 8) & (step.state.ball_dir >= 2)
    return came_down & (step.next_state.ball_dir < 2)


_BREAKOUT = (
    _bricks_broken("top", 1),
    _bricks_broken("middle", 2),
    _bricks_broken("bottom", 3),
    Feature("balls returned", _ball_returned, sign=1),
    terminal("ball lost", sign=-1),
    indicator("steps behind the bricks", lambda state: state.ball_y == 0),
)
FEATURE_SETS = {"Breakout-MinAtar": {"rally": _BREAKOUT}}  # they read gymnax's states


def names(env: Any) -> dict[str, Any]:
    """The traits that name a game's actions and channels."""
    return {
        "action_names": tuple(_ACTIONS[action] for action in np.asarray(env.action_set)),
        "observation_names": _CHANNELS.get(env.name.removesuffix("-MinAtar"), ()),
    }
