"""Cutting groups of runs into waves that suit a machine, and dealing them out to shards."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from espjax.store.plan import Wave
from espjax.training.machine import Machine

_CPU_WIDTH = 4
_CPU_WAVE = 128  # runs: enough to keep every core busy, few enough for a quick checkpoint


class Group(NamedTuple):
    """Runs that can train in step: one program, and the same loop."""

    runs: list[int]  # those that are in no wave yet
    size: int  # how many were asked for
    capacity: int  # how many fit in one wave


def waves(groups: Sequence[Group], machine: Machine, shards: Iterator[str], n: int) -> list[Wave]:
    """Cut the groups into waves. `shards` gives the name of each of `n` shards in turn."""
    if machine.is_cpu:
        return [wave for group in groups for wave in _for_cores(group, machine, shards)]
    counts = _shares([len(group.runs) for group in groups], n * len(machine.devices))
    return [
        Wave(runs.tolist(), len(runs), str(machine), next(shards))
        for (members, _, capacity), count in zip(groups, counts, strict=True)
        for runs in np.array_split(members, count * math.ceil(len(members) / count / capacity))
        if len(runs)
    ]


def moved_width(wave: Wave, capacity: int, machine: Machine) -> int:
    """The width for a wave that began on another machine."""
    if machine.is_cpu:
        return min(wave.width, _CPU_WIDTH)
    count = len(wave.runs)
    spread = min(math.ceil(count / wave.width), len(machine.devices))
    return math.ceil(count / max(spread, math.ceil(count / capacity)))


def _for_cores(group: Group, machine: Machine, shards: Iterator[str]) -> Iterator[Wave]:
    """A core's time grows with its runs, so every shard takes an even part of every group."""
    # The width follows from the whole group, so that shards and resumes give the same bits.
    each = math.ceil(group.size / machine.threads)
    widest = min(_CPU_WIDTH, max(1, group.capacity // machine.threads))
    width = math.ceil(each / math.ceil(each / widest))
    dealt: dict[str, list[int]] = collections.defaultdict(list)
    for runs in _cut(group.runs, width):
        dealt[next(shards)] += runs
    at_once = width * machine.threads
    size = min(max(1, min(group.capacity, _CPU_WAVE) // at_once) * at_once, group.capacity)
    for shard, own in dealt.items():
        yield from (Wave(runs, width, str(machine), shard) for runs in _cut(own, size))


def _shares(sizes: Sequence[int], devices: int) -> list[int]:
    """How many devices each group gets.

    A narrower vmap takes an accelerator nearly as long, so a group stays whole unless it is worth
    several devices' shares, or a device would be idle.
    """
    total = sum(sizes)
    devices = min(devices, total)
    counts = [max(1, size * devices // total) for size in sizes]
    for _ in range(devices - sum(counts)):
        counts[max(range(len(sizes)), key=lambda group: sizes[group] / counts[group])] += 1
    return counts


def _cut(runs: list[int], size: int) -> Iterator[list[int]]:
    return (runs[first : first + size] for first in range(0, len(runs), size))
