"""The work of one thread block, which takes some rows of the batch through all layers.

Activations stay in shared memory, as [units, rows]. Weights pass through registers one tile at a
time, as the left factor of each product, so they may be of any size.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from espjax.networks.fused.memory import Ref
from espjax.networks.fused.norm import Norm
from espjax.networks.fused.stack import Layers
from espjax.networks.fused.tiles import (
    TILE,
    Factor,
    Index,
    Matrix,
    Tiles,
    each_tile,
    extent,
    per_unit,
    product,
)


def _relu(z: jax.Array) -> tuple[jax.Array, None]:
    return jnp.maximum(z, 0), None


def _tanh(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    value = jnp.tanh(z)
    return value, 1 - value * value


def _swish(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate = jax.lax.rsqrt(1 + jnp.exp(-z)) ** 2  # a sigmoid, without the cost of a division
    return z * gate, gate + z * gate * (1 - gate)


# Each returns its value and its slope. All map 0 to 0, which keeps the padding out of the sums.
ACTIVATIONS: dict[str, Callable] = {"relu": _relu, "tanh": _tanh, "swish": _swish}


class _Resident:
    """A hidden layer's activations, and later their cotangents, in shared memory."""

    def __init__(self, layer: Sequence[Ref], values: Ref, slopes: Ref = None, standard: Ref = None):
        _, bias, *norm = layer
        self.size, self.values, self.slopes = bias.shape[0], values, slopes
        self.norm = Norm(norm, self.whole, values.shape[-1], standard) if norm else None

    def whole(self, tile: Index) -> Factor:
        """[64 units, rows]"""
        return Factor.at(self.values, tile)

    def by_unit(self, tile: Index) -> Factor:
        """[units, rows], without the padding that a narrow layer can spare."""
        return Factor.at(self.values, tile, pl.ds(0, extent(self.size)))

    def by_row(self, tile: Index) -> Factor:
        return self.by_unit(tile).transposed()

    def slope(self, tile: Index) -> jax.Array:
        if self.slopes is None:  # a ReLU's slope is not stored, as it follows from the value
            return (self.whole(tile).high[...].astype(jnp.float32) > 0).astype(jnp.float32)
        return self.slopes[tile].astype(jnp.float32)


class _Streamed:
    """The inputs or the outputs' cotangents, copied into shared memory one tile at a time."""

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


class Block:
    """Computes `rows` rows from `first_row` on. `stage` and `hidden` are its shared memory."""

    def __init__(
        self, activation: str, layers: Layers, first_row: Index, rows: int, stage: Ref, hidden: list
    ):
        self.activate, self.first_row, self.rows = ACTIVATIONS[activation], first_row, rows
        self.kernels = [Matrix.of(kernel) for kernel, *_ in layers]
        self.biases = [Matrix.of(bias) for _, bias, *_ in layers]
        self.stage = stage
        pairs = zip(layers[:-1], hidden, strict=True)
        self.hidden = [_Resident(layer, **refs) for layer, refs in pairs]

    def forward(self, inputs: Ref, outputs: Ref) -> None:
        self._fill_hidden(self._streamed(inputs))
        self._write_rows(outputs, lambda tile: self._sums(-1, self.hidden[-1], tile))

    def backward(self, inputs: Ref, cotangents: Ref, d_layers: Layers, d_inputs: Ref) -> None:
        """Recompute the activations, and then backpropagate through the layers.

        `d_layers` lacks the last bias, and `d_inputs` may be None.
        """
        bottom = self._streamed(inputs)
        self._fill_hidden(bottom)
        above: _Units = self._streamed(cotangents)
        _write_outer_product(Matrix.of(d_layers[-1][0]), self.hidden[-1], above)
        for index, layer in reversed(list(enumerate(self.hidden))):
            d_kernel, *d_vectors = map(Matrix.of, d_layers[index])
            self._pull_back(self.kernels[index + 1], above, layer, d_vectors)
            below = self.hidden[index - 1] if index else bottom
            _write_outer_product(d_kernel.transposed(), layer, below)
            above = layer
        if d_inputs is not None:
            self._write_rows(d_inputs, lambda tile: self._weighted(self.kernels[0], above, tile))

    def _fill_hidden(self, inputs: _Streamed) -> None:
        for index in range(len(self.hidden)):
            self._fill(index, self.hidden[index - 1] if index else inputs)

    def _fill(self, index: int, below: _Units) -> None:
        layer = self.hidden[index]
        sums: Tiles = functools.partial(self._sums, index, below)
        sums = layer.norm.forward(sums) if layer.norm else sums

        @each_tile(layer.size)
        def _(tile: Index) -> None:
            values, slopes = self.activate(sums(tile))
            if layer.slopes is not None:
                layer.slopes[tile] = slopes.astype(layer.slopes.dtype)
            layer.whole(tile).store(values)

    def _pull_back(
        self, kernel: Matrix, above: _Units, layer: _Resident, d_vectors: Sequence[Matrix]
    ) -> None:
        """Replace a layer's activations by the cotangents of its pre-activations."""

        def before_activation(tile: Index) -> jax.Array:
            return self._weighted(kernel, above, tile) * layer.slope(tile)

        d_bias, *d_norm = d_vectors
        pull = layer.norm.backward(before_activation, *d_norm) if layer.norm else before_activation

        @each_tile(layer.size)
        def _(tile: Index) -> None:
            pulled = pull(tile)
            d_bias.write((tile * TILE,), pulled.sum(axis=1))
            layer.whole(tile).store(pulled)

    def _sums(self, index: int, below: _Units, tile: Index) -> jax.Array:
        """A tile of x W + b: [64, rows]."""
        bias = per_unit(self.biases[index], tile, self.rows)
        return self._weighted(self.kernels[index].transposed(), below, tile) + bias

    def _weighted(self, weights: Matrix, units: _Units, tile: Index) -> jax.Array:
        """A tile of weights @ units: [64, rows]."""

        def factors(inner: Index) -> tuple[Factor, Factor]:
            left = weights.read((tile * TILE, inner * TILE), (TILE, extent(units.size)))
            return Factor.of(left), units.by_unit(inner)

        return product((TILE, self.rows), units.size, factors)

    def _streamed(self, ref: Ref) -> _Streamed:
        return _Streamed(ref, self.first_row, self.rows, self.stage)

    def _write_rows(self, ref: Ref, values: Tiles) -> None:
        """Fill this block's part of [batch, units] with tiles [64, rows]."""

        @each_tile(ref.shape[1])
        def _(tile: Index) -> None:
            Matrix.of(ref).transposed().write((tile * TILE, self.first_row), values(tile))


def _write_outer_product(gradient: Matrix, left: _Resident, right: _Units) -> None:
    """Write a weight gradient: the sum over rows of left ⊗ right."""

    @each_tile(right.size)
    def _(column: Index) -> None:
        second = right.by_row(column)

        @each_tile(left.size)
        def _(row: Index) -> None:
            total = product((TILE, extent(right.size)), 1, lambda _: (left.whole(row), second))
            gradient.write((row * TILE, column * TILE), total)
