"""A scan for accelerators, where a kernel costs about the same for one turn as for a hundred."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from espjax.types import PyTree

_LARGEST = 2048  # elements a turn; above it, keeping a value costs more than computing it
_MOST_UNROLLED = 4000  # operations, to bound the time to compile


def hoisting_scan(
    body: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    carry: PyTree,
    xs: PyTree,
    unroll: bool = False,
) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan`, with what does not depend on the carry computed first, for all turns at once.

    In a training step that is the keys, the random numbers, the replay indices and the reset
    states, wherever the agent or the environment computes them.

    `unroll` writes out several turns of a small body, which then share the kernels that count and
    that store their outputs. Each copy may round differently.
    """
    first = jax.tree.map(lambda array: array[0], xs)
    nested, result = jax.make_jaxpr(body, return_shape=True)(carry, first)
    flat = jax.make_jaxpr(lambda *leaves: _inlined(nested, leaves))(
        *jax.tree.leaves((carry, first))
    )
    jaxpr, carried = flat.jaxpr, len(jax.tree.leaves(carry))
    carry_vars, x_vars = jaxpr.invars[:carried], jaxpr.invars[carried:]

    late, varying = set(carry_vars), set(x_vars)
    once, ahead, inside = [], [], []
    for eqn in jaxpr.eqns:
        inputs, large = _variables(eqn.invars), any(v.aval.size > _LARGEST for v in eqn.outvars)
        if eqn.effects or large or not late.isdisjoint(inputs):
            inside.append(eqn)
            late.update(eqn.outvars)
        elif not varying.isdisjoint(inputs):
            ahead.append(eqn)
            varying.update(eqn.outvars)
        else:
            once.append(eqn)
    read_inside = _variables([*(v for eqn in inside for v in eqn.invars), *jaxpr.outvars])
    kept = [v for v in dict.fromkeys(read_inside) if v in varying]
    constants = _evaluate(once, dict(zip(jaxpr.constvars, flat.consts, strict=True)))

    def prepare(*x: jax.Array) -> list[jax.Array]:
        return _read(kept, _evaluate(ahead, constants | dict(zip(x_vars, x, strict=True))))

    def turn(carry: PyTree, prepared: list[jax.Array]) -> tuple[PyTree, PyTree]:
        given = zip([*carry_vars, *kept], [*jax.tree.leaves(carry), *prepared], strict=True)
        outputs = _read(jaxpr.outvars, _evaluate(inside, constants | dict(given)))
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    leaves = jax.tree.leaves(xs)
    length, room = len(leaves[0]), _MOST_UNROLLED // max(_count(inside), 1) if unroll else 1
    copies = max(n for n in range(1, 9) if length % n == 0 and n <= max(room, 1))
    return jax.lax.scan(turn, carry, jax.vmap(prepare)(*leaves), length, unroll=copies)


def _count(eqns: Sequence[core.JaxprEqn]) -> int:
    inner = (jaxpr for eqn in eqns for jaxpr in core.jaxprs_in_params(eqn.params))
    return len(eqns) + sum(_count(jaxpr.eqns) for jaxpr in inner)


def _inlined(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    """The results of a jaxpr, by way of the operations inside its jitted calls."""
    jaxpr = closed.jaxpr
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
    return _read(jaxpr.outvars, _evaluate(jaxpr.eqns, dict(given)))


def _evaluate(eqns: Sequence[core.JaxprEqn], values: dict) -> dict:
    for eqn in eqns:
        inputs, primitive = _read(eqn.invars, values), eqn.primitive
        if primitive is core.primitives.jit_p:
            outputs = _inlined(eqn.params["jaxpr"], inputs)
        else:
            with eqn.ctx.manager:
                outputs = primitive.bind(*inputs, **primitive.get_bind_params(eqn.params))
        results = outputs if primitive.multiple_results else [outputs]
        values.update(zip(eqn.outvars, results, strict=True))
    return values


def _read(atoms: Sequence[Any], values: dict) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]
