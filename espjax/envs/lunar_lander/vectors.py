"""Vectors in the plane."""

from typing import Any

import flax.struct
import jax.numpy as jnp


@flax.struct.dataclass
class Vector:
    """A vector with separate fields, as a last axis of size two vectorises badly under `vmap`."""

    x: Any  # a number or an array
    y: Any

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(self.x + other.x, self.y + other.y)

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector(self.x - other.x, self.y - other.y)

    def __mul__(self, factor: Any) -> "Vector":
        return Vector(self.x * factor, self.y * factor)

    def dot(self, other: "Vector") -> Any:
        return self.x * other.x + self.y * other.y

    def cross(self, other: "Vector") -> Any:
        return self.x * other.y - self.y * other.x

    def perpendicular(self) -> "Vector":
        """A quarter turn anticlockwise: this point's velocity at unit spin about zero."""
        return Vector(-self.y, self.x)

    def turned(self, turn: "Vector") -> "Vector":
        """Rotated by the angle of the unit vector `turn`."""
        return self * turn.x + self.perpendicular() * turn.y


def direction(angle: Any) -> Vector:
    """The unit vector at an angle."""
    # XLA would repeat sin and cos in every kernel that uses them, so both come from one tan.
    half = jnp.tan(angle / 2)
    scale = 2 / (1 + half**2)
    return Vector(scale - 1, scale * half)
