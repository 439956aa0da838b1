"""What each action does to the craft."""

import dataclasses

import jax

from espjax.envs.lunar_lander.craft import HULL_INERTIA, MASS, PIXEL, Craft, Pose
from espjax.envs.lunar_lander.vectors import Vector
from espjax.types import Scalar

ACTION_NAMES = ("do nothing", "fire left engine", "fire main engine", "fire right engine")
IDLE, LEFT, MAIN, RIGHT = range(4)


def fire(
    craft: Craft,
    pose: Pose,
    action: jax.Array,
    scatter: Vector,  # in pixels; Gymnasium's is uniform in -1 to 1
    main_power: Scalar,
    side_power: Scalar,
) -> Craft:
    """Apply the engines' impulse for one step.

    As in Gymnasium, the impulse is proportional to the nozzle's offset from the hinge. So the
    random scatter of that offset changes its size as well as its direction.
    """
    main = action == MAIN
    side = (action == RIGHT) * 1.0 - (action == LEFT) * 1.0
    main_nozzle = pose.on_hull(Vector(-scatter.y, -4 - 2 * scatter.x) * PIXEL)
    side_nozzle = pose.on_hull(Vector(-12 * side - 3 * scatter.y, -scatter.x) * PIXEL)
    # Gymnasium places the side engines on an ellipse of 17 by 14 pixels, and not on a circle.
    side_mount = Vector(-17 * pose.hull_turn.y, 14 * pose.hull_turn.x) * PIXEL
    main_impulse = main_nozzle * (-main_power * main)
    side_impulse = side_nozzle * (-side_power * abs(side))
    impulse = main_impulse + side_impulse
    twist = (pose.hinge - craft.position).cross(impulse) + side_mount.cross(side_impulse)
    return dataclasses.replace(
        craft,
        velocity=craft.velocity + impulse * (1 / MASS),
        spin=craft.spin + twist / HULL_INERTIA,
    )
