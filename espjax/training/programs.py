"""The three compiled programs of a group of runs: start, advance and evaluate.

Each takes the experiments and seeds of its runs, stacked, and maps over them on one device.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from espjax import repeatable
from espjax._jax.garbage import uncollected
from espjax.experiment import Experiment
from espjax.loops import Carry, Loop, Pace
from espjax.networks.fused import Use, recording
from espjax.training.machine import cores
from espjax.types import Info, PyTree

_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_parallel_codegen_split_count": 1}
# For programs that run only briefly: the older code generator compiles in half the time.
_BRIEF = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_ITERATION = jax.ShapeDtypeStruct((), np.int32)


class Inputs(NamedTuple):
    """What differs between runs. Stacked, every array starts with [runs]."""

    agent: Any
    env: Any
    seed: Any


class Programs(NamedTuple):
    """XLA compiles outside Python's lock, so each compiles while the next is traced."""

    start: Future[jax.stages.Compiled]
    advance: Future[jax.stages.Compiled]
    evaluate: Future[jax.stages.Compiled]
    carry: Carry  # its shapes
    kernels: frozenset[Use]  # the fused kernels that `advance` calls


def start(inputs: Inputs, loop: Loop) -> Carry:
    return loop.init(*inputs)


def advance(
    carry: Carry,
    inputs: Inputs,
    loop: Loop,
    first: jax.Array,
    stop: jax.Array,
    pace: Pace | None = None,
) -> Carry:
    return loop.advance(*inputs, carry, first, stop, pace)


def evaluate(carry: Carry, inputs: Inputs, loop: Loop, iteration: jax.Array) -> tuple[dict, Info]:
    """It gives only the parts of the carry that change, and leaves the old one whole."""
    after, report = loop.evaluate(*inputs, carry, iteration)
    return {name: getattr(after, name) for name in ("tally", "totals", "goals")}, report


def as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def stack(experiments: Sequence[Experiment], seeds: Sequence[int]) -> Inputs:
    each = [Inputs(e.agent, e.env, seed) for e, seed in zip(experiments, seeds, strict=True)]
    return jax.tree.map(lambda *values: as_array(values), *each)


def signature(experiment: Experiment) -> tuple:
    """Equal for experiments that one program can run."""
    leaves, structure = jax.tree.flatten(
        (Inputs(experiment.agent, experiment.env, 0), experiment.loop)
    )
    kinds = tuple((array.shape, array.dtype) for array in map(as_array, leaves))
    return static_values(structure), structure, kinds


def static_values(structure: Any) -> tuple:
    """The plain ones of a tree, for a key. JAX's hash of a structure leaves them out."""
    found, pending = [], [structure]
    while pending:
        node = pending.pop()
        own = node.node_data()[1]
        found += [value for value in own if _is_plain(value)] if type(own) is tuple else []
        pending += (child for child in node.children() if child.node_data())
    return tuple(found)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in (int, float, str)


def carry_shapes(experiment: Experiment) -> Carry:
    """The shapes of one run's state."""
    return _carry_shapes(signature(experiment))


def size_in_bytes(shapes: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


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
    return _compiled(signature(experiment), width, device, fused, pace)


def forget() -> None:
    """Drop all that was traced or compiled, as the code behind it has changed."""
    jax.clear_caches()
    for cached in _carry_shapes, _compiled, over_runs:
        cached.cache_clear()


def shapes(signature: tuple) -> tuple[Inputs, Loop]:
    _, structure, kinds = signature
    return jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*kind) for kind in kinds])


@uncollected()
def jaxprs(signature: tuple, pace: Pace) -> list[Any]:
    """Those of one run's start, advance and evaluate."""
    (inputs, loop), carry = shapes(signature), _stacked(_carry_shapes(signature))
    return [
        _traced_start.trace(inputs, loop).jaxpr,
        _traced_advance.trace(carry, inputs, loop, _ITERATION, _ITERATION, pace).jaxpr,
        _traced_evaluate.trace(carry, inputs, loop, _ITERATION).jaxpr,
    ]


def _stacked(one: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), one)


# One trace of each gives the shapes, the estimate of memory and the program of any width.
_traced_start = jax.jit(start)
_traced_advance = jax.jit(advance, static_argnums=5, inline=True)
_traced_evaluate = jax.jit(evaluate, inline=True)
# A batched QR, as in an orthogonal initialiser, waits for XLA's CPU threads from inside one of
# them. As many of those at once as there are cores is a deadlock, so on a CPU runs start in turn.
_start_in_turn = jax.custom_batching.sequential_vmap(_traced_start)


@functools.cache
@uncollected()
def _carry_shapes(signature: tuple) -> Carry:
    return _traced_start.eval_shape(*shapes(signature))


@functools.lru_cache(maxsize=64)
@uncollected()
def _compiled(
    signature: tuple, width: int, device: jax.Device, fused: bool, pace: Pace
) -> Programs:
    inputs, loop = shapes(signature)
    inputs, carry = _stacked(inputs, width), _stacked(_carry_shapes(signature), width)
    place, is_cpu = jax.sharding.make_single_device_sharding(device), device.platform == "cpu"
    pool = ThreadPoolExecutor(min(3, cores()))

    def compiling(fn: Callable, own: tuple, shared: tuple, **cpu_options: Any) -> Future:
        traced = jax.jit(
            over_runs(fn, len(own), width, is_cpu),
            in_shardings=place,
            out_shardings=place,
            static_argnums=(len(own) + len(shared) - 1,) if shared[-1] is pace else (),
            donate_argnums=(0,) if fn is _traced_advance else (),
        ).trace(*own, *shared)
        options = repeatable.options(traced.jaxpr, device.platform)
        return pool.submit(
            traced.lower().compile, _CPU_OPTIONS | cpu_options if is_cpu else options
        )

    with recording() if fused else contextlib.nullcontext(()) as kernels:
        advancing = compiling(
            _traced_advance, (carry, inputs), (loop, _ITERATION, _ITERATION, pace)
        )
    starting = compiling(_start_in_turn if is_cpu else _traced_start, (inputs,), (loop,), **_BRIEF)
    evaluating = compiling(_traced_evaluate, (carry, inputs), (loop, _ITERATION), **_BRIEF)
    pool.shutdown(wait=False)
    return Programs(starting, advancing, evaluating, carry, frozenset(kernels))
