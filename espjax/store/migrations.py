"""Reading the arrays of an older format: where each was then, or what stands in for it.

Arrays are looked up by name, so one folder may hold waves of several formats.
"""

import re

import numpy as np

from espjax.ops import Bounds
from espjax.store.checkpoints import Arrays

# A name today, and that of format 1. An agent's state may lie under "agent." or in a pool.
_FORMERLY = (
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
)


def find(arrays: Arrays, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """The array that has this name today, if it was stored or can be made up."""
    names = [name]
    for today, then in _FORMERLY:
        names += [re.sub(today, then, known) for known in names if re.search(today, known)]
    for known in names:
        if known in arrays:
            return arrays[known]
    if new := _NEW.fullmatch(name):
        return np.full(shape, getattr(Bounds.unset(), new["side"]) if new["side"] else 0, dtype)
    return None
