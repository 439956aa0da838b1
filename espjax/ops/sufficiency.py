"""Minimal sufficient explanations: the few contributions that decide a preference."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from espjax.errors import InputError
from espjax.ops.precise import Sum


def msx(contributions: ArrayLike) -> jax.Array:
    """Mask of the fewest positive contributions that strictly outweigh all negative ones.

    Among sets of that size it is the one with the largest sum, and equal contributions enter by
    lower index. A zero is never a member. With no drawbacks the set is the one largest reason.

    Where the contributions do not sum to more than zero, or one is not finite, the action is not
    strictly preferred and no set suffices. The mask is then all false, which is not an
    explanation: check `mask.any(-1)`.

    Args:
        contributions: [..., features], `theta * (preferred - other)`.
    """
    return _explain(_as_floats(contributions))[0]


def msx_minus(contributions: ArrayLike) -> jax.Array:
    """Mask of the fewest negative contributions that make every member of the MSX necessary.

    They strictly outweigh the MSX without its smallest member, and so without any one member
    (Juozapaitis et al., 2019). Where all the drawbacks together only equal that, the mask holds
    them all. It is all false where there are no drawbacks or there is no MSX. Ties and zeros are
    treated as in `msx`.

    Args:
        contributions: as for `msx`.
    """
    return _explain(_as_floats(contributions))[1]


def _as_floats(contributions: ArrayLike) -> jax.Array:
    values = jnp.asarray(contributions)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise InputError(f"contributions has shape {values.shape}; give [..., features].")
    return values.astype(jnp.result_type(values, jnp.float32))


@jax.jit
@functools.partial(jnp.vectorize, signature="(n)->(n),(n)")
def _explain(contributions: jax.Array) -> tuple[jax.Array, jax.Array]:
    reasons, drawbacks = jnp.maximum(contributions, 0), jnp.maximum(-contributions, 0)
    members, balances = _outweigh(reasons, drawbacks)
    exists = jnp.isfinite(contributions).all() & (balances > 0).any()
    # Only the last and smallest member tips the balance.
    against, _ = _outweigh(drawbacks, jnp.where(balances <= 0, reasons, 0))
    return members & exists, against & exists


def _outweigh(sizes: jax.Array, opposed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Take `sizes` from the largest down until they exceed the sum of `opposed`.

    Returns which were taken, and the balance after each. The sums are compensated, or rounding
    would make and break ties.
    """

    def add(balance: Sum, size: jax.Array) -> tuple[Sum, jax.Array]:
        after = balance.plus(size)
        return after, after.value

    order = jnp.argsort(sizes, descending=True, stable=True)
    terms = jnp.concatenate([-opposed, sizes[order]])
    _, balances = jax.lax.scan(add, Sum.of(jnp.zeros_like(sizes[0])), terms)
    turn = len(opposed) + jnp.argsort(order)
    return (balances[turn - 1] <= 0) & (sizes > 0), balances[turn]
