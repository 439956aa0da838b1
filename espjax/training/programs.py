"""The three compiled programs of a group of runs: start, advance and evaluate.

Each takes the experiments and seeds of its runs, stacked, and maps over them on one device.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from espjax import repeatable
from espjax._jax.cores import cores
from espjax.experiment import Experiment
from espjax.loops import Carry, Pace
from espjax.networks.fused import Use, recording
from espjax.training import tracing
from espjax.training.tracing import ITERATION, Inputs, Traces, as_array
from espjax.types import PyTree

_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_parallel_codegen_split_count": 1}
# A batched QR, as in an orthogonal initialiser, waits for XLA's CPU threads from inside one of
# them. As many of those at once as there are cores is a deadlock, so on a CPU runs start in turn.
_start_in_turn = jax.custom_batching.sequential_vmap(tracing.start)


class Programs(NamedTuple):
    """The programs as futures. XLA compiles each outside Python's lock while the next is traced."""

    start: Future[jax.stages.Compiled]
    advance: Future[jax.stages.Compiled]
    evaluate: Future[jax.stages.Compiled]
    carry: Carry  # its shapes
    kernels: frozenset[Use]  # the fused kernels that `advance` calls


@dataclasses.dataclass(frozen=True)
class _Source:
    """A cache key that compares traces by their digest, so unchanged code compiles only once."""

    signature: tuple
    digest: str
    prints: bool  # whether the code prints, which a digest leaves out
    traces: Traces = dataclasses.field(compare=False)


def stack(experiments: Sequence[Experiment], seeds: Sequence[int]) -> Inputs:
    each = [Inputs(e.agent, e.env, seed) for e, seed in zip(experiments, seeds, strict=True)]
    return jax.tree.map(lambda *values: as_array(values), *each)


@functools.lru_cache(maxsize=256)  # so that every device has the same function, and one trace
def over_runs(fn: Callable, per_run: int, width: int, cpu: bool = True) -> Callable:
    """`fn` mapped over the runs of its first `per_run` arguments; the others are shared."""

    @functools.wraps(fn)
    def mapped(*arguments: PyTree) -> PyTree:
        own, shared = arguments[:per_run], arguments[per_run:]
        if width > 1 or not cpu:
            return jax.vmap(lambda *own: fn(*own, *shared))(*own)
        # A vmap of one would turn each `cond` into both of its branches. That is slower on a CPU,
        # and faster on an accelerator, whose host has to wait for a branch.
        result = fn(*jax.tree.map(lambda array: array[0], own), *shared)
        return jax.tree.map(lambda array: array[None], result)

    return mapped


def pace_of(experiments: Sequence[Experiment], platform: str) -> Pace:
    """How these runs, which train in step, lay out their iterations."""
    return experiments[0].loop.pace([each.agent for each in experiments], cpu=platform == "cpu")


def compiled(
    experiment: Experiment, width: int, device: jax.Device, fused: bool, pace: Pace
) -> Programs:
    traces = tracing.of(experiment)
    prints = any(jaxpr.effects for jaxpr in traces.jaxprs(pace))
    source = _Source(traces.signature, traces.digest(pace), prints, traces)
    return _compiled(source, width, device, fused, pace)


@functools.lru_cache(maxsize=64)
def _compiled(source: _Source, width: int, device: jax.Device, fused: bool, pace: Pace) -> Programs:
    traces, loop = source.traces, source.traces.loop
    inputs, carry = tracing.stacked((traces.inputs, traces.carry), width)
    place, is_cpu = jax.sharding.make_single_device_sharding(device), device.platform == "cpu"
    pool = ThreadPoolExecutor(min(3, cores()))

    def compiling(fn: Callable, own: tuple, shared: tuple, **cpu_options: Any) -> Future:
        traced = jax.jit(
            over_runs(fn, len(own), width, is_cpu),
            in_shardings=place,
            out_shardings=place,
            static_argnums=(len(own) + len(shared) - 1,) if shared[-1] is pace else (),
            donate_argnums=(0,) if fn is tracing.advance else (),
        ).trace(*own, *shared)
        options = repeatable.options(traced.jaxpr, device.platform)
        return pool.submit(
            traced.lower().compile, _CPU_OPTIONS | cpu_options if is_cpu else options
        )

    brief = repeatable.cpu_options(effort=1)
    with traces.context():
        with recording() if fused else contextlib.nullcontext(()) as kernels:
            advance = compiling(
                tracing.advance, (carry, inputs), (loop, ITERATION, ITERATION, pace)
            )
        start = compiling(_start_in_turn if is_cpu else tracing.start, (inputs,), (loop,), **brief)
        evaluate = compiling(tracing.evaluate, (carry, inputs), (loop, ITERATION), **brief)
    pool.shutdown(wait=False)
    return Programs(start, advance, evaluate, carry, frozenset(kernels))
