"""Pictures of an environment's state. Each is a function `draw(ax, state, params)`.

Args:
    state: one state of the environment, without a batch axis.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from espjax.envs import Env, EnvBatch
from espjax.envs.wrapping import innermost
from espjax.figures.drawings import classic_control, grid_world, lunar_lander, tug_of_war
from espjax.figures.drawings.observations import draw_observation

Draw = Callable[[Axes, Any, Any], None]

_BY_CLASS: dict[tuple[str, str], Draw] = {
    ("gymnax", "Acrobot"): classic_control.draw_acrobot,
    ("gymnax", "CartPole"): classic_control.draw_cart_pole,
    ("gymnax", "ContinuousMountainCar"): classic_control.draw_mountain_car,
    ("gymnax", "MountainCar"): classic_control.draw_mountain_car,
    ("gymnax", "Pendulum"): classic_control.draw_pendulum,
    ("espjax", "GridWorld"): grid_world.draw,
    ("espjax", "LunarLander"): lunar_lander.draw,
    ("espjax", "TugOfWar"): tug_of_war.draw,
}


def lookup(env: Env) -> Draw | None:
    """The environment's own `draw` method, or else our drawing for its class or a base class."""
    if callable(own := getattr(env.gymnax, "draw", None)):
        return own
    bases = type(innermost(env.gymnax)).__mro__
    names = ((base.__module__.partition(".")[0], base.__name__) for base in bases)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)


def draw_position(ax: Axes, env: Env, position: EnvBatch) -> None:
    """Draw one state, or its observation if the state is unknown or has no drawing."""
    state = position.state if position.state is None else env.inner_state(position.state)
    if state is not None and (draw := lookup(env)):
        draw(ax, state, env.params)
    elif (picture := rendered(env, position)) is not None:
        ax.imshow(picture)
        ax.set_axis_off()
    else:
        draw_observation(ax, position.observation, env.traits.observation_names)


def rendered(env: Env, position: EnvBatch) -> np.ndarray | None:
    """What a Python simulator's own `render` shows of one state, if anything."""
    if position.state is None or not env.simulator:
        return None
    return innermost(env.gymnax).picture(env.inner_state(position.state), env.params)
