"""Taking waves to their end, in chunks.

Only arithmetic runs on other threads. Progress, callbacks, checkpoints and signals come between
chunks, on the caller's.
"""

import collections
import concurrent.futures
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future

import jax
import numpy as np
import pandas as pd

from espjax.loops import Episodic
from espjax.settings import Rule
from espjax.store import ownership
from espjax.store.folder import Folder
from espjax.store.plan import Plan, Wave
from espjax.store.waves import WaveRecord
from espjax.training import kernel, programs
from espjax.training.progress import Progress
from espjax.training.schedule import Schedule
from espjax.training.wave import LiveWave

_CHUNK_SECONDS = 1.0
_SECONDS_BETWEEN_LOOKS = 0.1  # for a request to stop
_Training = Iterator[list[Future]]  # It yields the futures that it waits for.


class _Dispensable(list[Future]):
    """Work that a job which is asked to stop does not wait for."""


@dataclasses.dataclass(frozen=True)
class Options:
    """How to run. None of it changes a result.

    Attributes:
        progress: show progress on standard error.
        callback: gets each evaluation, on the thread that called espjax: a row per run of the
            wave, with the columns of curves.csv and `seconds`, the wave's training time. After
            a kill, the evaluations since the last checkpoint come again.
        checkpoint_seconds: the time between checkpoints. It stretches to keep them under 5% of
            the time. With 0 there is one after every chunk.
        keep_buffer: keep the last checkpoint, so that `steps` can be raised later.
    """

    progress: bool = True
    callback: Callable[[pd.DataFrame], object] | None = None
    checkpoint_seconds: float = 60.0
    keep_buffer: bool = False

    def __post_init__(self) -> None:
        Rule(float, low=0).read("checkpoint_seconds", self.checkpoint_seconds)


class _Interval:
    """A timer for regular writes. All of its `sharers` together take at most 5% of the time."""

    def __init__(self, seconds: float, sharers: int = 1) -> None:
        self._seconds, self._pause, self._due = seconds, 20 * sharers, time.monotonic() + seconds

    def maybe(self, write: Callable[[], object]) -> None:
        if (began := time.monotonic()) >= self._due:
            write()
            now = time.monotonic()
            # An interval of zero asks for every chance, whatever it costs.
            self._due = now + (self._seconds and max(self._seconds, self._pause * (now - began)))


class _Log:
    """What a wave writes as it goes. Making one restores the wave, if it has a checkpoint."""

    def __init__(self, wave: LiveWave, record: WaveRecord, merge: Callable[[], object]) -> None:
        self._wave, self._record, self._merge = wave, record, merge
        self.rows: list[pd.DataFrame] = []
        if saved := record.resume():
            wave.restore(saved.step, saved.seconds, saved.carry)
            self.rows += [saved.curves] if len(saved.curves) else []
        self._saved, self._published = (wave.step, self.evaluated), record.last_step()
        self.kept = {step for step in record.policy_steps() if step <= wave.step}

    @property
    def evaluated(self) -> int:
        """The step of the latest rows, or -1."""
        return self.rows[-1]["step"].iloc[-1] if self.rows else -1

    def publish(self) -> None:
        # A resume repeats the steps since the last checkpoint, whose rows are stored already.
        if self.rows and self.evaluated >= self._published:
            self.rows = [pd.concat(self.rows, ignore_index=True)]
            self._record.save_curves(self.rows[0])
        self._merge()

    def checkpoint(self) -> None:
        if (step := self._wave.step) and (step, self.evaluated) > self._saved:
            curves = pd.concat(self.rows) if self.rows else pd.DataFrame()
            self._record.save_checkpoint(step, self._wave.seconds, self._wave.arrays(), curves)
            self._saved = step, self.evaluated
            self.publish()


@dataclasses.dataclass
class Trainer:
    schedule: Schedule
    folder: Folder | None
    options: Options
    progress: Progress
    stop: threading.Event
    pool: Executor
    records: list[WaveRecord] = dataclasses.field(default_factory=list)
    _merging: _Interval = dataclasses.field(default_factory=lambda: _Interval(2.0))

    def run(self) -> None:
        """Train this shard's waves, each as soon as it has devices, or until asked to stop."""
        waiting, devices = collections.deque(self.schedule.own), self.schedule.machine.devices
        free = list(devices)
        running: dict[_Training, tuple[list[jax.Device], list[Future]]] = {}
        while running or (waiting and not self.stop.is_set()):
            while waiting and not self.stop.is_set():
                count = min(math.ceil(len(waiting[0].runs) / waiting[0].width), len(devices))
                if count > len(free):
                    break
                own, free = free[:count], free[count:]
                running[self._train(waiting.popleft(), own)] = own, []
            awaited = {each: futures for each, (_, futures) in running.items()}
            for training in _ready(awaited, self.stop):
                own, _ = running.pop(training)
                if futures := next(training, None):
                    running[training] = own, futures
                else:
                    free += own

    def _train(self, planned: Wave, devices: Sequence[jax.Device]) -> _Training:
        planned = self._with_network(planned, devices[0])
        wave = LiveWave(planned, self.schedule, devices, self.pool)
        # The probe runs while the programs compile, and is then remembered for the stored plan.
        self._change_plan(lambda plan: self.schedule.with_code(plan, planned, bool(self.folder)))
        yield _Dispensable(wave.compiling())
        if self.stop.is_set():
            return
        record = self.schedule.records.get(wave.runs[0]) or (
            self.folder.new_wave(wave.runs, self.schedule.plan)
            if self.folder
            else WaveRecord(wave.runs)
        )
        self.records.append(record)
        log = _Log(wave, record, self._merge)
        if not wave.step:
            yield _Dispensable(wave.start())
        if self.stop.is_set():
            return
        self.progress.resumed(wave.step * len(wave.runs))
        yield from self._to_the_end(wave, record, log)

    def _to_the_end(self, wave: LiveWave, record: WaveRecord, log: _Log) -> _Training:
        loop, sharers = wave.loop, len(self.schedule.machine.devices)
        evaluations = _spaced(loop.iterations, loop.evaluations)
        if not math.isnan(wave.seconds):  # An upgraded wave keeps to those that it began with.
            evaluations |= _early(loop.iterations, loop.evaluations)
        snapshots = _spaced(loop.iterations, loop.snapshots + 1)  # the last is the final policy
        saving = _Interval(self.options.checkpoint_seconds, sharers)
        publishing, chunk = _Interval(2.0, sharers), 1
        for pause in sorted(point for point in evaluations | snapshots if point >= wave.iteration):
            while wave.iteration < pause:
                if self.stop.is_set():
                    log.checkpoint()
                    return
                ownership.check()
                saving.maybe(log.checkpoint)
                count, began = min(chunk, pause - wave.iteration), time.perf_counter()
                yield wave.advance(wave.iteration + count)
                self.progress.advanced(count * loop.iteration_steps * len(wave.runs), began)
                wave.seconds += (taken := time.perf_counter() - began)
                chunk = _next_chunk(chunk, count, taken)
            if pause in evaluations and wave.step > log.evaluated:
                seconds = wave.seconds
                yield (reports := _Dispensable(wave.evaluate()))
                if not all(report.done() for report in reports):
                    log.checkpoint()  # the resume begins with this evaluation
                    return
                log.rows.append(wave.accept([report.result() for report in reports], seconds))
                if isinstance(loop, Episodic) and wave.step:
                    loop.check_episodes(any(r["episode_length"].notna().any() for r in log.rows))
                self._show(log.rows[-1])
                publishing.maybe(log.publish)
            if pause in snapshots and wave.step not in log.kept:
                record.save_policy(wave.step, wave.arrays(lambda carry: carry.agent))
        if self.options.keep_buffer:
            log.checkpoint()
        log.publish()
        record.finish(self.schedule.plan)
        record.tidy()
        last = record.curves().tail(len(wave.runs))
        if count := last["diverged"].sum():
            self.progress.say(f"{count} of {len(last)} runs diverged; see the column `diverged`.")
        if "eval_cut" in last and (count := (last["eval_cut"] > 0).sum()):
            logging.getLogger(__name__).warning(
                f"The last evaluation of {count} of {len(last)} runs cut episodes short, so their "
                "eval_return is of a part of each; see the column `eval_cut`, and loop.eval_steps."
            )

    def _with_network(self, wave: Wave, device: jax.Device) -> Wave:
        """The wave with the path that its networks take here, which the plan then records."""
        begun = wave.runs[0] in self.schedule.records
        if begun and wave.network != "fused":
            return wave
        experiments = [self.schedule.experiment_of(run) for run in wave.runs]
        pace = programs.pace_of(experiments, device.platform)
        network: str = kernel.choose(experiments[0], wave.width, device, pace, begun)
        if network == wave.network:
            return wave
        if begun:
            network = "fused, then plain"
            self.progress.say(
                f"The wave of run {wave.runs[0]} began with the fused kernel, which cannot run on "
                f"{self.schedule.machine}. It goes on with plain networks, which round differently."
            )
        wave = wave._replace(network=network)
        self._change_plan(lambda plan: plan.with_wave(wave))
        return wave

    def _change_plan(self, change: Callable[[Plan], Plan]) -> None:
        before, self.schedule.plan = self.schedule.plan, change(self.schedule.plan)
        if self.folder and self.schedule.plan is not before:
            with self.folder.exclusive():  # Other shards change the plan too.
                self.folder.save_plan(change(self.folder.plan()))

    def _merge(self) -> None:
        if self.folder:
            self._merging.maybe(self.folder.merge_curves)

    def _show(self, rows: pd.DataFrame) -> None:
        ownership.check()  # the callback may write into the folder
        self.progress.evaluated(rows["eval_return"].mean())
        if self.options.callback:
            self.options.callback(self.schedule.plan.describe(rows["run"]).merge(rows, on="run"))


def _ready(awaited: dict[_Training, list[Future]], stop: threading.Event) -> list[_Training]:
    """Wait until some waves can go on. An error on another thread is raised here."""
    while True:
        pending = {future for own in awaited.values() for future in own if not future.done()}
        if ready := [training for training, own in awaited.items() if pending.isdisjoint(own)]:
            for future in (future for training in ready for future in awaited[training]):
                future.result()
            return ready
        if stop.is_set() and (
            ready := [t for t in awaited if isinstance(awaited[t], _Dispensable)]
        ):
            return ready
        until = "ALL_COMPLETED" if len(awaited) == 1 else "FIRST_COMPLETED"
        concurrent.futures.wait(pending, _SECONDS_BETWEEN_LOOKS, return_when=until)


def _next_chunk(chunk: int, iterations: int, seconds: float) -> int:
    """The iterations that would take about a second."""
    # It grows by steps, as the cheap iterations of a warm-up say little of later ones.
    return max(1, min(8 * max(iterations, chunk // 8), int(iterations * _CHUNK_SECONDS / seconds)))


def _spaced(iterations: int, count: int) -> set[int]:
    """Up to `count` evenly spaced iterations, the last of which is the end."""
    count = min(count, iterations)
    return set((np.arange(1, count + 1, dtype=np.int64) * iterations // count).tolist())


def _early(iterations: int, count: int) -> set[int]:
    """The start, and halves of the first of `count` evaluations, down to 1% of the budget.

    They are never more than `count`, and a lone evaluation, which asks for no curve, gets none.
    """
    halves = (iterations // count >> halvings for halvings in range(1, min(count, 7)))
    return {0, *(half for half in halves if 100 * half >= iterations)} if count > 1 else set()
