"""A ring of transitions, written one step of all environments at a time.

The caller passes the number of steps written so far. A counter in the buffer would be
vmapped along with it, which turns every write into a scatter.
"""

import functools
import math
from collections.abc import Collection
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from espjax._jax.batches import pack, unpack
from espjax.types import LaterStep, Transition


class Frames(flax.struct.PyTreeNode):
    """Image observations, stored once each and in their own dtype; booleans take one bit.

    A transition's next observation is the following step's, except after a truncation. Those
    final ones have a small ring of their own. After a termination nothing reads it.
    """

    frames: jax.Array  # [slots + 1, envs, words]
    finals: jax.Array  # [truncations, envs, words]
    gap: int = flax.struct.field(pytree_node=False)  # the fewest steps between truncations
    image: jax.ShapeDtypeStruct = flax.struct.field(pytree_node=False)

    @classmethod
    def empty(cls, like: jax.Array, slots: int, gap: int) -> "Frames":
        packed = jax.eval_shape(pack, like)
        frames, finals = (
            jnp.zeros((count, *packed.shape), packed.dtype)
            for count in (slots + 1, slots // gap + 2)
        )
        return cls(frames, finals, gap, jax.ShapeDtypeStruct(like.shape[1:], like.dtype))

    def add(self, step: jax.Array, batch: Transition) -> "Frames":
        following = pack(batch.next_observation)
        frames = _written(self.frames, pack(batch.observation)[None], step % len(self.frames))
        frames = _written(frames, following[None], (step + 1) % len(frames))
        # For an environment that goes on, the place is out of bounds and the write is dropped.
        place = jnp.where(batch.truncated, step // self.gap % len(self.finals), len(self.finals))
        finals = self.finals.at[place, jnp.arange(len(place))].set(following, mode="drop")
        return self.replace(frames=frames, finals=finals)

    def get(self, step: jax.Array, env: jax.Array, truncated: jax.Array) -> dict[str, jax.Array]:
        final = self.finals[step // self.gap % len(self.finals), env]
        following = self.frames[(step + 1) % len(self.frames), env]
        return {
            "observation": unpack(self.frames[step % len(self.frames), env], self.image),
            "next_observation": unpack(jnp.where(truncated[:, None], final, following), self.image),
        }


class Buffer(flax.struct.PyTreeNode):
    """Each transition is one packed row, so a write or a sample is one operation."""

    rows: jax.Array  # [slots * envs, width]
    images: Frames | None  # the observations, where they are stored once
    # For each column of integers that float32 may round, by how much it did: [slots * envs, ...].
    remainders: tuple[jax.Array | None, ...]
    num_envs: int = flax.struct.field(pytree_node=False)  # transitions in each batch
    structure: Any = flax.struct.field(pytree_node=False)  # of a transition
    columns: tuple[jax.ShapeDtypeStruct, ...] = flax.struct.field(pytree_node=False)  # its leaves

    @classmethod
    def empty(
        cls,
        like: Transition,
        size: int,
        truncation_gap: int | None = None,
        small: Collection[str] = (),
    ) -> "Buffer":
        """A buffer with nothing in it. Integers come back exactly, and floats as float32 has them.

        Args:
            like: the shapes and types of each batch that will be added, [envs, ...].
            size: the fewest transitions to make room for.
            truncation_gap: the fewest steps between two truncations. With it, observations are
                stored once, which needs each batch to continue the one before.
            small: fields whose integers are known to stay within 2²⁴, which saves time.
        """
        num_envs = len(like.reward)
        slots = math.ceil(size / num_envs)
        images = Frames.empty(like.observation, slots, truncation_gap) if truncation_gap else None
        leaves, structure = jax.tree.flatten_with_path(_packed_part(like, images))
        columns = tuple(jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for _, leaf in leaves)
        rows = jnp.zeros((slots * num_envs, sum(column.size for column in columns)), "f")
        remainders = tuple(
            jnp.zeros((len(rows), *leaf.shape[1:]), leaf.dtype)
            if leaf.dtype.kind in "iu" and leaf.dtype.itemsize > 2 and path[0].name not in small
            else None
            for path, leaf in leaves
        )
        return cls(rows, images, remainders, num_envs, structure, columns)

    @property
    def slots(self) -> int:
        return len(self.rows) // self.num_envs

    def first_index(self, step: jax.Array) -> jax.Array:
        """Where the batch of this step starts."""
        return step % self.slots * self.num_envs

    def size(self, steps: jax.Array) -> jax.Array:
        """How many transitions it holds once `steps` batches are written."""
        return jnp.minimum(steps, self.slots) * self.num_envs

    def add(self, step: jax.Array, batch: Transition) -> "Buffer":
        """Write the batch of this step, counting from 0, over the oldest."""
        leaves = jax.tree.leaves(_packed_part(batch, self.images))
        row = jnp.concatenate([leaf.reshape(self.num_envs, -1) for leaf in leaves], 1, "float32")
        rows = _written(self.rows, row, self.first_index(step))
        remainders = tuple(
            None if ring is None else _written(ring, _remainder(leaf), self.first_index(step))
            for ring, leaf in zip(self.remainders, leaves, strict=True)
        )
        images = self.images and self.images.add(step, batch)
        return self.replace(rows=rows, images=images, remainders=remainders)

    def uniform(self, key: jax.Array, steps: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Indices drawn with replacement, once `steps` batches are written."""
        # `randint` draws twice to remove a bias that is here below size / 2³².
        bits = jax.random.bits(key, shape, jnp.uint32)
        return (bits % jnp.uint32(self.size(steps))).astype(jnp.int32)

    def get(self, indices: jax.Array, steps: jax.Array, lookahead: int = 1) -> Transition:
        """These transitions, each with up to `lookahead - 1` of the steps that followed it."""
        batch = latest = self._read(indices, steps)
        ahead = []
        for _ in range(lookahead - 1):
            newest = indices // self.num_envs == (steps - 1) % self.slots
            exists = ~(latest.done | newest)
            indices = jnp.where(exists, (indices + self.num_envs) % len(self.rows), indices)
            latest = self._read(indices, steps)
            ahead.append(LaterStep(exists, latest))
        return batch.replace(ahead=tuple(ahead) or None)

    def _read(self, indices: jax.Array, steps: jax.Array) -> Transition:
        rows = self.rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        parts = jnp.split(rows, np.cumsum([column.size for column in self.columns])[:-1], axis=1)
        leaves = [
            part.reshape(-1, *column.shape).astype(column.dtype)
            for part, column in zip(parts, self.columns, strict=True)
        ]
        for column, ring in enumerate(self.remainders):
            leaves[column] = leaves[column] if ring is None else leaves[column] + ring[indices]
        batch = jax.tree.unflatten(self.structure, leaves)
        if self.images is None:
            return batch
        slot, env = jnp.divmod(indices, self.num_envs)
        step = steps - 1 - (steps - 1 - slot) % self.slots
        return batch.replace(**self.images.get(step, env, batch.truncated))

    def sample(self, key: jax.Array, steps: jax.Array, count: int) -> Transition:
        return self.get(self.uniform(key, steps, (count,)), steps)


def _written(ring: jax.Array, rows: jax.Array, first: jax.Array, axis: int = 0) -> jax.Array:
    """`ring` with these rows from `first` on.

    JAX's own rule for `vmap` makes that a scatter, which reads the old rows before it writes.
    """
    plain = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=axis)
    write = jax.custom_batching.custom_vmap(lambda *arguments: plain(*arguments))

    @write.def_vmap
    def for_runs(runs: int, batched: list[bool], *arguments: jax.Array) -> tuple[jax.Array, bool]:
        if batched == [True, True, False]:
            ring, rows, first = arguments
            return _written(ring, rows, first, axis + 1), True
        return jax.vmap(plain, [0 if each else None for each in batched])(*arguments), True

    return write(ring, rows, first)


def _remainder(integers: jax.Array) -> jax.Array:
    # Otherwise XLA may skip the rounding.
    rounded = jax.lax.optimization_barrier(jnp.asarray(integers, jnp.float32))
    return integers - rounded.astype(integers.dtype)


def _packed_part(batch: Any, images: Frames | None) -> Transition:
    return batch.replace(observation=None, next_observation=None) if images else batch
