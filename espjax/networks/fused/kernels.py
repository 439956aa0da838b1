"""The two kernels of a layer stack, in Pallas for Mosaic GPU: their grids and their memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from espjax.networks.fused.block import Block
from espjax.networks.fused.memory import Ref
from espjax.networks.fused.stack import Layers, Use
from espjax.networks.fused.tiles import STEP, TILE, Index, extent, rounded, shared

_SHARED_BYTES = 227 * 1024
_REDUCTION_BYTES = 4096  # scratch memory in which the warps add up layer norm's sums


@functools.partial(jax.jit, static_argnums=0)
def forward(use: Use, layers: Layers, inputs: jax.Array) -> jax.Array:
    """[batch, inputs] to [batch, outputs]."""

    def body(block: Block, _: Index, inputs: Ref, outputs: Ref) -> None:
        block.forward(inputs, outputs)

    outputs = jax.ShapeDtypeStruct((use.batch, use.sizes[-1]), jnp.float32)
    return _launch(use, body, layers, inputs, outputs)


@functools.partial(jax.jit, static_argnums=0)
def backward(
    use: Use, layers: Layers, inputs: jax.Array, cotangents: jax.Array
) -> tuple[Layers, jax.Array | None]:
    """The gradients of the layers and, if `use.of_inputs`, of the inputs."""

    def body(block: Block, number: Index, given: tuple, results: tuple) -> None:
        (inputs, cotangents), (d_layers, d_inputs) = given, results
        own = [[ref.at[number] for ref in layer] for layer in d_layers]
        block.backward(inputs, cotangents, own, d_inputs)

    def per_block(array: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_blocks(use), *array.shape), array.dtype)

    d_inputs = jax.ShapeDtypeStruct(inputs.shape, inputs.dtype) if use.of_inputs else None
    results = jax.tree.map(per_block, [*layers[:-1], layers[-1][:1]]), d_inputs
    parts, d_inputs = _launch(use, body, layers, (inputs, cotangents), results)
    # Summed here, not by atomic adds, so that the order is fixed.
    *d_hidden, (d_kernel,) = jax.tree.map(lambda part: part.sum(axis=0), parts)
    return [*d_hidden, (d_kernel, cotangents.sum(axis=0))], d_inputs


def _launch(use: Use, body: Callable, layers: Layers, given: Any, results: Any) -> Any:
    """Call `body(block, its number, given, results)` for each block, on pytrees of references."""
    rows = _rows(use)
    arrays, structure = jax.tree.flatten((layers, given))
    arrays = [array.astype(jnp.uint8) if array.dtype == bool else array for array in arrays]
    shapes, result_structure = jax.tree.flatten(results)

    def layer_stack(*refs: Ref) -> None:
        layers, given = jax.tree.unflatten(structure, refs[: len(arrays)])
        number = jax.lax.axis_index("blocks") if _blocks(use) > 1 else 0  # a constant folds masks
        block = Block(use.activation, layers, number * rows, rows, *refs[-2:])
        body(block, number, given, jax.tree.unflatten(result_structure, refs[len(arrays) : -2]))

    call = plgpu.kernel(
        layer_stack,
        out_type=shapes,
        scratch_types=_shared_memory(use, rows),
        grid=(_blocks(use),),
        grid_names=("blocks",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            reduction_scratch_bytes=_REDUCTION_BYTES * use.layer_norm,
        ),
    )
    return jax.tree.unflatten(result_structure, call(*arrays))


def _shared_memory(use: Use, rows: int) -> tuple:
    """The shared memory for one tile of inputs or cotangents, and for each hidden layer."""
    streamed = max(use.sizes[0], use.sizes[-1]) if use.backward else use.sizes[0]
    stage, hidden = shared((2, rounded(rows, TILE), extent(streamed)), jnp.bfloat16), []
    for size in use.sizes[1:-1]:
        shape = pl.cdiv(size, TILE), TILE, rows
        # Slopes are near or below 1 and standardised values below 16, so float16 has their range.
        kept = ["slopes"] * (use.activation != "relu") + ["standard"] * use.layer_norm
        halves = {name: shared(shape, jnp.float16) for name in kept if use.backward}
        hidden.append({"values": shared((2, *shape), jnp.bfloat16), **halves})
    return stage, hidden


def _rows(use: Use) -> int:
    """The rows of a block: as many as its shared memory holds, up to 128."""

    def fits(rows: int) -> bool:
        buffers = jax.tree.leaves(_shared_memory(use, rows))
        room = _SHARED_BYTES - _REDUCTION_BYTES * use.layer_norm
        return sum(2 * math.prod(buffer.shape) for buffer in buffers) <= room

    return min(next(filter(fits, (128, 64, 32))), rounded(use.batch, STEP))


def _blocks(use: Use) -> int:
    return pl.cdiv(use.batch, _rows(use))
