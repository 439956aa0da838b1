"""Digests of what a traced function computes.

A value's digest is made from the operation that gave it and the digests of its operands, down to
the inputs and the constants. So it covers all that the value depends on, and nothing else: not
names, comments, the order of lines, unused code, printing, or how the code is split into functions.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

# These give the results of the function that they hold. Any gradient has been traced already.
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
_COMMUTATIVE = {"add", "add_any", "mul", "max", "min", "and", "or", "xor", "eq", "ne"}
_COPIES = {"copy", "stop_gradient", "name", "convert_element_type"}  # if they keep the type
# These parameters hold a Python function, or change no result.
_IGNORED = {"callback", "weak_type"}
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def of_outputs(closed: Any, inputs: Sequence[str]) -> list[str]:
    """The digest of each output of a closed jaxpr, given a name for each of its inputs."""
    writes: list[str] = []
    outputs = _evaluate(closed, list(inputs), writes)
    return [of(output, writes) for output in outputs] if writes else outputs


def of(*parts: object) -> str:
    """A digest of plain Python values."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def of_array(array: Any) -> str:
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array[...] if isinstance(array, jax.Ref) else array)
    return of(array.dtype.name, array.shape, hashlib.blake2b(array.tobytes()).digest())


def calls_python(jaxpr: Any) -> bool:
    """Whether its results depend on a callback, whose code no digest can see."""
    return any(
        equation.primitive.name in ("pure_callback", "io_callback", "buffer_callback")
        or any(map(calls_python, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _evaluate(closed: Any, inputs: list[str], writes: list[str]) -> list[str]:
    """Run a jaxpr on digests. `writes` collects the operations that change a mutable array."""
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    given = [*map(of_array, constants), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=False))

    def read(atom: Any) -> str:
        if isinstance(atom, core.Literal):
            return of_array(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return known.get(atom, "")

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)), writes)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: Any, operands: list[str], writes: list[str]) -> list[str]:
    name, params, bodies = equation.primitive.name, equation.params, list(_bodies(equation.params))
    if name in _CALLS:
        return _evaluate(bodies[0], operands, writes)
    if name in _COPIES and equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype:
        return operands
    if name == "cond":
        branches = [_evaluate(body, operands[1:], writes) for body in bodies]
        return [of(name, operands[0], each) for each in zip(*branches, strict=True)]
    if name == "while":
        tested, constants = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = _numbered(operands[constants:])
        test = _evaluate(params["cond_jaxpr"], operands[:tested] + carry, writes)
        turn = _evaluate(params["body_jaxpr"], operands[tested:constants] + carry, writes)
        return _numbered([of(name, test, turn)] * len(turn))
    if name == "scan":
        constants, carried = _scan_sizes(params, operands)
        turn = _evaluate(bodies[0], operands[:constants] + _numbered(operands[constants:]), writes)
        whole = of(name, params["length"], params["reverse"], turn[:carried])
        return _numbered([whole] * carried) + [of(whole, each) for each in turn[carried:]]

    options = {key: _text(params[key], writes) for key in sorted(params.keys() - _IGNORED)}
    whole = of(name, options, sorted(operands) if name in _COMMUTATIVE else operands)
    if name in ("swap", "addupdate"):
        writes.append(whole)
    return _numbered([whole] * len(equation.outvars))


def _numbered(digests: list[str]) -> list[str]:
    return [of(place, digest) for place, digest in enumerate(digests)]


def _scan_sizes(params: dict, operands: list[str]) -> tuple[int, int]:
    """How many operands are constants, and how many are carried."""
    if "ft_in" not in params:  # before jax 0.11
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].update(operands).unpack()
    return len(list(constants)), len(list(carry))


def _bodies(params: dict) -> Iterator[Any]:
    for value in params.values():
        yield from filter(_is_jaxpr, value if isinstance(value, tuple) else [value])


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _text(value: Any, writes: list[str]) -> object:
    """A parameter of an operation, in the same form in every process."""
    if _is_jaxpr(value):
        inputs = _numbered([""] * len(getattr(value, "jaxpr", value).invars))
        return _evaluate(value, inputs, writes)
    if isinstance(value, tuple | list):
        return [_text(each, writes) for each in value]
    return of_array(value) if isinstance(value, np.ndarray) else _ADDRESS.sub("", repr(value))
