"""Tracing one run's programs, from the code as it is now.

JAX keeps a function's trace for as long as the function lives, even if a global, a data file or a
helper that it read has changed since. So an experiment with any code of the user's is traced anew
for each job. One that is all built in is traced again only if espjax or gymnax was edited in place.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np

from espjax import envs
from espjax._jax import digest
from espjax._jax.garbage import uncollected
from espjax.envs import sticky, wrapping
from espjax.experiment import Experiment, classes
from espjax.loops import Carry, Loop, Pace
from espjax.types import Info, PyTree

ITERATION = jax.ShapeDtypeStruct((), np.int32)
_JOB = jax.make_user_context(0)  # JAX keeps separate traces for each of its values.
_TRACED = ("agents", "envs", "goals", "loops", "networks", "ops", "replay", "rollout", "types")
_TRACED_MODULES = ("gymnax.environments", *(f"espjax.{name}" for name in _TRACED))
_PLAIN = (bool, int, float, str, type(None))

_job, _built_in_job = 1, 0  # The contexts for the user's code are odd, and the others even.
_traces: dict[tuple[int, tuple], "Traces"] = {}
_definitions: dict[tuple[str, str], list] = {}


class Inputs(NamedTuple):
    """What differs between runs. Stacked, every array starts with [runs]."""

    agent: Any
    env: Any
    seed: Any


# One trace of each of these gives the shapes, the estimate of memory and the program of any width.
@jax.jit
def start(inputs: Inputs, loop: Loop) -> Carry:
    return loop.init(*inputs)


@functools.partial(jax.jit, static_argnums=5, inline=True)
def advance(
    carry: Carry,
    inputs: Inputs,
    loop: Loop,
    first: jax.Array,
    stop: jax.Array,
    pace: Pace | None = None,
) -> Carry:
    return loop.advance(*inputs, carry, first, stop, pace)


@functools.partial(jax.jit, inline=True)
def evaluate(carry: Carry, inputs: Inputs, loop: Loop, iteration: jax.Array) -> tuple[dict, Info]:
    """Give only the parts of the carry that change, so that the old one stays whole."""
    after, report = loop.evaluate(*inputs, carry, iteration)
    return {name: getattr(after, name) for name in ("tally", "totals", "goals")}, report


class Traces:
    """The traces that the experiments of one signature share. `of` gives them."""

    def __init__(self, signature: tuple, job: int) -> None:
        _, structure, kinds = self.signature = signature
        shapes = [jax.ShapeDtypeStruct(*kind) for kind in kinds]
        self.inputs, self.loop = jax.tree.unflatten(structure, shapes)
        self._job, self._digests = job, dict[Pace, str]()

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Whatever is traced inside this shares the traces of this job, and none that are older."""
        with _JOB(self._job), uncollected():
            yield

    @functools.cached_property
    def carry(self) -> Carry:
        """The shapes of one run's state."""
        with self.context():
            return stacked(start.eval_shape(self.inputs, self.loop))

    def jaxprs(self, pace: Pace) -> list[Any]:
        """The jaxprs of `start`, `advance` and `evaluate`."""
        shared = self.carry, self.inputs, self.loop, ITERATION
        with self.context():
            return [
                start.trace(self.inputs, self.loop).jaxpr,
                advance.trace(*shared, ITERATION, pace).jaxpr,
                evaluate.trace(*shared).jaxpr,
            ]

    def digest(self, pace: Pace) -> str:
        """A digest of all that a run computes, from its start to its evaluations."""
        if pace not in self._digests:
            settings, carry = paths((self.inputs, self.loop)), jax.tree.leaves(self.carry)
            later = [*map(str, range(len(carry))), *settings, "first"]
            inputs = settings, [*later, "stop"], later
            self._digests[pace] = digest.of(*map(digest.of_outputs, self.jaxprs(pace), inputs))
        return self._digests[pace]


def of(experiment: Experiment) -> Traces:
    key = _built_in_job if _is_built_in(experiment) else _job, signature(experiment)
    return _traces.get(key) or _traces.setdefault(key, Traces(key[1], key[0]))


def job() -> int:
    """A number that changes with each job."""
    return _job


def begin_job() -> None:
    """Let go of the traces whose code may have changed since they were made."""
    global _job, _built_in_job
    _job += 2
    if _built_in_code_was_edited():
        _built_in_job = _job - 1
    for key in [key for key in _traces if key[0] != _built_in_job]:
        del _traces[key]


def signature(experiment: Experiment) -> tuple:
    """Equal for experiments that one program can run."""
    leaves, structure = jax.tree.flatten(
        (Inputs(experiment.agent, experiment.env, 0), experiment.loop)
    )
    kinds = tuple((array.shape, array.dtype) for array in map(as_array, leaves))
    return static_values(structure), structure, kinds


def static_values(structure: Any) -> tuple:
    """The plain static values in a tree. A key needs them, as JAX's hash leaves them out."""
    found, pending = [], [structure]
    while pending:
        node = pending.pop()
        own = node.node_data()[1]
        found += [value for value in own if _is_plain(value)] if type(own) is tuple else []
        pending += (child for child in node.children() if child.node_data())
    return tuple(found)


def as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def paths(tree: PyTree) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def stacked(shapes: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), shapes)


def size_in_bytes(shapes: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


def _is_built_in(experiment: Experiment) -> bool:
    env = experiment.env
    layers = wrapping.layers(sticky.parted(env.gymnax)[0])
    kinds = *classes(experiment.agent, experiment.loop), type(env.params), *map(type, layers)
    return (
        env.name in envs.names()
        and all(kind.__module__.startswith((*_TRACED_MODULES, "builtins")) for kind in kinds)
        and all(_is_plain(v) or hasattr(v, "__array__") for v in experiment.settings.values())
    )


def _built_in_code_was_edited() -> bool:
    """Whether any function or constant was replaced since the last job, as `%autoreload` does."""
    before = dict(_definitions)
    for name, module in list(sys.modules.items()):
        if name.startswith(_TRACED_MODULES):
            own = {k: v for k, v in vars(module).items() if isinstance(v, type)}
            for key, holder in [("", module), *own.items()]:
                # Only types are looked at, as asking a lazy module for an attribute imports it.
                _definitions[name, key] = [
                    value.__code__ if type(value) is FunctionType else value
                    for value in vars(holder).values()
                    if type(value) is FunctionType or _is_plain(value)
                ]
    return any(_definitions[key] != then for key, then in before.items())
