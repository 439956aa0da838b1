"""jumanji's games and puzzles for one agent.

An action of several parts, such as Minesweeper's row and column, is one discrete action here:
`numpy.unravel_index(action, sizes)` gives the parts.

jumanji reports every time limit as a termination. We keep that where the observation's
`step_count` runs, because the horizon is then part of the task. Elsewhere the limit truncates.
"""

import copy
import math
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnax.environments import spaces
from jumanji import environments, registration, specs

from espjax.envs.suites.base import (
    DEFAULT_LIMIT,
    Outcome,
    SuiteEnvironment,
    SuiteState,
    constructor_options,
)
from espjax.errors import InputError
from espjax.settings import LARGEST_INT
from espjax.types import PyTree

_SEVERAL_AGENTS = (
    *(environments.Cleaner, environments.Connector, environments.JobShop, environments.MMST),
    *(environments.LevelBasedForaging, environments.MultiCVRP, environments.RobotWarehouse),
    environments.SearchAndRescue,
)
_CLOCKWISE = ("up", "right", "down", "left")
_ACTION_NAMES = dict.fromkeys(("Game2048", "Maze", "SlidingTilePuzzle", "Snake"), _CLOCKWISE)


def names() -> list[str]:
    return sorted(jumanji.registered_environments())


def entry(name: str) -> tuple:
    registered = registration._REGISTRY[name]
    return registered, registration.load(registered.entry_point)


def refusal(name: str) -> str:
    _, kind = entry(name)
    several = issubclass(kind, _SEVERAL_AGENTS)
    return "takes an action for each of several agents, and espjax trains one" if several else ""


class Jumanji(SuiteEnvironment):
    def __init__(self, name: str) -> None:
        own = jumanji.make(name)
        if not isinstance(own.action_spec, specs.DiscreteArray | specs.MultiDiscreteArray):
            raise InputError(f"jumanji/{name} has continuous actions; give it gymnax's interface.")
        observed = vars(own.observation_spec)
        registered = registration._REGISTRY[name].kwargs
        options = constructor_options(type(own), registered, but=("time_limit", "debug"))
        super().__init__("jumanji", name, getattr(own, "time_limit", DEFAULT_LIMIT), options)
        has_clock = "step_count" in observed and hasattr(own, "time_limit")
        self.finite_horizon = has_clock and _clock_runs(own)
        self.action_names = _ACTION_NAMES.get(type(own).__name__, ())
        if "action_mask" in observed:
            self.legal_actions = _legal_actions

    def build(self, **options: Any) -> Any:
        env: Any = jumanji.make(self.own_name, **options)
        env.time_limit = LARGEST_INT
        return env

    def start(self, env: Any, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, timestep = env.reset(key)
        return timestep.observation, state.replace(key=None)

    def advance(
        self, env: Any, key: jax.Array, state: SuiteState, action: jax.Array, limit: Any
    ) -> Outcome:
        if env.action_spec.shape:
            action = jnp.stack(jnp.unravel_index(action, _sizes(env)))
        before = state.native.replace(key=key)
        after, timestep = env.step(before, action)
        terminated = timestep.last()
        if not type(env).__module__.startswith("jumanji."):
            # The user's rewards and observations may read the limit. jumanji's own do not.
            limited = copy.copy(env)
            limited.time_limit = limit
            after, timestep = limited.step(before, action)
        ends = timestep.reward, terminated, timestep.extras or {}
        return Outcome(timestep.observation, after.replace(key=None), *ends)

    def action_space(self, params: PyTree) -> spaces.Discrete:
        return spaces.Discrete(math.prod(_sizes(self.native(params))))


make = Jumanji


def _clock_runs(env: Any) -> bool:
    """Whether a step changes the observed `step_count`. In Tetris it is always 0."""

    def runs(key: jax.Array) -> jax.Array:
        state, first = env.reset(key)
        second = env.step(state, env.action_spec.generate_value())[1]
        return first.observation.step_count != second.observation.step_count

    return bool(jax.jit(runs)(jax.random.key(0)))


def _sizes(env: Any) -> tuple[int, ...]:
    """How many values each part of an action takes."""
    return tuple(np.ravel(env.action_spec.num_values).tolist())


def _legal_actions(observation: PyTree) -> jax.Array:
    mask = observation.action_mask.ravel()
    return mask | ~mask.any()  # a trapped snake has no legal move, yet has to make one
