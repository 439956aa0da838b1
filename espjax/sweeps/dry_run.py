"""What a sweep would do, worked out without compiling or writing anything."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from espjax.store.folder import Folder, Shard
from espjax.store.plan import Wave
from espjax.training import memory, programs, tracing
from espjax.training.limits import checked_schedule
from espjax.training.machine import Machine
from espjax.training.request import Request
from espjax.training.schedule import Schedule


class Group(NamedTuple):
    """Unfinished runs that can train together, with one compiled program."""

    algorithm: str
    env: str
    settings: dict[str, object]  # the swept values that all of them share
    runs: int
    width: int  # of its widest vmap
    waves: int
    state_bytes: int  # of one run, and so of its checkpoint
    wave_bytes: int  # an estimate of the memory that the largest wave needs


class Preview(NamedTuple):
    machine: Machine
    runs: int  # in the whole request, finished or not
    programs: int  # how many would be compiled
    groups: list[Group]


def preview(request: Request, folder: Folder | None, shard: Shard) -> Preview:
    schedule = checked_schedule(request, folder, Machine.local(), shard, roughly=True)
    grouped = collections.defaultdict(list)
    for wave in schedule.own:
        wanted = next(run for run in wave.runs if run in schedule.group_of)
        grouped[schedule.group_of[wanted]].append(wave)
    compiled = {program for waves in grouped.values() for program in _programs(schedule, waves)}
    groups = [_group(schedule, waves) for waves in grouped.values()]
    return Preview(schedule.machine, len(schedule.group_of), len(compiled), groups)


def _programs(schedule: Schedule, waves: Sequence[Wave]) -> set[tuple]:
    signature = tracing.signature(schedule.experiment_of(waves[0].runs[0]))
    each = ((wave.width, [*map(schedule.experiment_of, wave.runs)]) for wave in waves)
    platform = schedule.machine.platform
    return {(signature, width, programs.pace_of(own, platform)) for width, own in each}


def _group(schedule: Schedule, waves: Sequence[Wave]) -> Group:
    runs = [run for wave in waves for run in wave.runs]
    experiment = schedule.sized_as(runs[0])
    configs = [schedule.plan.config_of(run) for run in runs]
    shared = {
        path: value
        for path, value in configs[0].settings.items()
        if all(config.settings.get(path) == value for config in configs)
    }
    return Group(
        experiment.name,
        experiment.env.name,
        shared,
        len(runs),
        max(wave.width for wave in waves),
        len(waves),
        memory.state_bytes(experiment),
        memory.run_bytes(experiment, schedule.machine) * max(len(wave.runs) for wave in waves),
    )
