"""Gymnasium's LunarLander-v3 behind the gymnax interface."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import flax.struct
import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces

from espjax._jax.bit_width import in_32_bits
from espjax.envs.features import FeatureSets, Step
from espjax.envs.lunar_lander import engines, physics, pilot, rewards, terrain
from espjax.envs.lunar_lander.craft import (
    HULL_BODY,
    MASS,
    PIXEL,
    Craft,
    Leg,
    body_motions,
    pose_of,
)
from espjax.envs.lunar_lander.fusion import once
from espjax.envs.lunar_lander.physics import STEP
from espjax.envs.lunar_lander.terrain import HEIGHT, WIDTH
from espjax.envs.lunar_lander.vectors import Vector
from espjax.types import Scalar

GOAL = Vector(WIDTH / 2, terrain.PAD_LEVEL + 18 * PIXEL)  # observed positions count from here
STILL_SPEED, STILL_SPIN, STILL_STEPS = 0.01, math.radians(2), 25

# Gymnasium builds the legs off their hinge, and its reset takes one step that snaps them on.
START = Vector(WIDTH / 2, HEIGHT + HULL_BODY.centre.y * HULL_BODY.mass / MASS)
START_SPLAY = 0.492
START_SPIN = -0.1133  # per unit of sideways speed: the kick hits the hull, and the legs trail


@flax.struct.dataclass
class State(environment.EnvState):
    """The craft and the ground."""

    craft: Craft  # its position and motion
    supports: tuple[physics.Support, ...]  # one for each leg
    heights: jax.Array  # [11], of the ground at every 2 m
    still_steps: jax.Array  # [], for how long nothing has moved
    crashed: jax.Array  # [], the hull touched the ground or left the screen

    @property
    def landed(self) -> jax.Array:
        """Whether the craft has been at rest for half a second, on the pad or off it."""
        return self.still_steps >= STILL_STEPS


@flax.struct.dataclass
class Params(environment.EnvParams):
    """The task's parameters, all of them traced."""

    max_steps_in_episode: int = 1000  # the time limit, which truncates
    gravity: Scalar = -10.0  # m/s², negative is down
    main_engine_power: Scalar = 13.0  # a factor on the main engine's impulse
    side_engine_power: Scalar = 0.6  # a factor on a side engine's impulse
    engine_noise: Scalar = 1.0  # a factor on the engines' scatter; 0 turns it off
    initial_force: Scalar = 1000.0  # the largest first kick along each axis, in newtons


class LunarLander(environment.Environment[State, Params]):
    """Bring a craft to rest between the flags with three engines. Discrete actions, no wind."""

    action_names = engines.ACTION_NAMES
    observation_names = (
        "x",
        "y",
        "x velocity",
        "y velocity",
        "angle",
        "angular velocity",
        "right leg contact",
        "left leg contact",
    )
    feature_sets: ClassVar[FeatureSets] = {
        "paper": rewards.FEATURES,
        "reward_parts": rewards.REWARD_PARTS,
    }
    reward_weights = rewards.REWARD_WEIGHTS
    heuristic = staticmethod(pilot.heuristic)

    @property
    def name(self) -> str:
        return "LunarLander-v3"

    @property
    def default_params(self) -> Params:
        return Params()

    @property
    def num_actions(self) -> int:
        return len(self.action_names)

    def action_space(self, params: Params | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: Params | None = None) -> spaces.Box:
        high = jnp.array([2.5, 2.5, 10, 10, 2 * math.pi, 10, 1, 1])
        return spaces.Box((-high).at[6:].set(0), high, (8,), jnp.float32)

    @in_32_bits
    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        draws = jax.random.uniform(key, (2 + terrain.DRAWS,), jnp.float32)
        force = Vector(2 * draws[0] - 1, 2 * draws[1] - 1) * params.initial_force
        velocity = (force * (1 / MASS) + Vector(0.0, params.gravity)) * STEP
        spin = START_SPIN * velocity.x
        leg = Leg(jnp.float32(START_SPLAY), spin)
        state = State(
            time=jnp.int32(0),
            craft=Craft(START + velocity * STEP, velocity, spin * STEP, spin, (leg, leg)),
            supports=(physics.unloaded(),) * 2,
            heights=terrain.generate(draws[2:]),
            still_steps=jnp.int32(0),
            crashed=jnp.bool(False),
        )
        return self.get_obs(state), state

    @in_32_bits
    def step_env(
        self, key: jax.Array, state: State, action: Any, params: Params
    ) -> tuple[jax.Array, State, jax.Array, jax.Array, dict[str, jax.Array]]:
        scatter = jax.random.uniform(key, (2,), jnp.float32, -1, 1) * params.engine_noise
        next_state = _advance(state, action, Vector(*scatter), params)
        before, after = self.get_obs(state), self.get_obs(next_state)
        terminated = self.is_terminated(next_state, params)
        step = Step(before, state, action, jnp.float32(0), after, next_state, terminated, params)
        return after, next_state, rewards.reward(step), terminated, {}

    def is_terminated(self, state: State, params: Params) -> jax.Array:
        return state.crashed | state.landed

    def get_obs(self, state: State, params: Any = None, key: Any = None) -> jax.Array:
        pose = pose_of(state.craft)
        velocity, spin = body_motions(state.craft, pose)[0]
        velocity, place, moving = once(velocity), pose.hinge - GOAL, STEP * ~state.landed
        values = [
            place.x / (WIDTH / 2),
            place.y / (HEIGHT / 2),
            velocity.x * moving * (WIDTH / 2),
            velocity.y * moving * (HEIGHT / 2),
            state.craft.angle,
            spin * moving * 20,
            *(support.flag for support in state.supports),
        ]
        return jnp.array(values, jnp.float32)


def _advance(state: State, action: jax.Array, scatter: Vector, params: Params) -> State:
    craft, pose = state.craft, pose_of(state.craft)
    powers = params.main_engine_power, params.side_engine_power
    craft = engines.fire(craft, pose, action, scatter, *powers)
    craft = dataclasses.replace(craft, velocity=craft.velocity + Vector(0.0, params.gravity * STEP))
    craft, supports = physics.advance(craft, pose, state.supports, state.heights)

    pose = pose_of(craft)
    still = [
        (velocity.dot(velocity) <= STILL_SPEED**2) & (jnp.abs(spin) <= STILL_SPIN)
        for velocity, spin in body_motions(craft, pose)
    ]
    grounded = terrain.hull_gap(state.heights, pose) < physics.TOUCHING_GAP
    return State(
        time=state.time + 1,
        craft=craft,
        supports=supports,
        heights=state.heights,
        still_steps=once((state.still_steps + 1) * functools.reduce(jnp.logical_and, still)),
        crashed=once(grounded | (jnp.abs(pose.hinge.x - GOAL.x) >= WIDTH / 2)),
    )
