"""How much memory a run needs, and so how many can train at once."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core

from espjax import repeatable
from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.loops import Pace
from espjax.training import programs, tracing
from espjax.training.machine import Machine

# The most state in an accelerator's wave: what a disk of 100 MB/s writes in under three minutes.
_LARGEST_CHECKPOINT = 16 * 2**30
_WIDEST = 65_535  # the fused kernel has an axis of CUDA's grid for the runs
_SMALL_CARD = 6 * 2**30  # what is planned for where a device does not tell
_MOST_TRACES = 500  # JAX keeps 2 MB of each, and a sweep may have thousands
_MOST_FUSED = 100  # If the estimate is this many times too large, XLA is not asked.
# The settings that make a run large, and each of its programs.
_OF_THE_STATE = ("loop.buffer_size", "loop.num_envs", "agent.hidden")
_TASKS = {
    "to start": _OF_THE_STATE,
    "to train": ("loop.batch_size", "loop.rollout_length", "loop.num_envs", "agent.hidden"),
    "to be evaluated": ("loop.eval_episodes",),
}


def state_bytes(experiment: Experiment) -> int:
    return tracing.size_in_bytes(tracing.of(experiment).carry)


def run_bytes(experiment: Experiment, machine: Machine) -> int:
    """A generous estimate of one run's share of a wave: its state, room for a copy, and work."""
    return 2 * state_bytes(experiment) + working_bytes(experiment, machine.platform)


def capacity(experiment: Experiment, machine: Machine) -> int:
    """How many runs like this one fit in a wave. An `InputError` if none does."""
    state, on_device = state_bytes(experiment), machine.memory or machine.host_memory
    if state * 2 > (smallest := min(machine.host_memory, on_device)):
        need = f"One run needs twice its state of {gib(state)}"
        raise _too_large(need, smallest, machine, experiment, _OF_THE_STATE)
    if (share := run_bytes(experiment, machine)) > on_device:
        _check_work(experiment, machine, on_device)
    # A resume reads a whole checkpoint into the host's memory, one wave at a time.
    storable = min(machine.host_memory // 2, _LARGEST_CHECKPOINT) // state
    return max(1, min((machine.memory or _SMALL_CARD) // share, storable, _WIDEST))


def working_bytes(experiment: Experiment, platform: str) -> int:
    """The most that a run holds at once beside its state, if nothing were fused."""
    pace = programs.pace_of([experiment], platform)
    return max(_working_bytes(tracing.of(experiment), platform, pace))


def gib(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"


def _check_work(experiment: Experiment, machine: Machine, limit: int) -> None:
    """The estimate ignores fusion, so XLA is asked before a run that might fit is refused."""
    pace = programs.pace_of([experiment], machine.platform)
    needs = _working_bytes(tracing.of(experiment), machine.platform, pace)
    if max(needs) < _MOST_FUSED * limit:
        compiled = programs.compiled(experiment, 1, machine.devices[0], False, pace)
        futures = compiled.start, compiled.advance, compiled.evaluate
        found: list[Any] = [future.result().memory_analysis() for future in futures]
        needs = [state_bytes(experiment) + each.temp_size_in_bytes for each in found]
    for need, (task, causes) in zip(needs, _TASKS.items(), strict=True):
        if need > limit:
            raise _too_large(
                f"One run needs {gib(need)} {task}", limit, machine, experiment, causes
            )


def _too_large(
    need: str, limit: int, machine: Machine, experiment: Experiment, causes: Sequence[str]
) -> InputError:
    own = [path for path in causes if path in experiment.settings]
    place = machine.host if limit == machine.host_memory else "a device"
    return InputError(f"{need}, and {place} has {gib(limit)} of memory; lower {' or '.join(own)}.")


@functools.cache
def _working_bytes(traces: tracing.Traces, platform: str, pace: Pace) -> list[int]:
    """The working memory of each of `_TASKS`."""
    if _working_bytes.cache_info().currsize % _MOST_TRACES == _MOST_TRACES - 1:
        jax.clear_caches()
    jaxprs = traces.jaxprs(pace)
    state = {(leaf.shape, leaf.dtype) for leaf in jaxprs[0].out_avals}  # updated in place

    def size(variable: Any) -> int:
        kind = getattr(variable.aval, "shape", ()), getattr(variable.aval, "dtype", None)
        return 0 if kind in state or kind[1] is None else tracing.size_in_bytes(variable.aval)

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

    return [peak(each.jaxpr) for each in jaxprs]
