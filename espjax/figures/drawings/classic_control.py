"""Pictures of gymnax's classic control tasks. An arrow shows where a point is heading."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, FancyArrow, Polygon

INK, FAINT, GROUND, BODY, LIMB, GOAL = (
    "#333333",
    "#b5b5b5",
    "#e6e6e6",
    "#55606e",
    "#a9825a",
    "#009e73",
)
_ASPECT = 4 / 3
_BOX = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])

# Points are complex numbers, x + iy, so that a rotation is a multiplication.


def draw_cart_pole(ax: Axes, state: Any, params: Any) -> None:
    """The cart close up, the angles at which the pole has fallen, and the whole track below."""
    x, length, limit = float(state.x), 2 * float(params.length), float(params.x_threshold)
    unit = max(length, 0.6)
    _frame(ax, centre=0.4j * unit, height=1.9 * unit)
    _line(ax, np.array([-2, 2]) * unit - 0.2j, FAINT)
    sleepers = np.arange(-2 * unit, 2 * unit, 0.25) - x % 0.25  # they slide as the cart moves
    _line(ax, np.add.outer(sleepers, [-0.2j, -0.04 - 0.25j, np.nan]).ravel(), FAINT)
    for side in (-1, 1):
        fallen = 1j * np.exp(1j * side * float(params.theta_threshold_radians))
        _line(ax, [0, 1.15 * length * fallen], FAINT, linestyle=(0, (3, 3)))
        _disc(ax, side * 0.15 - 0.15j, 0.05, INK)
    _box(ax, -0.05j, 0.5, 0.18, BODY)
    up = 1j * np.exp(-1j * float(state.theta))
    _link(ax, 0, length * up, 0.055, LIMB)
    _arrow(ax, 0.3 * np.sign(state.x_dot) - 0.05j, 0.4 * float(state.x_dot))
    _arrow(ax, length * up, 0.4 * length * float(state.theta_dot) * up / 1j)
    track = -0.42j * unit
    _line(ax, track + unit * np.array([-1, 0, 1]), FAINT, marker="|")
    _box(ax, track + unit * x / limit, 0.1 * unit, 0.05 * unit, BODY)


def draw_acrobot(ax: Axes, state: Any, params: Any) -> None:
    """Two links, and the bar that the tip has to pass."""
    _frame(ax, centre=0, height=4.6)
    _line(ax, [-2.6 + 1j, 2.6 + 1j], GOAL, linestyle=(0, (4, 3)))
    upper = -1j * np.exp(1j * float(state.joint_angle1))
    lower = upper * np.exp(1j * float(state.joint_angle2))
    _link(ax, 0, upper, 0.17, BODY)
    _link(ax, upper, upper + lower, 0.17, LIMB)
    spins = float(state.velocity_1), float(state.velocity_1 + state.velocity_2)
    _arrow(ax, upper + lower, 0.15j * (spins[0] * upper + spins[1] * lower))


def draw_pendulum(ax: Axes, state: Any, params: Any) -> None:
    """The rod, and the upright that it should hold."""
    _frame(ax, centre=0, height=2.8)
    _line(ax, [0, 1.25j], GOAL, linestyle=(0, (4, 3)))
    rod = 1j * np.exp(1j * float(state.theta))
    _link(ax, 0, rod, 0.13, LIMB)
    _arrow(ax, rod, 0.1j * float(state.theta_dot) * rod)


def draw_mountain_car(ax: Axes, state: Any, params: Any) -> None:
    """The valley, the flag and the car."""

    def ground(x: Any) -> Any:
        return x + 0.45j * np.sin(3 * x)

    left, right = float(params.min_position), float(params.max_position)
    _frame(ax, centre=(left + right) / 2 + 0.08j, height=max(1.1 * (right - left) / _ASPECT, 1.4))
    hill = ground(np.linspace(left, right, 50))
    _fill(ax, [*hill, right - 0.58j, left - 0.58j], GROUND)
    _line(ax, hill, INK)
    foot = ground(float(params.goal_position))
    _line(ax, [foot, foot + 0.2j], INK)
    _fill(ax, foot + np.array([0.2j, 0.1 + 0.165j, 0.13j]), GOAL)
    place = ground(float(state.position))
    ahead = np.exp(1j * np.arctan(1.35 * np.cos(3 * place.real)))
    _box(ax, place + 0.065j * ahead, 0.16, 0.06, BODY, ahead)
    for wheel in (-0.045, 0.045):
        _disc(ax, place + (wheel + 0.024j) * ahead, 0.022, INK)
    _arrow(ax, place + 0.15j * ahead, 6 * float(state.velocity) * ahead)


def _frame(ax: Axes, centre: complex, height: float) -> None:
    low, high = (centre + sign * height / 2 * (_ASPECT + 1j) for sign in (-1, 1))
    ax.set(xlim=(low.real, high.real), ylim=(low.imag, high.imag), aspect="equal")
    ax.set_axis_off()


# `add_artist` skips the search for data limits, which is most of the cost of a frame.
def _line(ax: Axes, points: Any, colour: str, **style: Any) -> None:
    ax.add_artist(Line2D(np.real(points), np.imag(points), color=colour, lw=1, zorder=1, **style))


def _fill(ax: Axes, points: Any, colour: str) -> None:
    ax.add_artist(Polygon(np.column_stack([np.real(points), np.imag(points)]), fc=colour, lw=0))


def _disc(ax: Axes, centre: complex, radius: float, colour: str) -> None:
    ax.add_artist(Circle((centre.real, centre.imag), radius, fc=colour, lw=0, zorder=2))


def _box(
    ax: Axes, centre: complex, length: float, width: float, colour: str, along: complex = 1
) -> None:
    _fill(ax, centre + along * (length * _BOX.real + 1j * width * _BOX.imag) / 2, colour)


def _link(ax: Axes, start: complex, end: complex, width: float, colour: str) -> None:
    """A rod with a hinge at its start."""
    length = abs(end - start)
    _box(ax, (start + end) / 2, length, width, colour, (end - start) / length)
    _disc(ax, start, 0.6 * width, INK)


def _arrow(ax: Axes, start: complex, travel: complex) -> None:
    width = np.ptp(ax.get_ylim()) / 160
    if abs(travel) > width:
        line = start.real, start.imag, travel.real, travel.imag
        head = {"head_width": 4 * width, "head_length": 4 * width}
        ax.add_artist(FancyArrow(*line, width=width, fc=INK, lw=0, zorder=3, **head))
