"""A run's greedy policy as a program that runs without espjax."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from espjax.errors import InputError
from espjax.runs import Run
from espjax.types import PyTree

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_STABLEHLO = "1.13.7"  # every JAX that espjax supports can read this version
_MLIR_MAGIC = b"ML\xefR"


def export(run: Run) -> bytes:
    """The greedy policy with its weights, serialised by `jax.export`.

    `jax.export.deserialize(data).call(observations)` gives the actions of `run.act`, for a batch
    of any size, on a CPU, GPU or TPU. It needs only `flatbuffers` and any JAX from 0.10 to 0.12.
    Later versions promise to read an export for only six months, so keep the run folder too.

    The observations are the environment's own, with a leading axis: [batch, ...]. Tuples, lists and
    dictionaries with string keys keep their form. Any other container becomes a dictionary of its
    arrays by their dotted paths, because an export cannot hold it. The policy includes the
    normaliser, and any mask that follows from the observation. A mask that comes from the state is
    a second argument, `call(observations, masks)`, which is [batch, actions] and true where legal.

    A recurrent agent is called as `actions, memory = call(observations, memory, first)`, with any
    masks second. Where `first` [batch] is true an episode begins, and `memory` [batch, size] is
    ignored.

    Args:
        run: One trained run, such as `runs[0]`.

    Returns:
        The bytes to write to a file.
    """
    if not isinstance(run, Run):
        raise InputError(f"{run!r:.60} is not one run; give one such as runs[0].")
    agent, env = run.experiment.agent, run.experiment.env
    if getattr(agent, "seconds", 0):
        raise InputError(
            "This policy runs in Python, and an export can hold only JAX's operations."
        )
    if agent.diverged(run.state):
        raise InputError(f"Run {run.id} has diverged: its values have blown up. Export another.")
    initial = jax.tree.map(jnp.asarray, agent.initial_carry(run.state))
    (observation, as_observed), (memory, as_memory) = _plain(env.layout.like), _plain(initial)
    inputs = {"observation": observation}
    inputs |= {"mask": jnp.ones(env.spec.num_actions, bool)} if env.traits.action_mask else {}
    inputs |= {} if initial is None else {"memory": memory, "first": jnp.array(True)}

    def one(*arrays: PyTree) -> Any:
        given = dict(zip(inputs, arrays, strict=True))
        observation, mask = as_observed(given["observation"]), given.get("mask")
        if initial is None:
            return run.act(observation, mask)
        restart = functools.partial(jnp.where, given["first"])
        memory = jax.tree.map(restart, initial, as_memory(given["memory"]))
        action, memory = run.act_and_remember(observation, memory, mask)
        return action, _plain(memory)[0]

    def espjax_policy(*batches: PyTree) -> Any:
        if env.spec.afterstate:  # each observation is a batch of its own, of candidates
            return jax.lax.map(lambda each: one(*each), batches)
        return jax.vmap(one)(*batches)

    (batch,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), [*inputs.values()]
    )
    with _without_source_paths():
        exported = jax.export.export(jax.jit(espjax_policy), platforms=PLATFORMS)(*shapes)
    return bytes(_for_older_jax(exported).serialize())


def _for_older_jax(exported: jax.export.Exported) -> jax.export.Exported:
    """JAX writes a version of StableHLO that is four weeks old, which no older JAX can read."""
    with mlir.make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        try:
            program = stablehlo.serialize_portable_artifact(module, _STABLEHLO, True)
        except ValueError:  # a network of the user's may need a newer operation
            logging.getLogger("espjax").warning("This export needs JAX %s.", jax.__version__)
            return exported
    return dataclasses.replace(exported, mlir_module_serialized=program)


def signature(data: bytes) -> str:
    """What an exported policy takes and gives, such as `takes float32[batch,4] and gives ...`."""

    def shown(tree: PyTree) -> str:
        return str(jax.tree.map(lambda array: array.str_short(), tree)).replace("'", "")

    exported = jax.export.deserialize(bytearray(data))
    inputs, _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    results = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    return f"takes {', '.join(map(shown, inputs))} and gives {shown(results)}"


def is_export(path: Path) -> bool:
    """Whether this is an exported policy or an empty file, and so safe to overwrite."""
    try:
        if not path.is_file():
            return False
        data = path.read_bytes()
    except OSError:
        return False
    return not data or (b"espjax_policy" in data and _MLIR_MAGIC in data)


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """Keep JAX from writing the paths of this machine's source files into the export."""
    before = getattr(jax.config, name := "jax_traceback_in_locations_limit")
    jax.config.update(name, 0)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _plain(tree: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """The tree in built-in containers, and a function that converts such a tree back."""
    named, structure = jax.tree.flatten_with_path(tree)
    if _is_plain(structure):
        return tree, lambda same: same
    flat = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in named}
    return flat, lambda given: jax.tree.unflatten(structure, [given[name] for name in flat])


def _is_plain(structure: Any) -> bool:
    kind, keys = structure.node_data() or (tuple, ())
    if kind is dict and not all(isinstance(key, str) for key in keys):
        return False
    return kind in (dict, tuple, list, type(None)) and all(map(_is_plain, structure.children()))
