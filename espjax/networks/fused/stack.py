"""The shapes of a layer stack."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# Each layer has a kernel [inputs, outputs] and a bias [outputs]. With layer norm, the hidden
# ones also have a scale and an offset [outputs].
Layers = Sequence[Sequence[Any]]
EPSILON = 1e-6  # added to layer norm's variance


class Use(NamedTuple):
    """The shapes and options for which one kernel is compiled."""

    activation: str
    sizes: tuple[int, ...]
    batch: int
    backward: bool = False
    of_inputs: bool = False  # whether the inputs get a gradient too
    binary: bool = False  # whether they are booleans, which are read as bytes
    layer_norm: bool = False


def sizes_of(layers: Layers) -> tuple[int, ...]:
    """The widths of the inputs, the hidden layers and the outputs."""
    return layers[0][0].shape[0], *(kernel.shape[1] for kernel, *_ in layers)
