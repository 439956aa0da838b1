"""Tiles of float32 matrices, and their products on Hopper's tensor cores.

A factor is a pair of bfloat16 tiles, a number's leading bits and the rest. Together they
have sixteen significant bits and all of float32's range, so nothing needs scaling.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from espjax.networks.fused import memory
from espjax.networks.fused.memory import Ref

TILE, STEP = 64, 16  # a product has 64 rows; its other sizes are multiples of 16
Index = int | jax.Array
Tiles = Callable[[Index], jax.Array]  # from the number of a tile to its values [64 units, rows]


class Factor(NamedTuple):
    """high + low, in registers or in shared memory."""

    high: Any
    low: Any

    @classmethod
    def of(cls, value: jax.Array) -> "Factor":
        # The bits are masked, because converting to bfloat16 and back takes a slow instruction.
        bits = jax.lax.bitcast_convert_type(value, jnp.int32) & -(1 << 16)
        high = jax.lax.bitcast_convert_type(bits, jnp.float32)
        return cls(high.astype(jnp.bfloat16), (value - high).astype(jnp.bfloat16))

    @classmethod
    def at(cls, ref: Ref, *index: Any) -> "Factor":
        """A part of an array in shared memory whose first axis is the pair."""
        return cls(ref.at[0, *index], ref.at[1, *index])

    def transposed(self) -> "Factor":
        return Factor(*(part.transpose((1, 0)) for part in self))

    def load(self) -> jax.Array:
        return self.high[...].astype(jnp.float32) + self.low[...].astype(jnp.float32)

    def store(self, value: jax.Array) -> None:
        self.high[...], self.low[...] = Factor.of(value)
        plgpu.commit_smem()


def rounded(size: int, unit: int) -> int:
    return pl.cdiv(size, unit) * unit


def extent(size: int) -> int:
    """The length of a tile along an axis of this size: 64, or less if the axis is short."""
    return min(TILE, rounded(size, STEP))


def shared(shape: Sequence[int], dtype: Any) -> Any:
    """Shared memory, arranged for the tensor cores."""
    transforms = plgpu.TilingTransform((8, STEP)), plgpu.SwizzleTransform(2 * STEP)
    return plgpu.SMEM(tuple(shape), dtype, transforms=transforms)


def each_tile(size: int) -> Callable[[Callable[[Index], None]], None]:
    """A decorator that calls its function with the number of each tile along an axis."""
    if size <= TILE:
        return lambda body: body(0)
    return pl.loop(0, pl.cdiv(size, TILE))


def product(
    shape: tuple[int, int], depth: int, factors: Callable[[Index], tuple[Factor, Factor]]
) -> jax.Array:
    """The sum of left @ right, for the `factors` of each tile along an axis of size `depth`."""

    def add(total: Ref, tile: Index) -> None:
        left, right = factors(tile)
        for a, b in (left.low, right.high), (left.high, right.low), (left.high, right.high):
            plgpu.wgmma(total, a, b)
        plgpu.wgmma_wait(0)  # the next factors may overwrite these

    def accumulate(total: Ref) -> jax.Array:
        each_tile(depth)(functools.partial(add, total))
        return total[...]

    return pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))


class Matrix(NamedTuple):
    """A view of a matrix or vector in main memory. Beyond its edges it is zero."""

    ref: Ref
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, ref: Ref) -> "Matrix":
        return cls(ref, ref.shape, (*ref.shape[1:], 1))

    def transposed(self) -> "Matrix":
        return Matrix(self.ref, self.shape[::-1], self.strides[::-1])

    def read(self, corner: Sequence[Index], shape: tuple[int, ...]) -> jax.Array:
        return memory.gather(self.ref, *self.locate(corner, shape))

    def write(self, corner: Sequence[Index], values: jax.Array) -> None:
        memory.scatter(self.ref, *self.locate(corner, values.shape), values)

    def locate(
        self, corner: Sequence[Index], shape: tuple[int, ...]
    ) -> tuple[jax.Array, jax.Array]:
        """The offset of each element of a tile, and whether the matrix has it."""
        offsets, inside = [], []
        for axis, (start, length) in enumerate(zip(corner, shape, strict=True)):
            layout = plgpu.Layout.WGMMA.reduce(1 - axis)
            index = start + plgpu.broadcasted_iota(jnp.int32, (length,), 0, layout=layout)
            offsets.append(spread(index * self.strides[axis], shape, axis))
            inside.append(spread(index < self.shape[axis], shape, axis))
        return functools.reduce(jnp.add, offsets), functools.reduce(jnp.logical_and, inside)


def per_unit(vector: Matrix, tile: Index, rows: int) -> jax.Array:
    """A tile of a vector, such as a bias, for each of the rows: [64, rows]."""
    return spread(vector.read((tile * TILE,), (TILE,)), (TILE, rows), 0)


def spread(values: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """A vector along this axis of a tile, repeated along the other."""
    if len(shape) == 1:
        return values
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, shape, [axis]), plgpu.Layout.WGMMA)
