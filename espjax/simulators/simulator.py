"""One live Gymnasium environment, whose random numbers are set from outside at every step."""

import dataclasses
import functools
import math
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from espjax.errors import InputError
from espjax.simulators import spaces

FLAGS = 3  # An outcome is the reward, terminated and truncated, then the observation and the info.
GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_SPREAD, _128_BITS = 0x9E3779B97F4A7C15F39CC0605CEDC835, 2**128 - 1


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """How to make simulators of one kind, and how to drive them."""

    make: Callable[[], gymnasium.Env]
    observation_size: int
    info: Mapping[str, tuple[int, ...]]  # the shapes of the numbers that a step's `info` may hold
    generators: tuple[str, ...]  # the attributes, beside `np_random`, from which steps may draw
    lifts_limit: bool  # its TimeLimit is turned off, since the caller counts the steps
    can_copy: bool = False  # a deep copy was seen to go on exactly as its original does

    @functools.cached_property
    def size(self) -> int:
        """The numbers in an outcome."""
        return FLAGS + self.observation_size + sum(map(math.prod, self.info.values()))


class Simulator:
    """Its methods write into `outcome`, a vector of `blueprint.size` zeros."""

    def __init__(self, blueprint: Blueprint, env: gymnasium.Env | None = None) -> None:
        self.blueprint, self.env = blueprint, blueprint.make() if env is None else env
        if self.env.unwrapped.render_mode == "human":  # Each step would wait for a window.
            self.env.unwrapped.render_mode = None
        if blueprint.lifts_limit:
            time_limit(self.env)._max_episode_steps = math.inf
        self._space = self.env.observation_space
        self._is_nest, self._end = spaces.is_nest(self._space), FLAGS + blueprint.observation_size
        self._state: Any = np.random.PCG64(0).state
        self.info: Mapping[str, Any] = {}  # of the latest step or reset

    def reset(self, seed: int, outcome: np.ndarray) -> None:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError(f"{self}.reset must return the observation and a dictionary.")
        observation, self.info = result
        self._bits = self.env.unwrapped.np_random.bit_generator
        self._others = [operator.attrgetter(path) for path in self.blueprint.generators]
        if type(self._bits) is not np.random.PCG64:
            self._bits = np.random.PCG64()
            self._others.append(operator.attrgetter("unwrapped.np_random"))
        self._write(observation, outcome)

    def step(self, noise: int, action: Any, outcome: np.ndarray) -> None:
        # Setting a generator's state takes 1 µs, and making a new one takes 14.
        self._state["state"]["state"] = noise * _SPREAD & _128_BITS
        self._bits.state = self._state
        for number, find in enumerate(self._others):
            _reseed(find(self.env), noise, number)
        result = self.env.step(action)
        if len(result) != 5:
            raise InputError(
                f"{self}.step must return observation, reward, terminated, truncated and info."
            )
        observation, reward, terminated, truncated, self.info = result
        outcome[0] = reward if type(reward) is float else np.asarray(reward).item()
        if terminated or truncated:
            outcome[1:FLAGS] = bool(terminated), bool(truncated)
        self._write(observation, outcome)

    def drew(self) -> bool:
        """Whether the last step may have depended on its noise."""
        return bool(self._others) or self._bits.state != self._state

    def follow(self, log: np.ndarray, outcome: np.ndarray) -> None:
        """Take the steps of a log [steps, 1 + action's size]: the noise, then the action's bits."""
        actions = native_actions(self.env.action_space, log[:, 1:].view(np.float32))
        for noise, action in zip(log[:, 0].tolist(), actions, strict=True):
            self.step(noise, action, outcome)

    def render(self) -> np.ndarray:
        """A picture [height, width, 3]. The mode is set only now, as it may change the steps."""
        core = self.env.unwrapped
        before, core.render_mode = core.render_mode, "rgb_array"
        try:
            return np.asarray(core.render(), np.uint8)
        finally:
            core.render_mode = before

    def __str__(self) -> str:
        return type(self.env.unwrapped).__name__

    def _write(self, observation: Any, outcome: np.ndarray) -> None:
        start = self._end
        if self._is_nest:
            observation = np.concatenate(spaces.split(self._space, observation), axis=None)
        elif type(observation) is not np.ndarray or observation.ndim != 1:
            observation = np.ravel(observation)
        if len(observation) != start - FLAGS:
            raise InputError(
                f"{self} gives an observation of {len(observation)} numbers, but its "
                f"observation_space has {start - FLAGS}; make the two agree."
            )
        outcome[FLAGS:start] = observation
        for name, shape in self.blueprint.info.items():
            value = self.info.get(name)
            if shape:
                end = start + math.prod(shape)
                outcome[start:end], start = np.ravel(0 if value is None else value), end
            else:
                outcome[start], start = value or 0, start + 1


def native_actions(space: Any, vectors: np.ndarray) -> Sequence[Any]:
    """Actions [rows, size] as the environment takes them, one for each row."""
    if isinstance(space, gymnasium.spaces.Discrete):
        return vectors[:, 0].astype(int).tolist()
    if not spaces.is_nest(space):
        return list(vectors.astype(space.dtype).reshape(-1, *space.shape))
    return [spaces.unflattened(space, row, lambda x, dtype: x.astype(dtype)[()]) for row in vectors]


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and last the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def time_limit(env: Any) -> Any:
    """The outermost TimeLimit wrapper, or None."""
    return next((x for x in layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit)), None)


def _reseed(generator: Any, noise: int, number: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)([noise, number]).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed([noise, number])
    else:
        generator.seed(noise + (number << 32))
