"""Whether a wave's networks take the fused kernel or the plain path."""

import contextlib
import hashlib
import json
import logging
from pathlib import Path
from typing import Literal

import jax

from espjax.experiment import Experiment
from espjax.loops import OffPolicy, Pace
from espjax.networks import fused
from espjax.networks.fused import Use, comparison
from espjax.training import machine, programs

# The kernel takes a few seconds longer to trace and compile. It saves the time in which hidden
# activations travel to and from memory, which is of that order for a wave with this many.
LEAST_ACTIVATIONS = 4e10

_log = logging.getLogger("espjax")
_errors: dict[str, float] = {}  # of the kernels that this process has checked, by `_name`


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
        errors = checked_errors(uses, device)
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


def checked_errors(uses: frozenset[Use], device: jax.Device) -> dict[Use, float]:
    """Each kernel's error on this kind of card. It is measured once, and then remembered."""
    names = {use: _name(use, device) for use in sorted(uses)}
    for name in names.values():
        with contextlib.suppress(OSError, ValueError):  # A missing or damaged record is made anew.
            if path := _record(name):
                _errors[name] = json.loads(path.read_text())["error"]
    if unknown := [use for use, name in names.items() if name not in _errors]:
        for use, error in comparison.errors(unknown, device).items():
            _errors[names[use]] = error
            with contextlib.suppress(OSError):
                if path := _record(names[use]):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(json.dumps({"kernel": use._asdict(), "error": error}))
    return {use: _errors[name] for use, name in names.items()}


def _name(use: Use, device: jax.Device) -> str:
    """A digest of all that decides a kernel's error: its sizes, its code, the card and versions."""
    code = [path.read_bytes() for path in sorted(Path(fused.__file__).parent.glob("*.py"))]
    facts = use, code, device.device_kind, device.client.platform_version, machine.versions()
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _record(name: str) -> Path | None:
    """A file beside JAX's compilation cache, if there is one on this machine."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    return Path(cache, "kernel-checks", f"{name}.json") if cache and "://" not in cache else None
