"""The ground: ten straight segments, of which the middle two are the pad."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from espjax.envs.lunar_lander.craft import HULL, Pose
from espjax.envs.lunar_lander.vectors import Vector

WIDTH, HEIGHT = 20.0, 40 / 3
SEGMENTS = 10
SPACING = WIDTH / SEGMENTS
PAD_LEVEL = HEIGHT / 4  # before smoothing, which lowers the pad by 1%
PAD_ENDS = (WIDTH / 2 - SPACING, WIDTH / 2 + SPACING)
DRAWS = 7


def generate(draws: jax.Array) -> jax.Array:
    """The heights of the segments' ends [SEGMENTS + 1], from uniform numbers [DRAWS] in 0 to 1."""
    hills = draws * (HEIGHT / 2)
    # As in Gymnasium, the same height is used beyond both edges of the screen.
    rough = jnp.concatenate([hills[:4], jnp.full(5, PAD_LEVEL), hills[4:], hills[:1]])
    return 0.33 * (rough[:-2] + rough[1:-1] + rough[2:])


class Bend(NamedTuple):
    """Two segments and the vertex between them: all the ground that one body can reach."""

    number: jax.Array  # [], of the vertex, and of the segment to its right
    vertex: Vector
    left_normal: Vector
    right_normal: Vector

    def normal(self, point: Vector) -> Vector:
        """The upward normal of the segment under a point."""
        choose = functools.partial(jnp.where, point.x < self.vertex.x)
        return jax.tree.map(choose, self.left_normal, self.right_normal)

    def gap(self, point: Vector) -> jax.Array:
        """The distance from that segment, negative underground."""
        distance = self.normal(point).dot(point - self.vertex)
        return jnp.where(jnp.abs(point.x - WIDTH / 2) <= WIDTH / 2, distance, HEIGHT)


def bend_near(heights: jax.Array, x: jax.Array) -> Bend:
    index = jnp.clip(jnp.floor(x / SPACING + 0.5), 1, SEGMENTS - 1).astype(jnp.int32)
    left, middle, right = jax.lax.dynamic_slice_in_dim(
        heights, index - 1, 3, allow_negative_indices=False
    )

    def normal(rise: jax.Array) -> Vector:
        return Vector(-rise, SPACING) * jax.lax.rsqrt(rise**2 + SPACING**2)

    vertex = Vector(index * SPACING, middle)
    return Bend(index, vertex, normal(middle - left), normal(right - middle))


def hull_gap(heights: jax.Array, pose: Pose) -> jax.Array:
    """The least distance from the hull's corner to a slope, or from the hull's edge to a peak."""
    bend = bend_near(heights, pose.hinge.x)
    corners = [bend.gap(pose.hinge + pose.on_hull(corner)) for corner in HULL]
    peak = (bend.vertex - pose.hinge).turned(Vector(pose.hull_turn.x, -pose.hull_turn.y))
    edges = [end - start for start, end in zip(HULL, HULL[1:] + HULL[:1], strict=True)]
    faces = [
        (peak - start).cross(edge * edge.dot(edge) ** -0.5)
        for start, edge in zip(HULL, edges, strict=True)
    ]
    return functools.reduce(jnp.minimum, corners, functools.reduce(jnp.maximum, faces))
