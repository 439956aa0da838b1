"""The craft: a hull and two legs on one hinge. Metres, kilograms, seconds and radians.

Its coordinates are the centre of mass of all three bodies, the hull's angle and each leg's
splay (its outward angle). So the hinge holds by construction, and needs no solver.
"""

from typing import NamedTuple

import flax.struct
import jax
import numpy as np

from espjax.envs.lunar_lander.fusion import once
from espjax.envs.lunar_lander.vectors import Vector, direction

PIXEL = 1 / 30  # Gymnasium gives its lengths in pixels
SIDES = (1, -1)  # the first leg is on the right

# Outlines run anticlockwise and are measured from the hinge; the leg is the right one, unsplayed.
HULL = tuple(
    Vector(x, y) * PIXEL for x, y in [(17, -10), (17, 0), (14, 17), (-14, 17), (-17, 0), (-17, -10)]
)
LEG = tuple(Vector(x, y) * PIXEL for x, y in [(18, -26), (22, -26), (22, -10), (18, -10)])
SOLE = LEG[:2]
LEAST_SPLAY, MOST_SPLAY = 0.35, 0.85  # Gymnasium's joint angles count from -0.05


class Body(NamedTuple):
    mass: float
    centre: Vector  # from the hinge
    inertia: float  # about the centre


def _uniform_body(outline: tuple[Vector, ...], density: float) -> Body:
    """Sum the signed triangles between the hinge and each edge."""
    edges = list(zip(outline, outline[1:] + outline[:1], strict=True))
    triangles = [(density * a.cross(b) / 2, a, b) for a, b in edges]
    mass = sum(part for part, _, _ in triangles)
    centre = sum(((a + b) * (part / mass / 3) for part, a, b in triangles), Vector(0.0, 0.0))
    about_hinge = sum(part * (a.dot(a) + a.dot(b) + b.dot(b)) / 6 for part, a, b in triangles)
    return Body(mass, centre, about_hinge - mass * centre.dot(centre))


HULL_BODY, LEG_BODY = _uniform_body(HULL, density=5.0), _uniform_body(LEG, density=1.0)
MASS = HULL_BODY.mass + 2 * LEG_BODY.mass


def _about_hinge(body: Body) -> float:
    return body.inertia + body.mass * body.centre.dot(body.centre)


def balance(splay: float) -> float:
    """How far the centre of mass is above the hinge, with both legs at one splay."""
    leg = LEG_BODY.centre.turned(Vector(float(np.cos(splay)), float(np.sin(splay))))
    return (HULL_BODY.mass * HULL_BODY.centre.y + 2 * LEG_BODY.mass * leg.y) / MASS


# In these coordinates the mass matrix is diagonal to within 1%. The hull's inertia absorbs the
# remainder, so the total is exact when the legs are closed.
LEG_INERTIA = _about_hinge(LEG_BODY)
HULL_INERTIA = _about_hinge(HULL_BODY) - MASS * balance(LEAST_SPLAY) ** 2


@flax.struct.dataclass
class Leg:
    splay: jax.Array  # [], outwards from the hull's axis
    spin: jax.Array  # [], anticlockwise, relative to the world


@flax.struct.dataclass
class Craft:
    position: Vector  # of the centre of mass
    velocity: Vector
    angle: jax.Array  # [], of the hull, anticlockwise, not wrapped
    spin: jax.Array  # []
    legs: tuple[Leg, ...]  # in the order of SIDES


class Pose(NamedTuple):
    """Where the three bodies are."""

    hinge: Vector
    hull_turn: Vector
    leg_turns: tuple[Vector, ...]

    def on_hull(self, point: Vector) -> Vector:
        """The offset from the hinge of a point of the hull."""
        return point.turned(self.hull_turn)

    def on_leg(self, leg: int, point: Vector) -> Vector:
        """The offset from the hinge of a point of `LEG`, mirrored for the left leg."""
        return Vector(point.x * SIDES[leg], point.y).turned(self.leg_turns[leg])

    def centres(self) -> list[Vector]:
        """The offsets of the hull's and the legs' centres of mass."""
        legs = [self.on_leg(leg, LEG_BODY.centre) for leg in range(2)]
        return [self.on_hull(HULL_BODY.centre), *legs]


def _mean_by_mass(vectors: list[Vector]) -> Vector:
    hull, right, left = vectors
    return hull * (HULL_BODY.mass / MASS) + (right + left) * (LEG_BODY.mass / MASS)


def pose_of(craft: Craft) -> Pose:
    angles = [craft.angle + side * leg.splay for side, leg in zip(SIDES, craft.legs, strict=True)]
    pose = Pose(craft.position, direction(craft.angle), tuple(map(direction, angles)))
    return pose._replace(hinge=once(craft.position - _mean_by_mass(pose.centres())))


def body_motions(craft: Craft, pose: Pose) -> list[tuple[Vector, jax.Array]]:
    """The velocity of the centre and the spin, for the hull and then each leg."""
    spins = [craft.spin, *(leg.spin for leg in craft.legs)]
    swings = [arm.perpendicular() * spin for arm, spin in zip(pose.centres(), spins, strict=True)]
    hinge = craft.velocity - _mean_by_mass(swings)
    return [(hinge + swing, spin) for swing, spin in zip(swings, spins, strict=True)]
