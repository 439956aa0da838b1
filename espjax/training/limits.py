"""Refusing a request that cannot fit, before anything is written."""

import collections
import random

import numpy as np

from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.store.folder import Folder, Shard
from espjax.store.settings_data import Data
from espjax.training import memory, tracing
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
    roughly: bool = False,
) -> Schedule:
    """The schedule, or an `InputError` if a run or the results of all do not fit the machine.

    `in_memory` says that the policies stay in the process. Of many programs, the likely largest
    are checked first. With `roughly`, these alone are, and stand for the others.
    """
    tracing.begin_job()
    stand_ins = {}
    if _has_many_programs(request):
        then = "The memory is that of the likely largest." if roughly else "Each is checked first."
        Progress(0, shown=progress).say(
            f"These {len(request.resolved):,} settings differ in static values, and each needs "
            f"a program, which takes seconds to compile. {then}"
        )
        largest = _likely_largest(request, machine)
        stand_ins = largest if roughly else {}
    # Making it works out how many runs fit.
    schedule = Schedule(request, folder, machine, shard, stand_ins)
    needed = 0
    for wave in schedule.unfinished:
        experiment = schedule.experiment_of(wave.runs[0])
        loop = experiment.loop
        policy = tracing.size_in_bytes(tracing.of(experiment).carry.agent) if in_memory else 0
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


def _likely_largest(request: Request, machine: Machine) -> dict[tuple[str, str], Experiment]:
    """For each algorithm and environment, the experiment that probably needs the most memory.

    Only those with the lowest or the highest value of some swept setting are traced.
    """
    entries = collections.defaultdict(list)
    for (base, own), experiment in zip(request.configs, request.resolved, strict=True):
        sizes = {path: _size(data) for path, data in own.items()}
        entries[request.bases[base][:2]].append((sizes, experiment))

    def largest(own: list[tuple[dict[str, float], Experiment]]) -> Experiment:
        own.sort(key=lambda entry: [*entry[0].values()], reverse=True)  # This settles any ties.
        ends = [
            end(own, key=lambda entry: entry[0][path]) for path in own[0][0] for end in (min, max)
        ]
        experiments = [experiment for _, experiment in [own[0], *ends]]
        for experiment in experiments:
            memory.capacity(experiment, machine)
        return max(experiments, key=lambda experiment: memory.run_bytes(experiment, machine))

    return {pair: largest(own) for pair, own in entries.items()}


def _size(data: Data) -> float:
    """A guess at how large a value makes a run: a number itself, a list of layers its weights."""
    if isinstance(data, list):
        return float(np.square(data).sum())
    return data if isinstance(data, int | float) else len(str(data))


def _has_many_programs(request: Request) -> bool:
    """Judge by a sample, since telling thousands of programs apart takes many seconds."""
    each = request.resolved
    sample = random.Random(0).sample(each, min(len(each), 10 * _QUICK_PROGRAMS))
    return len({tracing.signature(experiment) for experiment in sample}) > _QUICK_PROGRAMS
