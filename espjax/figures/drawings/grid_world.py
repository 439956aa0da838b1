"""Pictures of the grid world: a state, a table of values, a policy."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.image import AxesImage
from matplotlib.patches import Circle

from espjax.envs.grid_map import GridMap, Kind
from espjax.envs.grid_world import MOVES, GridParams, GridState
from espjax.errors import InputError

_COLOURS = {
    Kind.FLOOR: "#f7f7f4",
    Kind.START: "#d6e6f4",
    Kind.WALL: "#4a4a4a",
    Kind.GOAL: "#009e73",
    Kind.TRAP: "#d55e00",
    Kind.CLIFF: "#8c4a2f",
}
_LETTERS = {Kind.START: "S", Kind.GOAL: "G", Kind.TRAP: "T", Kind.CLIFF: "C"}
_ARROW: dict[str, Any] = {"headlength": 3, "headaxislength": 3, "ec": "white", "lw": 0.3}
_LEGIBLE_SIDE = 30  # larger grids get colours only


def draw(ax: Axes, state: GridState, params: GridParams) -> None:
    """The map, with the agent on it."""
    _draw_map(ax, params.grid)
    row, column = np.asarray(state.position)
    radius = max(0.33, max(params.grid.shape) / 100)
    ax.add_patch(Circle((column, row), radius, facecolor="#0072b2", edgecolor="white", zorder=4))


def draw_values(
    ax: Axes, values: ArrayLike, params: GridParams, *, numbers: bool = True
) -> AxesImage:
    """Draw values as colours, and return the image for `colorbar`.

    Args:
        values: [states], or [rows, columns].
        numbers: also write each value in its cell, if the grid is small enough.
    """
    grid, values = params.grid, np.asarray(values)
    if values.shape not in ((grid.kinds.size,), grid.shape):
        raise InputError(f"values has shape {values.shape}; give ({grid.kinds.size},).")
    table = np.ma.masked_array(values.reshape(grid.shape), ~grid.standable)
    _draw_map(ax, grid, label_start=False)
    image = ax.imshow(table, cmap="viridis", interpolation="nearest")
    if numbers and max(grid.shape) <= _LEGIBLE_SIDE:
        for row, column in np.argwhere(grid.standable).tolist():
            value = table[row, column]
            colour = "black" if np.asarray(image.norm(value)) > 0.6 else "white"
            text = f"{value:.3g}" if abs(value) >= 1 else f"{value:.2g}"
            _write(ax, grid, row, column, text, colour)
    return image


def draw_policy(ax: Axes, policy: ArrayLike, params: GridParams) -> None:
    """Draw a policy as arrows, on top of any values that `ax` shows, or else on the map.

    Args:
        policy: actions [states], or probabilities [states, actions], which set the arrows' lengths.
    """
    grid, policy = params.grid, np.asarray(policy)
    states, actions = grid.kinds.size, len(MOVES)
    if policy.shape == (states,):
        policy = policy[:, None] == np.arange(actions)
    if policy.shape != (states, actions):
        raise InputError(
            f"policy has shape {policy.shape}; give ({states},) or ({states}, {actions})."
        )
    if not ax.images:
        _draw_map(ax, grid, label_start=False)
    lengths = policy.reshape(*grid.shape, actions) * grid.standable[..., None]
    row, column, action = np.nonzero(lengths > 0.05)
    down, right = 0.45 * lengths[row, column, action] * MOVES[action].T
    ax.quiver(column, row, right, down, angles="xy", units="xy", scale=1, width=0.08, **_ARROW)


def _draw_map(ax: Axes, grid: GridMap, *, label_start: bool = True) -> None:
    palette = to_rgba_array([_COLOURS[kind] for kind in Kind])
    # Floors shade towards the goal's colour if they pay, and the trap's if they cost.
    paid = np.where(grid.kinds == Kind.FLOOR, grid.rewards, 0)[..., None]
    tint = np.where(paid > 0, palette[Kind.GOAL], palette[Kind.TRAP])
    share = 0.55 * abs(paid) / (abs(grid.rewards).max(initial=0, where=grid.standable) or 1)
    share = np.where(paid < 0, share / 2, share)
    plain = palette[grid.kinds]
    ax.imshow(plain + share * (tint - plain), interpolation="nearest")
    ax.set(xticks=[], yticks=[])
    ax.grid(False)
    rows, columns = grid.shape
    if max(rows, columns) > _LEGIBLE_SIDE:
        return
    ax.hlines(np.arange(rows - 1) + 0.5, -0.5, columns - 0.5, colors="#cccccc", linewidths=0.4)
    ax.vlines(np.arange(columns - 1) + 0.5, -0.5, rows - 0.5, colors="#cccccc", linewidths=0.4)
    for kind, letter in _LETTERS.items():
        if kind != Kind.START or label_start:
            for row, column in np.argwhere(grid.kinds == kind).tolist():
                _write(ax, grid, row, column, letter, "black" if kind == Kind.START else "white")


def _write(ax: Axes, grid: GridMap, row: int, column: int, text: str, colour: str) -> None:
    rows, columns = grid.shape
    cell_points = 72 * min(ax.bbox.height / rows, ax.bbox.width / columns) / ax.figure.dpi
    size = min(12, cell_points * (0.6 if len(text) == 1 else 0.38))
    ax.text(column, row, text, color=colour, fontsize=size, ha="center", va="center")
