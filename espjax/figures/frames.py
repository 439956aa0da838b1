"""An episode as pictures: a vector drawing of each step, or a GIF."""

import io
import math
import re
from collections.abc import Iterable, Iterator

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from PIL import Image

from espjax.envs import Env
from espjax.explanations.episode import Episode
from espjax.explanations.trials import Progress, silent
from espjax.figures import fonts
from espjax.figures.drawings import draw_position, lookup, rendered

_INCHES = (4.8, 3.6)
_MOST_FRAMES = 250  # of a GIF, whose frames are all in memory at once
_SECONDS, _SLOWEST, _FASTEST = (
    8,
    3,
    50,
)  # an episode's length on screen, and limits on its frame rate
_LAST_FRAME_MS = 1500
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


def frame_rate(frames: int) -> float:
    return min(max(frames / _SECONDS, _SLOWEST), _FASTEST)


def svg_frames(env: Env, episode: Episode, progress: Progress = silent) -> list[str]:
    """An SVG of each step. They share most of their text, so together they compress well."""
    # Without a drawing the picture is mostly text, which a smaller figure makes legible.
    has_drawing = episode.position.state is not None and lookup(env)
    is_drawn = has_drawing or rendered(env, episode.at(0)) is not None
    canvas = FigureCanvasSVG(Figure(_INCHES if is_drawn else (3.2, 2.4)))
    ax = canvas.figure.add_axes((0.01, 0.01, 0.98, 0.98))
    frames = []
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "espjax"}):
        for time in _drawn(ax, env, episode, range(len(episode))):
            progress("steps drawn", time, len(episode))
            text = io.StringIO()
            with fonts.legible(canvas.figure, "svg"):
                canvas.print_svg(text, metadata=_NO_METADATA)
            frames.append(re.sub(r' d="[^"]*"', _coarser, text.getvalue()))
    return frames


def gif(env: Env, episode: Episode, fps: float | None = None) -> bytes:
    """The episode, with its step, action and return. A long one skips steps evenly."""
    assert episode.action is not None and episode.reward is not None
    actions, returns = episode.action, np.cumsum(episode.reward)
    stride = math.ceil(len(episode) / _MOST_FRAMES)
    times = range(len(episode) - 1, -1, -stride)[::-1]
    canvas = FigureCanvasAgg(Figure(_INCHES, dpi=100))
    ax = canvas.figure.add_axes((0.01, 0.01, 0.98, 0.9))
    score = canvas.figure.text(0.02, 0.945, "", size=9)
    action = canvas.figure.text(0.98, 0.945, "", size=9, ha="right", parse_math=False)
    frames = []
    for time in _drawn(ax, env, episode, times):
        score.set_text(f"step {time}   return {returns[time]:,.4g}")
        action.set_text(_action_text(env, actions[time]))
        with fonts.legible(canvas.figure, "gif"):
            canvas.draw()
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        frames.append(picture.quantize())
    # A GIF counts in hundredths of a second, and browsers slow down anything under two.
    pause = 10 * max(2, round(100 / (fps or frame_rate(len(frames)))))
    durations = [pause] * (len(frames) - 1) + [max(pause, _LAST_FRAME_MS)]
    file = io.BytesIO()
    frames[0].save(file, "GIF", append_images=frames[1:], duration=durations, loop=0)
    return file.getvalue()


def _drawn(ax: Axes, env: Env, episode: Episode, times: Iterable[int]) -> Iterator[int]:
    """Draw each step in turn on the same axes."""
    for time in times:
        # Several times quicker than `ax.clear()`, which builds the ticks anew.
        drawn = (ax.artists, ax.patches, ax.lines, ax.texts, ax.collections, ax.images, ax.tables)
        for artist in [artist for kind in (*drawn, ax.child_axes) for artist in kind]:
            artist.remove()
        ax.containers.clear()
        ax.set_prop_cycle(None)
        draw_position(ax, env, episode.at(time))
        yield time


def _coarser(path: re.Match[str]) -> str:
    """Round a path to a tenth of a point. Further digits would be most of a compressed page."""
    return re.sub(r"(?<=\.\d)\d+", "", path[0])


def _action_text(env: Env, action: np.ndarray) -> str:
    if env.spec.discrete:
        return env.action_name(int(action))
    applied = np.clip(action.ravel(), env.spec.action_low, env.spec.action_high)
    return "action " + " ".join(f"{value:+.2f}" for value in applied[:4])
