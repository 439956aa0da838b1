"""Pictures of an observation alone, for environments without a drawing of their own."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

_MOST_LISTED = 16
_BACKGROUND = (0.95, 0.95, 0.94)


def draw_observation(ax: Axes, observation: ArrayLike, names: Sequence[str] = ()) -> None:
    """Draw an image as it is, a short vector as named values, and a long one as a grid."""
    array = np.asarray(observation)
    ax.set(xticks=[], yticks=[])
    if array.ndim == 3:
        ax.imshow(_colours(array), interpolation="none")
        if len(names) == array.shape[-1]:
            _name_channels(ax, names, len(array))
    elif array.size <= _MOST_LISTED:
        _list(ax, array.ravel().astype(float), names)
    else:
        grid = array.astype(float) if array.ndim == 2 else _folded(array.ravel())
        reach = np.nanmax(np.abs(grid)) or 1
        ax.imshow(grid, cmap="RdBu", vmin=-reach, vmax=reach, interpolation="none")


def _colours(image: np.ndarray) -> np.ndarray:
    """The image in RGB. Unless it is RGB already, each of its channels gets a colour."""
    shades = np.clip(image / 255 if image.dtype == np.uint8 else image.astype(float), 0, 1)
    channels = image.shape[-1]
    if channels == 3 and not np.isin(image, (0, 1)).all():
        return shades
    strength = shades.max(axis=-1, keepdims=True)
    return strength * _colour(shades.argmax(axis=-1)) + (1 - strength) * np.array(_BACKGROUND)


def _colour(channel: ArrayLike) -> np.ndarray:
    return np.asarray(matplotlib.colormaps["tab10"](np.asarray(channel) % 10))[..., :3]


def _name_channels(ax: Axes, names: Sequence[str], rows: int) -> None:
    """Write the name of each channel beside the image, in its colour."""
    left, right = ax.get_xlim()
    for channel, name in enumerate(names):
        place = right + 0.03 * (right - left), (channel + 0.5) * rows / max(len(names), 10) - 0.5
        ax.text(*place, name, color=_colour(channel), size=8, va="center", parse_math=False)
    ax.set_xlim(left, right + 0.5 * (right - left))
    ax.set_axis_off()


def _list(ax: Axes, values: np.ndarray, names: Sequence[str]) -> None:
    if len(names) != len(values):
        names = [f"observation {index}" for index in range(len(values))]
    style: dict[str, Any] = {"va": "center", "size": 10 if len(values) <= 10 else 8}
    for row, (name, value) in enumerate(zip(names, values, strict=True)):
        ax.text(0.62, row, name, ha="right", color="#555555", parse_math=False, **style)
        ax.text(0.68, row, f"{value: .4g}", family="monospace", **style)
    middle, reach = (len(values) - 1) / 2, max(len(values), 9) / 2 + 0.3
    ax.set(xlim=(0, 1), ylim=(middle + reach, middle - reach))
    ax.set_axis_off()


def _folded(values: np.ndarray) -> np.ndarray:
    columns = math.ceil(math.sqrt(len(values)))
    padding = np.full(-len(values) % columns, np.nan)
    return np.concatenate([values, padding]).reshape(-1, columns)
