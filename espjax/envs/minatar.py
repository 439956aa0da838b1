"""The names of the actions and channels of gymnax's MinAtar games."""

from typing import Any

import numpy as np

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


def names(env: Any) -> dict[str, tuple[str, ...]]:
    return {
        "action_names": tuple(_ACTIONS[action] for action in np.asarray(env.action_set)),
        "observation_names": _CHANNELS.get(env.name.removesuffix("-MinAtar"), ()),
    }
