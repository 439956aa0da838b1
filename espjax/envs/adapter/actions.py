"""Between the actions that agents choose and those that an environment takes.

An agent chooses a number from 0, or one flat vector. A space of choices alone is one number for
each combination of them, unless those are too many. Any other space is a vector, of which the whole
numbers are rounded.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax.errors import InputError
from espjax.simulators import spaces
from espjax.types import PyTree, Spec

MOST_COMBINATIONS = 4096  # A network has an output for each.


def spec_of(space: Any) -> Spec:
    """A `Spec` that describes only the actions."""
    if counts := _counts(space):
        return Spec((), num_actions=math.prod(counts))
    low, high = map(tuple, spaces.bounds(space).astype(np.float32).tolist())
    if not np.less_equal(low, high).all():
        raise InputError(f"The actions' low bounds {low} are not all within the high ones {high}.")
    return Spec((), action_low=low, action_high=high)


def is_plain(space: Any) -> bool:
    """Whether the environment takes the agent's own number, or its vector in another shape."""
    return spaces.is_single(space) and not first(space) if _counts(space) else spaces.is_box(space)


def first(space: Any) -> int:
    """The `start` of a Discrete space, and 0 for any other."""
    return int(getattr(space, "start", 0)) if spaces.is_single(space) else 0


def native(space: Any, action: Any) -> PyTree:
    """The environment's form of actions [...], or of vectors [..., dimensions] within bounds."""
    if spaces.is_single(space):
        return action + first(space) if first(space) else action
    if counts := _counts(space):
        places = action[..., None] // _strides(counts) % np.array(counts, np.int32)
        action = places + spaces.bounds(space)[0].astype(np.int32)
    return spaces.unflattened(space, action, _typed)


def chosen(space: Any, vector: Any) -> Any:
    """The agent's action for all the numbers [..., entries] of the environment's.

    It is -1 for a combination that the space does not have.
    """
    if not (counts := _counts(space)):
        return vector
    places = vector - spaces.bounds(space)[0].astype(np.int32)
    is_known = ((places >= 0) & (places < np.array(counts)) & (places % 1 == 0)).all(axis=-1)
    return (((places * _strides(counts)).sum(axis=-1) + 1) * is_known - 1).astype(np.int32)


def name(space: Any, action: int) -> str:
    """What to call a discrete action that has no name of its own."""
    if spaces.is_single(space):
        return f"action {action + first(space)}"
    parts = (part.tolist() for part in spaces.split(space, native(space, np.array(action))))
    return str(spaces.nested(space, parts)).replace("'", "")


def zero(space: Any) -> PyTree:
    """An action of the right shape and type, with which to try a step."""
    if _counts(space):
        return native(space, jnp.zeros((), jnp.int32))
    return native(space, jnp.zeros(spaces.size(space), jnp.float32))


def _counts(space: Any) -> list[int]:
    """How many values each choice has. It is empty if agents choose a vector."""
    if not all(part.is_choice for part in spaces.parts(space)):
        return []
    counts = (np.diff(spaces.bounds(space), axis=0)[0] + 1).astype(int).tolist()
    return counts if len(counts) == 1 or math.prod(counts) <= MOST_COMBINATIONS else []


def _strides(counts: list[int]) -> np.ndarray:
    """The last choice varies fastest, as in `numpy.unravel_index`."""
    return np.array([math.prod(counts[index + 1 :]) for index in range(len(counts))], np.int32)


def _typed(action: Any, dtype: np.dtype) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return action
    return action.round().astype(jax.dtypes.canonicalize_dtype(dtype))
