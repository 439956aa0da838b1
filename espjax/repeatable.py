"""Compiling so that a program gives the same bits on every GPU of a kind, every time.

XLA times candidate kernels as it compiles, and the winners round differently. That is turned off
for every program. Some operations also add floats in the order in which threads arrive. XLA's
remedy for those slows the whole program, so only a program that has one gets it.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp

from espjax._jax import host

_ACCUMULATING = ("scatter-add", "scatter-sub", "scatter-mul")
# A convolution's gradient is a convolution too, and cuDNN may sum it with atomics.
_UNORDERED = ("conv_general_dilated", "select_and_scatter_add")
_LOWERINGS = {"gpu": ("cuda", "rocm")}


def jit(fn: Callable, effort: int | None = None, **jit_options: Any) -> Callable:
    """`jax.jit` with these options. Inside another transformation, the outer one decides.

    Args:
        effort: how hard a CPU's compiler optimises, if less than usual. At 1 it takes about half
            the time. At 0 it takes a sixth, but the program is slower and rounds differently.
        **jit_options: those of `jax.jit`.
    """
    plain = jax.jit(fn, **jit_options)
    on_cpu = plain
    if effort is not None:
        on_cpu = jax.jit(fn, compiler_options=cpu_options(effort), **jit_options)

    @functools.lru_cache(maxsize=64)
    def suited(jaxpr: Any) -> Callable:
        return jax.jit(fn, compiler_options=options(jaxpr, "gpu"), **jit_options)

    @functools.wraps(fn)
    @host.original_errors()
    def call(*arguments: Any, **named: Any) -> Any:
        platform = jax.default_backend()
        if platform not in ("cpu", "gpu") or _is_tracing():
            return plain(*arguments, **named)
        if platform == "cpu":
            return on_cpu(*arguments, **named)
        return suited(plain.trace(*arguments, **named).jaxpr)(*arguments, **named)

    return call


def options(jaxpr: Any, platform: str) -> dict[str, Any]:
    """XLA's options for this program. CPUs and TPUs repeat themselves without any."""
    if platform != "gpu":
        return {}
    unordered = any(map(_is_unordered, _equations(jaxpr, platform)))
    ordering = {"xla_gpu_exclude_nondeterministic_ops": True} if unordered else {}
    return {"xla_gpu_autotune_level": 0, **ordering}


def bodies(equation: Any, platform: str) -> list[Any]:
    """The jaxprs inside an equation, without the branches that are for other platforms."""
    inner = list(jax.extend.core.jaxprs_in_params(equation.params))
    if not (branches := equation.params.get("branches_platforms")):
        return inner
    names = {*_LOWERINGS.get(platform, [platform])}
    pairs = list(zip(inner, branches, strict=True))
    own = [body for body, platforms in pairs if names.intersection(platforms or ())]
    return own or [body for body, platforms in pairs if platforms is None]


def cpu_options(effort: int) -> dict[str, Any]:
    """XLA's options for a program that runs briefly. Those set in XLA_FLAGS stay as they are."""
    wanted = {"xla_backend_optimization_level": effort, "xla_cpu_parallel_codegen_split_count": 1}
    if jax.__version_info__ < (0, 11):
        wanted["xla_cpu_use_fusion_emitters"] = False  # the older code generator is quicker
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in wanted.items() if name not in flags}


def _equations(jaxpr: Any, platform: str) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies(equation, platform):
            yield from _equations(body, platform)


def _is_unordered(equation: Any) -> bool:
    if equation.primitive.name not in _ACCUMULATING:
        return equation.primitive.name in _UNORDERED
    target, indices, _ = (variable.aval for variable in equation.invars)
    # Entries of a batch never meet, so the gradient of one pick from each row is safe.
    batched = equation.params["dimension_numbers"].scatter_indices_batching_dims
    count = math.prod(size for axis, size in enumerate(indices.shape[:-1]) if axis not in batched)
    may_repeat = count > 1 and not equation.params["unique_indices"]
    return may_repeat and jnp.issubdtype(target.dtype, jnp.inexact)


def _is_tracing() -> bool:
    now = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return now != jax.extend.core.get_opaque_trace_state()
