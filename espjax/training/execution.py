"""Carrying out a request: plan it, claim a shard of its folder, and train the waves."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from espjax import simulators
from espjax._jax import host
from espjax.errors import InputError
from espjax.store.folder import Folder, Shard
from espjax.store.waves import WaveRecord
from espjax.training.limits import checked_schedule
from espjax.training.machine import Machine
from espjax.training.progress import Progress
from espjax.training.request import Request
from espjax.training.schedule import Schedule
from espjax.training.signals import deferred_stop
from espjax.training.trainer import Options, Trainer


def execute(
    request: Request, folder: Folder | None, options: Options, shard: Shard
) -> tuple[Schedule, Sequence[WaveRecord]]:
    """Train what is missing. Gives the schedule, and the records of all the plan's waves."""
    machine = Machine.local()
    machine.check_allocation()
    schedule = checked_schedule(  # Any error comes before the folder is touched.
        request, folder, machine, shard, progress=options.progress, in_memory=folder is None
    )
    if folder is None:
        return schedule, _train(schedule, None, options, threading.Event())
    if schedule.is_met and not os.access(folder.path, os.W_OK):  # The folder may be read-only.
        return schedule, folder.waves()
    # The claim ends before a signal is passed on, so that a requeued job finds it free.
    with deferred_stop() as stop, contextlib.ExitStack() as claim:
        with folder.exclusive():
            claim.enter_context(folder.claim(shard))
            # Other shards may have changed the plan.
            schedule = Schedule(request, folder, machine, shard)
            schedule.store(folder)
            for record in schedule.finished:
                record.tidy()  # An earlier job may have been killed just before it tidied up.
        _train(schedule, folder, options, stop)
        waves = folder.merge_curves()
    return schedule, waves


def _train(
    schedule: Schedule, folder: Folder | None, options: Options, stop: threading.Event
) -> list[WaveRecord]:
    loops = [(len(wave.runs), schedule.experiment_of(wave.runs[0]).loop) for wave in schedule.own]
    steps = sum(runs * loop.iterations * loop.iteration_steps for runs, loop in loops)
    with (
        Progress(steps, options.progress) as progress,
        _workers(schedule.machine) as pool,
    ):
        progress.say(" ".join([_announcement(schedule), *schedule.notes]))
        trainer = Trainer(schedule, folder, options, progress, stop, pool)
        trainer.run()
        if stop.is_set():
            progress.say("Stopped and saved. Repeat the command to go on.")
    return trainer.records


@contextlib.contextmanager
def _workers(machine: Machine) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(machine.threads)
    try:
        with host.original_errors():
            yield pool
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        raise InputError(
            f"The memory of {machine} ran out, though the runs seemed to fit. Stop other programs "
            "that hold it, or make the runs smaller."
        ) from error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # a call into XLA cannot be interrupted
        if simulators.are_open():  # but one that steps a simulator fails at its next step
            with host.halting():
                pool.shutdown()
            simulators.close()


def _announcement(schedule: Schedule) -> str:
    count = sum(len(wave.runs) for wave in schedule.own)
    if not count:
        return "Nothing is left for this process to train."
    line = f"Training {count:,} run{'s' * (count != 1)} on {schedule.machine}."
    then, now = schedule.plan.versions, schedule.versions
    changed = [f"{name} {then[name]}" for name in now if then[name] != now[name]]
    if changed:
        line += f" This folder began with {', '.join(changed)}, whose results may differ."
    return line
