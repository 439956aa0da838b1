"""Layer norm within a thread block. A row's mean needs all tiles, so they go to shared memory."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from espjax.networks.fused.memory import Ref
from espjax.networks.fused.stack import EPSILON
from espjax.networks.fused.tiles import (
    TILE,
    Factor,
    Index,
    Matrix,
    Tiles,
    each_tile,
    per_unit,
    spread,
)


class Norm:
    """One layer's norm. `room` holds its tiles, and `standard` keeps x̂ for the backward pass."""

    def __init__(
        self, refs: Sequence[Ref], room: Callable[[Index], Factor], rows: int, standard: Ref
    ):
        self.scale, self.offset = map(Matrix.of, refs)
        self.size, self.room, self.rows, self.standard = self.scale.shape[0], room, rows, standard

    def forward(self, sums: Tiles) -> Tiles:
        """x̂ · scale + offset, where x̂ is the standardised sums. It is zero in the padding."""
        each_tile(self.size)(lambda tile: self.room(tile).store(sums(tile)))
        mean = self._mean(lambda tile: self.room(tile).load())

        def centred(tile: Index) -> jax.Array:
            _, is_unit = self.scale.locate((tile * TILE,), (TILE,))
            is_unit = spread(is_unit.astype(jnp.float32), (TILE, self.rows), 0)
            return (self.room(tile).load() - self._per_row(mean)) * is_unit

        self.gain = jax.lax.rsqrt(self._mean(lambda tile: centred(tile) ** 2) + EPSILON)  # [rows]

        def normalized(tile: Index) -> jax.Array:
            standard = centred(tile) * self._per_row(self.gain)
            if self.standard is not None:
                self.standard[tile] = standard.astype(self.standard.dtype)
            scale, offset = (per_unit(each, tile, self.rows) for each in (self.scale, self.offset))
            return standard * scale + offset

        return normalized

    def backward(self, cotangents: Tiles, d_scale: Matrix, d_offset: Matrix) -> Tiles:
        """The cotangents of the sums. In the padding they are junk, which zero weights cancel."""

        def standard(tile: Index) -> jax.Array:
            return self.standard[tile].astype(jnp.float32)

        @each_tile(self.size)
        def _(tile: Index) -> None:
            pulled = cotangents(tile)
            d_scale.write((tile * TILE,), (pulled * standard(tile)).sum(axis=1))
            d_offset.write((tile * TILE,), pulled.sum(axis=1))
            self.room(tile).store(pulled * per_unit(self.scale, tile, self.rows))

        mean = self._mean(lambda tile: self.room(tile).load())
        along = self._mean(lambda tile: self.room(tile).load() * standard(tile))

        def of_sums(tile: Index) -> jax.Array:
            centred = self.room(tile).load() - self._per_row(mean)
            return (centred - standard(tile) * self._per_row(along)) * self._per_row(self.gain)

        return of_sums

    def _mean(self, tiles: Tiles) -> jax.Array:
        """The mean over the layer's units, of values that are zero in the padding: [rows]."""
        zero = plgpu.layout_cast(jnp.zeros(self.rows, jnp.float32), plgpu.Layout.WGMMA.reduce(0))
        count = pl.cdiv(self.size, TILE)
        total = jax.lax.fori_loop(0, count, lambda tile, so_far: so_far + tiles(tile).sum(0), zero)
        return total * (1 / self.size)

    def _per_row(self, values: jax.Array) -> jax.Array:
        return spread(values, (TILE, self.rows), 1)
