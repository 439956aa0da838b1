"""One step of the craft against its leg motors and the ground.

Box2D makes 180 sweeps over single constraints, because a light leg under a heavy hull converges
slowly. Here a leg's joint and contact are solved together in closed form, so a few sweeps suffice.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from espjax.envs.lunar_lander import terrain
from espjax.envs.lunar_lander.craft import (
    HULL_INERTIA,
    LEAST_SPLAY,
    LEG_BODY,
    LEG_INERTIA,
    MASS,
    MOST_SPLAY,
    SIDES,
    SOLE,
    Craft,
    Leg,
    Pose,
)
from espjax.envs.lunar_lander.fusion import once
from espjax.envs.lunar_lander.vectors import Vector

STEP = 1 / 50  # seconds
SWEEPS = 6
FRICTION = (0.2 * 0.1) ** 0.5  # the geometric mean of the leg's and the ground's
# Splaying lifts the legs' own mass, so a foot rises a little less against the centre of mass than
# against the hinge.
LEVERAGE = 1 - 2 * LEG_BODY.mass / MASS

# Box2D's shapes have a skin. These are gaps between the bare outlines.
TOUCHING_GAP = 0.02  # closer than this is contact
RESTING_GAP = 0.015  # a foot is eased out to here
IMPACT_GAP = 0.005  # a foot that would get closer within a step is stopped in that step
EASING = 0.2  # the part of the way to RESTING_GAP that one step covers
LIMIT_SLACK = 0.035  # how far a leg may stay beyond a joint limit

MOTOR_SPEED = 0.3  # closing
MOTOR_CAP = 40 * STEP  # on the impulse
# Each of Box2D's sweeps corrects the motor as if it turned only the leg, about its own centre.
# Under load, even 180 such sweeps do not converge, and that makes the legs springy. These gains
# imitate it: they are the change in the motor's impulse per step and unit of error in its speed.
LOADED_GAIN = 0.32
FREE_GAIN = 20.0


class Push(NamedTuple):
    """A constraint's Jacobian: what a unit impulse adds to each momentum.

    The same numbers, as weights on the velocities, give the speed along the constraint.
    """

    linear: Vector
    hull: jax.Array | float
    leg: jax.Array | float

    def coupling(self, other: "Push") -> jax.Array:
        """How much a unit impulse of `other` on the same leg changes this push's speed."""
        turning = self.hull * other.hull / HULL_INERTIA + self.leg * other.leg / LEG_INERTIA
        return self.linear.dot(other.linear) / MASS + turning


class Load(NamedTuple):
    """The impulses on one leg during a step. They are the next step's first guess."""

    support: jax.Array  # [], along the ground's normal
    friction: jax.Array  # [], along the ground
    joint: jax.Array  # [], closing: the motor's and the limit's together


class Foot(NamedTuple):
    """The corner of a leg's sole that is nearer to the ground."""

    gap: jax.Array  # []
    support: Push
    friction: Push
    segments: jax.Array  # [], a bit for each segment that it would touch

    @property
    def touching(self) -> jax.Array:
        return self.gap < TOUCHING_GAP


class Support(NamedTuple):
    """What a leg remembers between steps."""

    load: Load
    motor: jax.Array  # [], the motor's part of the joint's impulse
    segments: jax.Array  # [], a bit for each segment that it touches
    flag: jax.Array  # [], Gymnasium's contact flag


def unloaded() -> Support:
    zero = jnp.float32(0)
    return Support(Load(zero, zero, zero), zero, jnp.int32(0), jnp.bool(False))


def _joint(leg: int) -> Push:
    return Push(Vector(0.0, 0.0), SIDES[leg], -SIDES[leg])


def _speed(craft: Craft, leg: int, push: Push) -> jax.Array:
    return (
        push.linear.dot(craft.velocity) + push.hull * craft.spin + push.leg * craft.legs[leg].spin
    )


def _pushed(craft: Craft, leg: int, push: Push, impulse: jax.Array) -> Craft:
    legs = list(craft.legs)
    legs[leg] = Leg(legs[leg].splay, legs[leg].spin + push.leg * impulse / LEG_INERTIA)
    velocity = craft.velocity + push.linear * (impulse / MASS)
    spin = craft.spin + push.hull * impulse / HULL_INERTIA
    return Craft(craft.position, velocity, craft.angle, spin, tuple(legs))


def _loaded(craft: Craft, leg: int, foot: Foot, load: Load) -> Craft:
    for push, impulse in zip((foot.support, foot.friction, _joint(leg)), load, strict=True):
        craft = _pushed(craft, leg, push, impulse)
    return craft


def _find_foot(craft: Craft, pose: Pose, leg: int, heights: jax.Array) -> Foot:
    inner, outer = (pose.hinge + pose.on_leg(leg, corner) for corner in SOLE)
    bend = terrain.bend_near(heights, inner.x)
    inner_is_nearer = once(bend.gap(inner) < bend.gap(outer))
    point = jax.tree.map(lambda a, b: jnp.where(inner_is_nearer, a, b), inner, outer)
    normal = once(bend.normal(point))

    def push(along: Vector) -> Push:
        on_leg = LEVERAGE * (point - pose.hinge).cross(along)
        return Push(along, *once(((point - craft.position).cross(along) - on_leg, on_leg)))

    past = point.x - bend.vertex.x
    segments = ((past < RESTING_GAP) + 2 * (past > -RESTING_GAP)) << bend.number
    return Foot(once(bend.gap(point)), push(normal), push(normal.perpendicular()), segments)


def _solve_leg(
    craft: Craft,  # with every impulse but this leg's
    leg: int,
    foot: Foot,
    motor: jax.Array,
    load: Load,
) -> Load:
    """Improve the friction, then find the support and joint impulses that go with it."""
    joint, splay = _joint(leg), craft.legs[leg].splay
    gain = jnp.where(foot.touching, LOADED_GAIN, FREE_GAIN)
    support_mass = 1 / foot.support.coupling(foot.support)

    def held(push: Push) -> jax.Array:
        """A push's coupling with itself while the ground holds the foot."""
        return push.coupling(push) - push.coupling(foot.support) ** 2 * support_mass

    def joint_impulse(closing: jax.Array, coupling: jax.Array) -> jax.Array:
        driven = (motor + gain * (MOTOR_SPEED - closing)) * (1 / (1 + gain * coupling))
        driven, locked = jnp.clip(driven, -MOTOR_CAP, MOTOR_CAP), -closing * (1 / coupling)
        driven = jnp.where(splay <= LEAST_SPLAY, jnp.minimum(driven, locked), driven)
        return jnp.where(splay >= MOST_SPLAY, jnp.maximum(driven, locked), driven)

    slip = _speed(_loaded(craft, leg, foot, load), leg, foot.friction)
    grip = FRICTION * load.support
    friction = jnp.clip(load.friction - slip * (1 / held(foot.friction)), -grip, grip)
    craft = _pushed(craft, leg, foot.friction, friction)

    # Assume that the ground holds the foot still. It cannot pull, so its impulse is at least 0.
    rising, closing = _speed(craft, leg, foot.support), _speed(craft, leg, joint)
    lever = joint.coupling(foot.support)
    braced = joint_impulse(closing - lever * rising * support_mass, held(joint))
    support = jnp.maximum(-(rising + lever * braced) * support_mass, 0) * foot.touching
    return Load(support, friction, joint_impulse(closing + lever * support, joint.coupling(joint)))


def _solve(craft: Craft, feet: list[Foot], supports: tuple[Support, ...]) -> list[Load]:
    def sweep(_: int, loads: list[Load]) -> list[Load]:
        loads = list(loads)
        for leg, other in [(0, 1), (1, 0)]:
            rest = _loaded(craft, other, feet[other], loads[other])
            loads[leg] = _solve_leg(rest, leg, feet[leg], supports[leg].motor, loads[leg])
        return loads

    guesses = [
        Load(load.support * foot.touching, load.friction * foot.touching, load.joint)
        for foot, (load, *_) in zip(feet, supports, strict=True)
    ]
    return jax.lax.fori_loop(0, SWEEPS, sweep, guesses)


def _remember(craft: Craft, leg: int, foot: Foot, load: Load, last: Support) -> Support:
    # At a joint limit the motor's impulse builds up, so a leg is already pushing when it lands.
    shortfall = MOTOR_SPEED - _speed(craft, leg, _joint(leg))
    splay = craft.legs[leg].splay
    limited = (splay <= LEAST_SPLAY) | (splay >= MOST_SPLAY)
    motor = jnp.where(limited, last.motor + LOADED_GAIN * shortfall, load.joint)

    # As in Gymnasium, leaving one segment clears the flag, even if the foot is on the next one.
    touching = foot.touching | (_next_gap(craft, leg, foot) < IMPACT_GAP)
    segments = once(jnp.where(touching, foot.segments, 0))
    began, ended = (segments & ~last.segments) > 0, (last.segments & ~segments) > 0
    flag = began | (last.flag & ~ended)
    return Support(load, jnp.clip(motor, -MOTOR_CAP, MOTOR_CAP), segments, flag)


def _next_gap(craft: Craft, leg: int, foot: Foot) -> jax.Array:
    return foot.gap + STEP * _speed(craft, leg, foot.support)


def _move(craft: Craft, feet: list[Foot]) -> Craft:
    """Advance the coordinates, lifting sunken feet by a motion that leaves no velocity behind."""
    motion = craft
    for leg, foot in enumerate(feet):
        gap = _next_gap(craft, leg, foot)
        lift = jnp.maximum(EASING * (RESTING_GAP - gap), 2 * IMPACT_GAP - gap)
        lift = jnp.maximum(lift, 0) * foot.touching
        impulse = lift / (STEP * foot.support.coupling(foot.support))
        motion = _pushed(motion, leg, foot.support, impulse)

    def moved(leg: int) -> Leg:
        splay = craft.legs[leg].splay - STEP * _speed(motion, leg, _joint(leg))
        splay = jnp.clip(splay, LEAST_SPLAY - LIMIT_SLACK, MOST_SPLAY + LIMIT_SLACK)
        return Leg(once(splay), craft.legs[leg].spin)

    position, angle = craft.position + motion.velocity * STEP, craft.angle + motion.spin * STEP
    return Craft(once(position), craft.velocity, once(angle), craft.spin, (moved(0), moved(1)))


def advance(
    craft: Craft, pose: Pose, supports: tuple[Support, ...], heights: jax.Array
) -> tuple[Craft, tuple[Support, ...]]:
    """Move on by `STEP`. The craft's velocities already include gravity and the engines."""
    feet = [_find_foot(craft, pose, leg, heights) for leg in range(2)]
    loads = _solve(craft, feet, supports)
    for leg in range(2):
        craft = _loaded(craft, leg, feet[leg], loads[leg])
    supports = tuple(_remember(craft, leg, feet[leg], loads[leg], supports[leg]) for leg in (0, 1))
    return _move(craft, feet), supports
