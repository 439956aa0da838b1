"""Features for any environment: the reward, the end, and how the observation changes."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from espjax.envs.adapter.observations import flattened
from espjax.envs.features import Feature, Step, reward

_MOST_PARTS = 16
Summary = Callable[[jax.Array], jax.Array]


@functools.lru_cache(maxsize=64)
def generic_features(
    shape: tuple[int, ...], states: range, names: tuple[str, ...]
) -> tuple[Feature, ...]:
    ends = Feature("episode ends", lambda step: step.terminated)
    if shape == () and states:
        places = [
            Feature(f"in state {label}", lambda step, p=part: _within(step.next_observation, p))  # type: ignore[misc]
            for label, part in _parts(states)
        ]
        return reward(), ends, *places
    changes = (_change(name, summary) for name, summary in _summaries(shape, names))
    return reward(), ends, *changes


def _summaries(shape: tuple[int, ...], names: tuple[str, ...]) -> list[tuple[str, Summary]]:
    image = len(shape) == 3
    size = shape[-1] if image else math.prod(shape)
    named = len(names) == size <= _MOST_PARTS
    by_name, by_number = ("{} cells", "total of channel {}") if image else ("{}", "observation {}")
    return [
        (
            by_name.format(names[part.start]) if named else by_number.format(label),
            functools.partial(_total, part=part, size=size),
        )
        for label, part in _parts(range(size))
    ]


def _parts(numbers: range) -> list[tuple[str, slice]]:
    """A few consecutive slices that cover the numbers, each with a label such as "4-7"."""
    runs = np.array_split(np.arange(numbers.start, numbers.stop), min(len(numbers), _MOST_PARTS))
    return [
        (f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}", slice(run[0], run[-1] + 1))
        for run in runs
    ]


def _within(state: jax.Array, part: slice) -> jax.Array:
    return (part.start <= state) & (state < part.stop)


def _total(observation: jax.Array, part: slice, size: int) -> jax.Array:
    return jnp.sum(observation.reshape(-1, size)[:, part], dtype=jnp.float32)


def _change(name: str, summary: Summary) -> Feature:
    def read(step: Step) -> jax.Array:
        return summary(flattened(step.next_observation)) - summary(flattened(step.observation))

    return Feature(f"change in {name}", read)
