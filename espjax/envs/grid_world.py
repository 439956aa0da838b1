"""A grid world that can hand its exact model to a planner.

Args:
    params: the map and the other parameters.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

from espjax._jax.bit_width import in_32_bits
from espjax.envs.features import Feature, FeatureSets, Step, indicator, read, terminal
from espjax.envs.grid_map import GridMap, Kind, load_map
from espjax.errors import InputError
from espjax.mdp import FiniteMDP
from espjax.types import Scalar

MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]], np.int32)  # [actions, 2], clockwise from up
_VEERS = np.array([0, -1, 1], np.int32)  # [outcomes], in quarter turns


@flax.struct.dataclass
class GridParams(environment.EnvParams):
    """Changing `map` recompiles; the other fields are traced."""

    map: str = flax.struct.field(pytree_node=False, default="lecture")  # a name, or a map's text
    step_reward: Scalar = 0.0  # added to every step
    slip: Scalar = 0.0  # the chance of moving at right angles, half to each side
    random_start: Scalar = 0.0  # the chance of starting on any standable cell instead of the start
    max_steps_in_episode: int = 200  # the time limit, which truncates

    @property
    def grid(self) -> GridMap:
        return load_map(self.map)


@flax.struct.dataclass
class GridState(environment.EnvState):
    position: jax.Array  # [2], row and column from the top left
    entered: jax.Array  # [], the `Kind` that the last move led to, before any return to the start
    blocked: jax.Array  # [], whether the last move met a wall or the edge


@dataclasses.dataclass(frozen=True)
class CellIndex:
    """Turns an observation into `row * columns + column`. Equal shapes compare equal."""

    rows: int
    columns: int

    def __call__(self, observation: jax.Array) -> jax.Array:
        scaled = (observation + 1) * _half_extent((self.rows, self.columns))
        row, column = jnp.round(scaled).astype(jnp.int32)
        return row * self.columns + column


def _half_extent(shape: tuple[int, int]) -> np.ndarray:
    return np.maximum(np.array(shape, np.float32) - 1, 1) / 2


def _at(table: np.ndarray, position: jax.Array) -> jax.Array:
    return jnp.asarray(table)[position[0], position[1]]


def _floor_reward(step: Step) -> jax.Array:
    return _at(step.params.grid.rewards, step.state.position)


EVENTS = (
    terminal("reached goal", lambda state: state.entered == Kind.GOAL),
    indicator("fell", lambda state: (state.entered == Kind.TRAP) | (state.entered == Kind.CLIFF)),
    Feature("floor bonus", lambda step: jnp.maximum(_floor_reward(step), 0)),
    Feature("floor cost", lambda step: jnp.maximum(-_floor_reward(step), 0)),
    indicator("blocked", lambda state: state.blocked),
    Feature("steps", lambda _: 1.0),
)


class GridWorld(environment.Environment[GridState, GridParams]):
    """Walk a text map. A step pays for the cell it starts on, and any goal, trap or cliff it hits.

    The observation is the row and the column, each scaled to [-1, 1].
    """

    action_names = ("up", "right", "down", "left")
    observation_names = ("row", "column")
    feature_sets: ClassVar[FeatureSets] = {"events": EVENTS}

    @property
    def name(self) -> str:
        return "GridWorld-v0"

    @property
    def default_params(self) -> GridParams:
        return GridParams()

    @property
    def num_actions(self) -> int:
        return len(MOVES)

    def action_space(self, params: GridParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: GridParams) -> spaces.Box:
        return spaces.Box(-1.0, 1.0, (2,), jnp.float32)

    def state_space(self, params: GridParams) -> spaces.Dict:
        return spaces.Dict(
            {
                "time": spaces.Discrete(params.max_steps_in_episode + 1),
                "position": spaces.Box(0, np.array(params.grid.shape) - 1, (2,), jnp.int32),
                "entered": spaces.Discrete(len(Kind)),
                "blocked": spaces.Discrete(2),
            }
        )

    def check_params(self, params: GridParams) -> None:
        """Refuse a malformed map or an impossible chance. Call it before tracing."""
        load_map(params.map)
        for name in ("slip", "random_start"):
            chance = np.asarray(getattr(params, name))
            if not np.all((chance >= 0) & (chance <= 1)):
                raise InputError(f"env.{name}={chance} is not a probability; give 0 to 1.")

    def num_states(self, params: GridParams) -> int:
        """One for every cell, walls included, so that a table of values reshapes to the grid."""
        return params.grid.kinds.size

    def state_index(self, params: GridParams) -> CellIndex:
        return CellIndex(*params.grid.shape)

    def get_obs(self, state: GridState, params: GridParams, key: Any = None) -> jax.Array:
        return jnp.clip(state.position / _half_extent(params.grid.shape) - 1, -1, 1)

    def is_terminated(self, state: GridState, params: GridParams) -> jax.Array:
        return ~_at(params.grid.standable, state.position)

    @in_32_bits
    def reset_env(self, key: jax.Array, params: GridParams) -> tuple[jax.Array, GridState]:
        chance_key, cell_key = jax.random.split(key)
        anywhere = jax.random.choice(cell_key, np.argwhere(params.grid.standable))
        scattered = jax.random.uniform(chance_key) < params.random_start
        state = _state_at(jnp.where(scattered, anywhere, jnp.array(params.grid.start)))
        return self.get_obs(state, params), state

    @in_32_bits
    def step_env(
        self, key: jax.Array, state: GridState, action: Any, params: GridParams
    ) -> tuple[jax.Array, GridState, jax.Array, jax.Array, dict[str, jax.Array]]:
        veer = jax.random.choice(key, _VEERS, p=_veer_probabilities(params))
        step = self._move(state, action, veer, params)
        return step.next_observation, step.next_state, step.reward, step.terminated, {}

    @functools.partial(jax.jit, static_argnames="self")
    def model(self, params: GridParams) -> FiniteMDP:
        """The exact dynamics, without the time limit. Cells that cannot be stood on are worth 0."""
        grid, steps = params.grid, self._all_steps(params)
        position = steps.next_state.position
        anywhere = grid.standable.ravel() / np.float32(grid.standable.sum())
        start = grid.kinds.ravel() == Kind.START
        return FiniteMDP(
            successors=position[..., 0] * grid.shape[1] + position[..., 1],
            probabilities=jnp.broadcast_to(_veer_probabilities(params), steps.reward.shape),
            rewards=steps.reward,
            terminated=steps.terminated,
            initial=params.random_start * jnp.asarray(anywhere) + (1 - params.random_start) * start,
        )

    def model_features(
        self, params: GridParams, features: Sequence[Feature] = EVENTS
    ) -> tuple[jax.Array, jax.Array | None]:
        """The features of each outcome of the model, and any factors on their discounts.

        Returns:
            Two arrays [states, actions, outcomes, features]. The second is None if no feature
            decays.
        """

        def read_step(step: Step) -> tuple[jax.Array, jax.Array | None]:
            values, decays = read(features, step._replace(params=params))
            return jnp.where(self.is_terminated(step.state, params), 0.0, values), decays

        read_all = jax.vmap(jax.vmap(jax.vmap(read_step)))
        return jax.jit(lambda params: read_all(self._all_steps(params)))(params)

    def _all_steps(self, params: GridParams) -> Step:
        """Every step that can happen [states, actions, outcomes], without its params."""

        def move(position: jax.Array, action: jax.Array, veer: jax.Array) -> Step:
            return self._move(_state_at(position), action, veer, params)._replace(params=None)

        outcomes = jax.vmap(move, (None, None, 0))
        everywhere = jax.vmap(jax.vmap(outcomes, (None, 0, None)), (0, None, None))
        positions = jnp.indices(params.grid.shape).reshape(2, -1).T
        return everywhere(positions, jnp.arange(self.num_actions), jnp.asarray(_VEERS))

    def _move(
        self, state: GridState, action: jax.Array, veer: jax.Array, params: GridParams
    ) -> Step:
        """The rules of one move. Both `step_env` and the exact model use them."""
        grid, here = params.grid, state.position
        walls = np.pad(grid.kinds == Kind.WALL, 1, constant_values=True)
        move = jnp.asarray(MOVES)[(action + veer) % len(MOVES)]
        blocked = _at(walls, here + move + 1)
        if grid.bounce:
            move = jnp.where(blocked, -move, move)
        playing = ~self.is_terminated(state, params)
        target = jnp.where(playing & ~_at(walls, here + move + 1), here + move, here)

        entered = _at(grid.kinds, target).astype(jnp.int32)
        on_entry = _at(np.where(grid.standable, 0, grid.rewards), target)
        reward = params.step_reward + _at(grid.rewards, here) + on_entry
        position = jnp.where(playing & (entered == Kind.CLIFF), jnp.array(grid.start), target)
        after = GridState(time=state.time + 1, position=position, entered=entered, blocked=blocked)
        return Step(
            observation=self.get_obs(state, params),
            state=state,
            action=action,
            reward=jnp.where(playing, reward, 0.0),
            next_observation=self.get_obs(after, params),
            next_state=after,
            terminated=self.is_terminated(after, params),
            params=params,
        )


def _state_at(position: jax.Array) -> GridState:
    return GridState(
        time=jnp.int32(0),
        position=position.astype(jnp.int32),
        entered=jnp.int32(Kind.FLOOR),
        blocked=jnp.array(False),
    )


def _veer_probabilities(params: GridParams) -> jax.Array:
    return jnp.array([1 - params.slip, params.slip / 2, params.slip / 2], jnp.float32)
