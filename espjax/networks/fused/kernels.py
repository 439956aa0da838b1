"""The two kernels of a layer stack, in Pallas for Mosaic GPU.

A block of threads takes some rows of the batch through all layers. Their activations stay in
shared memory, as [units, rows], and the backward kernel makes them again. Weights pass through
registers a tile at a time, as the left factor, so their size is no limit.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from espjax.networks.fused.memory import Ref
from espjax.networks.fused.stack import Layers, sizes_of
from espjax.networks.fused.tiles import (
    STEP,
    TILE,
    Factor,
    Index,
    Matrix,
    each_tile,
    extent,
    product,
    rounded,
    shared,
    spread,
)

_SHARED_BYTES = 227 * 1024
_OPTIONS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, reduction_scratch_bytes=0
)


def _relu(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.maximum(z, 0), (z > 0).astype(z.dtype)


def _tanh(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    value = jnp.tanh(z)
    return value, 1 - value * value


def _swish(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate = jax.lax.rsqrt(1 + jnp.exp(-z)) ** 2  # a sigmoid, without the cost of a division
    return z * gate, gate + z * gate * (1 - gate)


# Each gives its value and its slope, and is zero at zero, which keeps padding out of the sums.
ACTIVATIONS = {"relu": _relu, "tanh": _tanh, "swish": _swish}


class _Resident:
    """A hidden layer's activations, and later their cotangents, in shared memory."""

    def __init__(self, size: int, values: Ref, slopes: Ref = None):
        self.size, self.values, self.slopes = size, values, slopes

    def whole(self, tile: Index) -> Factor:
        """[64 units, rows]"""
        return Factor.at(self.values, tile)

    def by_unit(self, tile: Index) -> Factor:
        return Factor.at(self.values, tile, pl.ds(0, extent(self.size)))

    def by_row(self, tile: Index) -> Factor:
        return self.by_unit(tile).transposed()


class _Streamed:
    """The inputs, or the outputs' cotangents. Each tile takes the place of the one before."""

    def __init__(self, ref: Ref, first_row: Index, rows: int, stage: Ref):
        self.matrix, self.size = Matrix.of(ref), ref.shape[1]
        self.first_row, self.rows, self.stage = first_row, rows, stage

    def by_unit(self, tile: Index) -> Factor:
        return self.by_row(tile).transposed()

    def by_row(self, tile: Index) -> Factor:
        columns = pl.ds(0, extent(self.size))
        room = Factor.at(self.stage, slice(None), columns)
        room.store(self.matrix.read((self.first_row, tile * TILE), room.high.shape))
        return Factor.at(self.stage, pl.ds(0, self.rows), columns)


_Units = _Resident | _Streamed


def _weighted(weights: Matrix, tile: Index, units: _Units, rows: int) -> jax.Array:
    """A tile of weights @ units: [64, rows]."""

    def factors(inner: Index) -> tuple[Factor, Factor]:
        left = weights.read((tile * TILE, inner * TILE), (TILE, extent(units.size)))
        return Factor.of(left), units.by_unit(inner)

    return product((TILE, rows), units.size, factors)


def _affine(layer: tuple[Ref, Ref], tile: Index, inputs: _Units, rows: int) -> jax.Array:
    kernel, bias = map(Matrix.of, layer)
    shift = spread(bias.read((tile * TILE,), (TILE,)), (TILE, rows), 0)
    return _weighted(kernel.transposed(), tile, inputs, rows) + shift


def _activate(
    activation: str, layer: tuple[Ref, Ref], inputs: _Units, outputs: _Resident, rows: int
) -> None:
    @each_tile(outputs.size)
    def _(tile: Index) -> None:
        values, slopes = ACTIVATIONS[activation](_affine(layer, tile, inputs, rows))
        if outputs.slopes is not None:
            outputs.slopes[tile] = slopes.astype(outputs.slopes.dtype)
        outputs.whole(tile).store(values)


def _write_outer_product(gradient: Matrix, left: _Resident, right: _Units) -> None:
    """The sum over rows of left ⊗ right."""

    @each_tile(right.size)
    def _(column: Index) -> None:
        second = right.by_row(column)

        @each_tile(left.size)
        def _(row: Index) -> None:
            total = product((TILE, extent(right.size)), 1, lambda _: (left.whole(row), second))
            gradient.write((row * TILE, column * TILE), total)


def _pull_back(kernel: Ref, above: _Units, below: _Resident, d_bias: Ref, rows: int) -> None:
    """Replace a layer's activations by the cotangents of its sums."""

    @each_tile(below.size)
    def _(tile: Index) -> None:
        pulled = _weighted(Matrix.of(kernel), tile, above, rows)
        pulled *= below.slopes[tile].astype(jnp.float32)
        Matrix.of(d_bias).write((tile * TILE,), pulled.sum(axis=1))
        below.whole(tile).store(pulled)


@functools.partial(jax.jit, static_argnums=0)
def forward(activation: str, layers: Layers, inputs: jax.Array) -> jax.Array:
    """[batch, inputs] to [batch, outputs]."""
    sizes = sizes_of(layers)
    rows = block_rows(sizes, len(inputs), backward=False)

    def fused_forward(layers: Layers, inputs: Ref, outputs: Ref, stage: Ref, hidden: list) -> None:
        first_row = _block(inputs, rows) * rows
        units = _hidden_layers(
            activation, layers, _Streamed(inputs, first_row, rows, stage), hidden
        )

        @each_tile(sizes[-1])
        def _(tile: Index) -> None:
            values = _affine(layers[-1], tile, units[-1], rows)
            Matrix.of(outputs).transposed().write((tile * TILE, first_row), values)

    outputs = jax.ShapeDtypeStruct((len(inputs), sizes[-1]), jnp.float32)
    scratch = _scratch(sizes, rows, backward=False)
    return _launch(fused_forward, (layers, inputs), outputs, scratch, pl.cdiv(len(inputs), rows))


@functools.partial(jax.jit, static_argnums=(0, 4))
def backward(
    activation: str, layers: Layers, inputs: jax.Array, cotangents: jax.Array, of_inputs: bool
) -> tuple[Layers, jax.Array | None]:
    """The gradients of the layers and, if asked, of the inputs."""
    sizes = sizes_of(layers)
    rows = block_rows(sizes, len(inputs), backward=True)
    blocks = pl.cdiv(len(inputs), rows)

    def fused_backward(
        layers: Layers, ends: tuple, results: tuple, stage: Ref, hidden: list
    ) -> None:
        block = _block(ends[0], rows)
        first, last = (_Streamed(ref, block * rows, rows, stage) for ref in ends)
        units = [*_hidden_layers(activation, layers, first, hidden), last]
        d_kernels, d_biases = ([ref.at[block] for ref in refs] for refs in results[:2])
        for index in reversed(range(len(layers))):
            below, above, d_kernel = units[index], units[index + 1], Matrix.of(d_kernels[index])
            if above is last:
                _write_outer_product(d_kernel, below, above)
            else:  # of the two orders, this one writes whole sectors of memory
                _write_outer_product(d_kernel.transposed(), above, below)
            if index:
                _pull_back(layers[index][0], above, below, d_biases[index - 1], rows)
        if of_inputs:

            @each_tile(sizes[0])
            def _(tile: Index) -> None:
                pulled = _weighted(Matrix.of(layers[0][0]), tile, units[1], rows)
                Matrix.of(results[2]).transposed().write((tile * TILE, block * rows), pulled)

    def per_block(arrays: Sequence[jax.Array]) -> list:
        return [jax.ShapeDtypeStruct((blocks, *array.shape), array.dtype) for array in arrays]

    kernels, biases = zip(*layers, strict=True)
    d_inputs = jax.ShapeDtypeStruct(inputs.shape, inputs.dtype) if of_inputs else None
    results = per_block(kernels), per_block(biases[:-1]), d_inputs
    scratch = _scratch(sizes, rows, backward=True)
    *parts, d_inputs = _launch(
        fused_backward, (layers, (inputs, cotangents)), results, scratch, blocks
    )
    # Summed here, not by atomic adds, so that the order is fixed.
    d_kernels, d_biases = jax.tree.map(lambda part: part.sum(axis=0), parts)
    return list(zip(d_kernels, [*d_biases, cotangents.sum(axis=0)], strict=True)), d_inputs


def _hidden_layers(activation: str, layers: Layers, inputs: _Streamed, buffers: list) -> list:
    """The inputs, and each hidden layer's activations."""
    units: list = [inputs]
    for layer, refs in zip(layers[:-1], buffers, strict=True):
        units.append(_Resident(layer[0].shape[1], *refs))
        _activate(activation, layer, units[-2], units[-1], inputs.rows)
    return units


def _block(inputs: Ref, rows: int) -> Index:
    return jax.lax.axis_index("blocks") if inputs.shape[0] > rows else 0


def _launch(body: Callable, operands: tuple, results: Any, scratch: tuple, blocks: int) -> Any:
    """Run `body(*operands, results, *scratch)` on references to these pytrees."""
    arrays, structure = jax.tree.flatten(operands)
    shapes, result_structure = jax.tree.flatten(results)

    @functools.wraps(body)
    def flat(*refs: Ref) -> None:
        given, written = refs[: len(arrays)], refs[len(arrays) : -len(scratch)]
        body(
            *structure.unflatten(given), result_structure.unflatten(written), *refs[-len(scratch) :]
        )

    call = plgpu.kernel(
        flat,
        out_type=shapes,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("blocks",),
        compiler_params=_OPTIONS,
    )
    return result_structure.unflatten(call(*arrays))


def _scratch(sizes: Sequence[int], rows: int, backward: bool) -> tuple:
    streamed = max(sizes[0], sizes[-1]) if backward else sizes[0]
    stage = shared((2, rounded(rows, TILE), extent(streamed)), jnp.bfloat16)
    hidden = []
    for size in sizes[1:-1]:
        shape = pl.cdiv(size, TILE), TILE, rows
        slopes = [shared(shape, jnp.float16)] if backward else []
        hidden.append([shared((2, *shape), jnp.bfloat16), *slopes])
    return stage, hidden


def block_rows(sizes: Sequence[int], batch: int, backward: bool) -> int:
    """The rows of a block: as many as shared memory holds, up to 128."""

    def fits(rows: int) -> bool:
        buffers = jax.tree.leaves(_scratch(sizes, rows, backward))
        return sum(2 * math.prod(buffer.shape) for buffer in buffers) <= _SHARED_BYTES

    return min(next(filter(fits, (128, 64, 32))), rounded(batch, STEP))
