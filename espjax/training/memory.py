"""How much memory a run needs, and so how many can train at once."""

import collections
import functools
from typing import Any

import jax
import jax.extend.core
import numpy as np

from espjax import repeatable
from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.loops import Pace
from espjax.training import programs
from espjax.training.machine import Machine

# The most state in an accelerator's wave: what a disk of 100 MB/s writes in under three minutes.
_LARGEST_CHECKPOINT = 16 * 2**30
_WIDEST = 65_535  # the fused kernel has an axis of CUDA's grid for the runs
_SMALL_CARD = 6 * 2**30  # what is planned for where a device does not tell


def state_bytes(experiment: Experiment) -> int:
    return programs.size_in_bytes(programs.carry_shapes(experiment))


def run_bytes(experiment: Experiment, machine: Machine) -> int:
    """A generous estimate of one run's share of a wave: its state, room for a copy, and work."""
    state = state_bytes(experiment)
    # A CPU works on only a few runs of a wave at a time, an accelerator on all of them.
    return 2 * state + (state if machine.is_cpu else working_bytes(experiment, machine.platform))


def capacity(experiment: Experiment, machine: Machine) -> int:
    """How many runs like this one fit in a wave."""
    state = state_bytes(experiment)
    smallest = min(machine.host_memory, machine.memory or machine.host_memory)
    if state * 2 > smallest:
        buffered = "loop.buffer_size" in experiment.settings
        raise InputError(
            f"One run needs twice its state of {state / 2**30:,.1f} GiB, and "
            f"{'this host' if smallest == machine.host_memory else 'a device here'} has "
            f"{smallest / 2**30:,.1f} GiB of memory; lower "
            f"{'loop.buffer_size, ' * buffered}loop.num_envs or agent.hidden."
        )
    fitting = (machine.memory or _SMALL_CARD) // run_bytes(experiment, machine)
    # A resume reads a whole checkpoint into the host's memory, one wave at a time.
    storable = min(machine.host_memory // 2, _LARGEST_CHECKPOINT) // state
    return max(1, min(fitting, storable, _WIDEST))


def working_bytes(experiment: Experiment, platform: str) -> int:
    """The most that an iteration holds at once beside its state, if nothing were fused."""
    pace = programs.pace_of([experiment], platform)
    return _working_bytes(programs.signature(experiment), platform, pace)


@functools.lru_cache(maxsize=256)
def _working_bytes(signature: tuple, platform: str, pace: Pace) -> int:
    inputs, loop = programs.shapes(signature)
    carry = jax.eval_shape(programs.start, inputs, loop)
    advance = functools.partial(programs.advance, pace=pace)
    traced = jax.make_jaxpr(advance)(carry, inputs, loop, np.int32(0), np.int32(1))
    state = {(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(carry)}  # updated in place

    def size(variable: Any) -> int:
        kind = getattr(variable.aval, "shape", ()), getattr(variable.aval, "dtype", None)
        return 0 if kind in state or kind[1] is None else programs.size_in_bytes(variable.aval)

    @functools.cache
    def peak(jaxpr: Any) -> int:
        last_use = {out: index for index, step in enumerate(jaxpr.eqns) for out in step.outvars}
        for index, read in enumerate([*(step.invars for step in jaxpr.eqns), jaxpr.outvars]):
            made = (v for v in read if isinstance(v, jax.extend.core.Var) and v in last_use)
            last_use.update(dict.fromkeys(made, index))
        freed: collections.Counter[int] = collections.Counter()
        for variable, index in last_use.items():
            freed[index] += size(variable)
        live = most = 0
        for index, step in enumerate(jaxpr.eqns):
            live += sum(map(size, step.outvars))
            most = max(most, live + max(map(peak, repeatable.bodies(step, platform)), default=0))
            live -= freed[index]
        return most

    return peak(traced.jaxpr)
