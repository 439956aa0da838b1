"""Between the actions that agents choose and those that an environment takes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from espjax.errors import InputError
from espjax.types import Spec


def spec_of(space: Any) -> Spec:
    """A `Spec` that describes only the actions. Agents see a Box as one flat vector."""
    if isinstance(space, spaces.Discrete):
        return Spec((), num_actions=int(space.n))
    if not isinstance(space, spaces.Box):
        raise InputError(f"Actions must be gymnax's Discrete or Box, not {type(space).__name__}.")
    low, high = (
        tuple(np.broadcast_to(np.float32(bound), space.shape).ravel().tolist())
        for bound in (space.low, space.high)
    )
    if not np.less_equal(low, high).all():
        raise InputError(f"The actions' low bounds {low} are not all within the high ones {high}.")
    return Spec((), action_low=low, action_high=high)


def typed(space: Any, action: jax.Array) -> jax.Array:
    """`action`, rounded to the nearest integers if the space is a Box of integers."""
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    if isinstance(space, spaces.Box) and not jnp.issubdtype(dtype, jnp.floating):
        return jnp.round(action).astype(dtype)
    return action


def zero(space: Any) -> jax.Array:
    """An action of the right shape and type, with which to try a step."""
    dtype = jnp.int32 if isinstance(space, spaces.Discrete) else jnp.float32
    return typed(space, jnp.zeros(space.shape, dtype))
