"""Reading the arrays of an older format: where each was then, or what stands in for it.

Arrays are looked up by name, so one folder may hold waves of several formats.
"""

import collections
import math
import re
from collections.abc import Mapping

import jax
import numpy as np

from espjax.ops import Bounds
from espjax.store.checkpoints import Arrays

WEIGHTS = ("params.", "moments.")  # The names of what a policy needs start with one of these.
# A part of a name today, and what it was. An agent's state may lie under "agent." or in a pool.
_FORMERLY = (
    (r"params\.statistics\.collections\.", "params.statistics."),  # The others are format 1's.
    (r"params\.statistics\.", "params.scales."),
    (r"\bparams\.statistics\.observations\.", "moments."),
    (r"\boptimizer_state\.", "optimizer_state.inner_states.predictor.inner_state."),
    (r"^goals\.reward_learner\.", "teacher."),
    (r"^goals\.league\.", "memory."),
    (r"^memory\.", "memory.inner."),
    (r"^(totals\..*|tally\.finished)\.value$", r"\1"),
)
# What format 1 did not keep. Bounds are found again from the next batches; the key is for noise
# that its networks could not draw.
_NEW = re.compile(
    r"(agent\.)?(key|(gvf_)?bounds\.(?P<side>\w+))|(totals\..*|tally\.finished)\.rest"
    r"|memory\.buffer\.remainders\.\d+"
)


# Format 1 kept each moment of a named optimiser as one vector over all of its parameters.
_MOMENT = re.compile(r"((agent\.)?optimizer_state\..*?\b(mu|nu))\..*")


def upgraded(arrays: Arrays, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Those of the `wanted` arrays, in a tree's order, that were stored or can be made up."""
    found, used = {}, collections.Counter[str]()
    for name, like in wanted.items():
        if (array := _of_normaliser(arrays, name, like)) is not None:
            found[name] = array
            continue
        # Older GVFs had no limits.
        if name.endswith("statistics.gvf_limits") and name not in arrays:
            found[name] = np.full(like.shape, [[-1e30], [1e30]], like.dtype)
            continue
        moment, new = _MOMENT.fullmatch(name), _NEW.fullmatch(name)
        if (array := _find(arrays, name)) is not None:
            found[name] = array
        elif moment and (vector := _find(arrays, moment[1])) is not None:
            start, size = used[moment[1]], math.prod(like.shape[vector.ndim - 1 :])
            used[moment[1]] += size
            if (part := vector[..., start : start + size]).size == like.size:
                found[name] = part.reshape(like.shape)
        elif new:
            value = getattr(Bounds.unset(), new["side"]) if new["side"] else 0
            found[name] = np.full(like.shape, value, like.dtype)
    return found


def _of_normaliser(arrays: Arrays, name: str, like: jax.ShapeDtypeStruct) -> np.ndarray | None:
    """A part of the observations' statistics, such that networks read what they read before.

    Formats 1 and 3 had no `limit`, added 1e-8 to each variance, and left most images as they were.
    """
    part = re.fullmatch(r"(.*params\.statistics\.)(limit|observations\.(\w+))", name)
    if not part or f"{part[1]}limit" in arrays:
        return None
    mean, variance = (_find(arrays, f"{part[1]}observations.{n}") for n in ("mean", "variance"))
    if mean is None or variance is None:
        return np.full(like.shape, {"mean": 0, "variance": 1}.get(part[3], 1e30), like.dtype)
    if part[3] == "variance":
        return np.maximum(variance + 1e-8 - (1e-5 * mean) ** 2, 0).astype(like.dtype)
    return np.full(like.shape, 10, like.dtype) if part[2] == "limit" else None


def retyped(name: str, stored: np.ndarray | None, like: jax.ShapeDtypeStruct) -> np.ndarray | None:
    """An array in today's type. Format 1 kept Pong's and Snake's images as floats."""
    if stored is None or stored.dtype == like.dtype:
        return stored
    if name.startswith("memory.buffer.images.") and like.dtype == np.uint32:
        packed = np.packbits(stored != 0, axis=-1, bitorder="little")
        padding = [(0, 0)] * (packed.ndim - 1) + [(0, -packed.shape[-1] % 4)]
        return np.pad(packed, padding).view("<u4")
    return stored.astype(like.dtype)


def _find(arrays: Arrays, name: str) -> np.ndarray | None:
    names = [name]
    for today, then in _FORMERLY:
        names += [re.sub(today, then, known) for known in names if re.search(today, known)]
    return next((arrays[known] for known in names if known in arrays), None)
