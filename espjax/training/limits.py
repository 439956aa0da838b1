"""Refusing a request that cannot fit, before anything is written."""

import random

from espjax.errors import InputError
from espjax.store.folder import Folder, Shard
from espjax.training import memory, programs
from espjax.training.machine import Machine
from espjax.training.progress import Progress
from espjax.training.request import Request
from espjax.training.schedule import Schedule

_ROW_BYTES = 1000  # of the curves, while they are merged and written
_QUICK_PROGRAMS = 12


def checked_schedule(
    request: Request,
    folder: Folder | None,
    machine: Machine,
    shard: Shard,
    *,
    progress: bool = True,
    in_memory: bool = False,
) -> Schedule:
    """The schedule, or an `InputError` if a run or the results of all do not fit the machine.

    `in_memory` says that the policies stay in the process.
    """
    if progress and _has_many_programs(request):
        Progress(0, shown=True).say(
            f"These {len(request.resolved):,} settings differ in static values, and each needs "
            "a program. Checking a program's memory takes up to a second, and compiling it several."
        )
    schedule = Schedule(request, folder, machine, shard)  # its packing asks how many runs fit
    needed = 0
    for wave in schedule.unfinished:
        experiment = schedule.experiment_of(wave.runs[0])
        loop = experiment.loop
        policy = programs.size_in_bytes(programs.carry_shapes(experiment).agent) if in_memory else 0
        needed += len(wave.runs) * (
            min(loop.evaluations, loop.iterations) * _ROW_BYTES
            + min(loop.snapshots + 1, loop.iterations) * max(policy, _ROW_BYTES)
        )
    if needed > machine.host_memory:
        raise InputError(
            f"The curves and policies of these runs need {memory.gib(needed)}, and {machine.host} "
            f"has {memory.gib(machine.host_memory)}; lower loop.evaluations, loop.snapshots or the "
            f"number of runs{', or give `out`' * in_memory}."
        )
    return schedule


def _has_many_programs(request: Request) -> bool:
    """By a sample, as telling thousands of programs apart takes many seconds itself."""
    each = request.resolved
    sample = random.Random(0).sample(each, min(len(each), 10 * _QUICK_PROGRAMS))
    return len({programs.signature(experiment) for experiment in sample}) > _QUICK_PROGRAMS
