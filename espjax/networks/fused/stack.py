"""The shapes of a layer stack."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Layers = Sequence[tuple[Any, Any]]  # each a kernel [inputs, outputs] and a bias [outputs]


class Use(NamedTuple):
    """What one compiled kernel is for."""

    activation: str
    sizes: tuple[int, ...]
    batch: int
    backward: bool = False
    of_inputs: bool = False  # whether the inputs get a gradient too
    binary: bool = False  # whether they are booleans, which are read as bytes


def sizes_of(layers: Layers) -> tuple[int, ...]:
    """The widths of the inputs, the hidden layers and the outputs."""
    return layers[0][0].shape[0], *(kernel.shape[1] for kernel, _ in layers)
