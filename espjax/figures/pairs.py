"""Two segments as one picture, for a person to compare."""

import io
import math

import jax
import numpy as np
from matplotlib.figure import Figure

from espjax.envs import Env, EnvBatch
from espjax.figures import fonts
from espjax.figures.drawings import draw_position
from espjax.networks.reward import Segments

_COLUMNS = 5
_FRAME_INCHES = (1.9, 1.7)
_BACKGROUNDS = {"A": "#ffffff", "B": "#eef1f5"}


def pair_picture(env: Env, pair: Segments, positions: EnvBatch, title: str) -> bytes:
    """A PNG of every step of a pair [2, length]: A above, B below. It shows no reward."""
    valid, length = np.asarray(pair.valid), pair.valid.shape[1]
    columns = min(length, _COLUMNS)
    rows = math.ceil(length / columns)
    height = rows * _FRAME_INCHES[1] + 0.4
    figure = Figure((max(columns, 2) * _FRAME_INCHES[0], 2 * height), dpi=100)
    margins = {"left": 0.01, "right": 0.99, "bottom": 0.02, "top": 1 - 0.55 / height}
    for side, (name, background) in enumerate(_BACKGROUNDS.items()):
        half = figure.add_subfigure(figure.add_gridspec(2)[side], facecolor=background)
        ending = "" if valid[side].all() else " (the episode ends early)"
        half.suptitle(f"{title}: {name}{ending}", x=0.01, ha="left", weight="bold")
        grid = half.add_gridspec(rows, columns, wspace=0.05, hspace=0.22, **margins)
        for time in range(valid[side].sum()):
            ax = half.add_subplot(grid[time])
            draw_position(ax, env, jax.tree.map(lambda x, at=(side, time): x[at], positions))
            taken = (
                f": {env.action_name(int(pair.action[side, time]))}" if env.spec.discrete else ""
            )
            ax.set_title(f"step {time + 1}{taken}"[:32], size=8, pad=2, parse_math=False)
    file = io.BytesIO()
    with fonts.legible(figure, "png"):
        figure.savefig(file, format="png")
    return file.getvalue()
