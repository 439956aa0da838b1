"""The constrained step of TRPO, on parameters flattened to one vector.

Args:
    start: [parameters], those of the old policy.
    max_kl: the bound on the KL divergence from the old policy.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from espjax.types import Scalar

OfParameters = Callable[[jax.Array], jax.Array]  # [parameters] -> []
_SHRINK = 0.7
_MOST_TRIALS = 15


def natural_step(
    gain: OfParameters,
    kl: OfParameters,
    start: jax.Array,
    max_kl: Scalar,
    damping: Scalar,
    iterations: int,
) -> jax.Array:
    """The natural gradient F⁻¹ ∇gain, scaled so that the KL's quadratic model equals `max_kl`.

    Args:
        gain: from parameters to the objective.
        kl: from parameters to the KL. It is zero at `start`, so its Hessian there is the Fisher
            matrix F.
        damping: added to the diagonal of F.
        iterations: the limit for conjugate gradients, which solves for the step.
    """
    _, curvature = jax.linearize(jax.grad(kl), start)

    def fisher(vector: jax.Array) -> jax.Array:
        return curvature(vector) + damping * vector

    gradient = jax.grad(gain)(start)
    direction, _ = jax.scipy.sparse.linalg.cg(fisher, gradient, maxiter=iterations)
    size = direction @ gradient  # every iterate x of conjugate gradients has x·Fx = x·g
    return jnp.where(size > 0, direction * jnp.sqrt(2 * max_kl / size), 0)


def line_search(
    measure: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    start: jax.Array,
    step: jax.Array,
    max_kl: Scalar,
) -> tuple[jax.Array, jax.Array]:
    """Shrink a step until it improves the objective and keeps the KL within `max_kl`.

    Args:
        measure: from parameters to the gain over `start`, and the KL.
        step: [parameters], the whole step.

    Returns:
        The parameters, and the fraction of the step taken. If no fraction will do, or the step is
        not finite, they are `start` and 0.
    """

    def trial(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        trials, _ = carry
        fraction = _SHRINK**trials
        gain, kl = measure(start + fraction * step)
        return trials + 1, jnp.where((gain > 0) & (kl <= max_kl), fraction, 0)

    _, fraction = jax.lax.while_loop(
        lambda carry: (carry[0] < _MOST_TRIALS) & (carry[1] == 0), trial, (jnp.zeros(()),) * 2
    )
    return jnp.where(fraction > 0, start + fraction * step, start), fraction
