"""A wave on its devices.

Its methods give futures at once, so that one thread can keep the waves of many devices going.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np
import pandas as pd

from espjax.loops import Carry
from espjax.store.checkpoints import Arrays, Rows
from espjax.store.plan import Wave
from espjax.store.trees import from_arrays, named_leaves, to_arrays
from espjax.training import programs, tracing
from espjax.training.schedule import Schedule
from espjax.types import PyTree

_PIECE_BYTES = 2**26  # of an array, fetched from its device at a time
Evaluation = tuple[dict[str, PyTree], Arrays]  # the parts of the carry that change, and columns


@dataclasses.dataclass
class _Vmap:
    rows: range  # of the wave. If they are fewer than its width, the last is repeated
    device: jax.Device
    programs: programs.Programs
    arguments: tuple  # the runs' inputs, and the loop
    carry: Any = None


class LiveWave:
    def __init__(
        self, wave: Wave, schedule: Schedule, devices: Sequence[jax.Device], pool: Executor
    ) -> None:
        self.runs, self._width, self._pool = wave.runs, wave.width, pool
        self.seconds = 0.0  # spent in training, over all its processes. NaN if it is unknown
        experiments = [schedule.experiment_of(run) for run in wave.runs]
        self.loop, self.iteration = experiments[0].loop, 0
        loop, fused = jax.tree.map(tracing.as_array, self.loop), wave.network == "fused"
        pace = programs.pace_of(experiments, devices[0].platform)
        self._may_cut = any(each.loop.may_cut(each.env) for each in experiments)
        self._vmaps = []
        for first, device in zip(range(0, len(wave.runs), wave.width), itertools.cycle(devices)):
            rows = range(first, min(first + wave.width, len(wave.runs)))
            inputs = programs.stack(
                [experiments[row] for row in self._padded(rows)],
                [schedule.plan.runs[wave.runs[row]][1] for row in self._padded(rows)],
            )
            compiled = programs.compiled(experiments[0], wave.width, device, fused, pace)
            self._vmaps.append(
                _Vmap(rows, device, compiled, jax.device_put((inputs, loop), device))
            )

    @property
    def step(self) -> int:
        """Environment steps that each run has taken."""
        return self.iteration * self.loop.iteration_steps

    def compiling(self) -> list[Future]:
        each = (vmap.programs for vmap in self._vmaps)
        return [future for own in each for future in (own.start, own.advance, own.evaluate)]

    def start(self) -> list[Future]:
        return self._each(lambda vmap: vmap.programs.start.result()(*vmap.arguments))

    def restore(self, step: int, seconds: float, arrays: Arrays) -> None:
        """Load a checkpoint. It blocks, so that the host holds only one wave's arrays at a time."""
        for vmap in self._vmaps:
            whole = len(vmap.rows) == self._width  # Then a view will do, without a copy.
            rows = slice(vmap.rows.start, vmap.rows.stop) if whole else self._padded(vmap.rows)
            carry = from_arrays(
                {k: array[rows] for k, array in arrays.items()}, vmap.programs.carry
            )
            vmap.carry = jax.block_until_ready(jax.device_put(carry, vmap.device))
        self.iteration = step // self.loop.iteration_steps
        self.seconds = seconds

    def advance(self, stop: int) -> list[Future]:
        span, self.iteration = (np.int32(self.iteration), np.int32(stop)), stop
        return self._each(
            lambda vmap: vmap.programs.advance.result()(vmap.carry, *vmap.arguments, *span)
        )

    def evaluate(self) -> list[Future[Evaluation]]:
        """Start evaluating. Nothing changes until `accept`, so the wave can be saved meanwhile."""

        def report(vmap: _Vmap) -> Evaluation:
            arguments = vmap.carry, *vmap.arguments, np.int32(self.iteration)
            changes, info = vmap.programs.evaluate.result()(*arguments)
            return changes, {k: column[: len(vmap.rows)] for k, column in to_arrays(info).items()}

        return [self._pool.submit(report, vmap) for vmap in self._vmaps]

    def accept(self, evaluations: Sequence[Evaluation], seconds: float) -> pd.DataFrame:
        """Take over what `evaluate` changed, and give a row of the curves for each run."""
        for vmap, (changes, _) in zip(self._vmaps, evaluations, strict=True):
            vmap.carry = vmap.carry.replace(**changes)
        reports = [report for _, report in evaluations]
        columns = {name: np.concatenate([part[name] for part in reports]) for name in reports[0]}
        if not self._may_cut:
            columns.pop("eval_cut", None)
        # Through its shortest decimal form, so that a value reads the same in memory and in CSV.
        plain = {
            k: v if v.dtype == bool else v.astype(str).astype(float) for k, v in columns.items()
        }
        return pd.DataFrame({"run": self.runs, "step": self.step, "seconds": seconds, **plain})

    def arrays(self, part: Callable[[Carry], PyTree] = lambda carry: carry) -> dict[str, Rows]:
        """The runs' state, or a part of it, with a row per run. Read it before the next chunk."""
        named = [named_leaves(part(vmap.carry)) for vmap in self._vmaps]

        def pieces(name: str) -> Iterator[np.ndarray]:
            for vmap, leaves in zip(self._vmaps, named, strict=True):
                yield from _fetched(leaves[name], len(vmap.rows))

        return {name: Rows(len(self.runs), pieces(name)) for name in named[0]}

    def _padded(self, rows: range) -> list[int]:
        return [*rows, *[rows[-1]] * (self._width - len(rows))]

    def _each(self, new_carry: Callable[[_Vmap], Carry]) -> list[Future]:
        def replace(vmap: _Vmap) -> None:
            # Waiting inside the thread is what makes the calls run side by side.
            vmap.carry = jax.block_until_ready(new_carry(vmap))

        return [self._pool.submit(replace, vmap) for vmap in self._vmaps]


def _fetched(array: jax.Array, count: int) -> Iterator[np.ndarray]:
    """The first `count` rows. JAX keeps the host's copy of an array for as long as the array."""
    if array.nbytes <= _PIECE_BYTES:
        yield np.asarray(array)[:count]
        return
    rows = max(1, len(array) * _PIECE_BYTES // array.nbytes)
    for first in range(0, count, rows):
        yield np.asarray(jax.lax.dynamic_slice_in_dim(array, first, min(rows, count - first)))
