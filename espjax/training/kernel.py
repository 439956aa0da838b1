"""Whether a wave's networks take the fused kernel or the plain path."""

import logging
from pathlib import Path
from typing import Literal

import jax

from espjax.experiment import Experiment
from espjax.loops import OffPolicy, Pace
from espjax.networks import fused
from espjax.networks.fused import Use, comparison
from espjax.training import machine, memo, programs

# The kernel takes a few seconds longer to trace and compile. It saves the time in which hidden
# activations travel to and from memory, which is of that order for a wave with this many.
LEAST_ACTIVATIONS = 4e10

_log = logging.getLogger("espjax")


def choose(
    experiment: Experiment, width: int, device: jax.Device, pace: Pace, begun: bool = False
) -> Literal["fused", "plain"]:
    """Take the kernel if the wave is large enough to repay it, and it is right on this device.

    The size comes from the plan and never from a timing, so a command repeats its bits. A wave that
    has `begun` with the kernel keeps it, whatever its size.
    """
    # Whoever asks JAX for a precision gets XLA's products, which heed it.
    if not fused.runs_on(device) or jax.default_matmul_precision.value:
        return "plain"
    if not begun and width * activations(experiment) < LEAST_ACTIVATIONS:
        return "plain"
    try:  # Training goes on with these very programs, which compile during the check.
        uses = programs.compiled(experiment, width, device, True, pace).kernels
        errors = {use: checked_error(use, device) for use in sorted(uses)}
    except Exception as error:  # If it is not the kernel's, it comes again on the plain path.
        _log.warning("The networks take the plain path: the fused kernel failed: %r", error)
        return "plain"
    wrong = {use: error for use, error in errors.items() if not comparison.is_tolerable(use, error)}
    if wrong:
        _log.warning("The networks take the plain path: the fused kernel is off by %s", wrong)
    return "fused" if uses and not wrong else "plain"


def activations(experiment: Experiment) -> float:
    """About how many hidden activations the updates of one whole run compute."""
    agent, loop = experiment.agent, experiment.loop
    if isinstance(loop, OffPolicy):
        uses_of_a_step = loop.batch_size / loop.steps_per_update
    else:
        uses_of_a_step = getattr(agent, "epochs", 1)
    return loop.steps * uses_of_a_step * sum(getattr(agent, "hidden", ()))


def checked_error(use: Use, device: jax.Device) -> float:
    """A kernel's error. It is measured once for its code, the kind of card and the versions."""
    code = [path.read_bytes() for path in sorted(Path(fused.__file__).parent.glob("*.py"))]
    facts = use, code, device.device_kind, device.client.platform_version, machine.versions()
    return memo.remembered("kernel", facts, lambda: comparison.errors([use], device)[use])
