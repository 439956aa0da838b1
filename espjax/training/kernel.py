"""Whether a run's networks take the fused kernel or the plain path."""

import functools
import logging
from typing import Literal

import jax
import numpy as np

from espjax.experiment import Experiment
from espjax.loops import Pace
from espjax.networks import fused
from espjax.networks.fused import Use, comparison
from espjax.training import programs

_log = logging.getLogger("espjax")


def choose(experiment: Experiment, device: jax.Device) -> Literal["fused", "plain"]:
    """The kernel, if the run can use it and it agrees with the plain networks on this device."""
    # Whoever asks JAX for a precision gets XLA's products, which heed it.
    if not fused.runs_on(device) or jax.default_matmul_precision.value:
        return "plain"
    return "fused" if _passes(programs.signature(experiment), device) else "plain"


def uses(signature: tuple) -> frozenset[Use]:
    """The kernels that training calls. Raises an error if it needs a derivative that they lack."""
    inputs, loop = programs.shapes(signature)
    carry, iteration = programs._carry_shapes(signature), jax.ShapeDtypeStruct((), np.int32)
    advance = jax.jit(functools.partial(type(loop).advance, pace=Pace(in_blocks=True)))
    with fused.recording() as found:
        traced = advance.trace(loop, *inputs, carry, iteration, iteration)
        if found:
            traced.lower(lowering_platforms=("cuda",))  # forward mode fails only here
    return frozenset(found)


@functools.lru_cache(maxsize=256)
def _passes(signature: tuple, device: jax.Device) -> bool:
    # Any failure is the kernel's, or comes again on the plain path with its own message.
    try:
        found = uses(signature)
    except Exception as error:
        _log.info("The networks take the plain path: the fused kernel cannot serve: %r", error)
        return False
    return bool(found) and _agrees(found, device)


@functools.lru_cache(maxsize=256)
def _agrees(found: frozenset[Use], device: jax.Device) -> bool:
    try:
        errors = comparison.errors(sorted(found), device)
    except Exception as error:
        _log.warning("The networks take the plain path: the fused kernel failed: %r", error)
        return False
    wrong = {use: error for use, error in errors.items() if not comparison.is_tolerable(use, error)}
    if wrong:
        _log.warning("The networks take the plain path: the fused kernel is off by %s", wrong)
    return not wrong
