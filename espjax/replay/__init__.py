"""Replay: one buffer, and two ways to sample it.

Args:
    step: the number of a batch, counted from 0 by the caller.
    steps: how many batches have been written.
    batch: one step of all environments, [envs, ...].
    key: for the draw.
    count: how many to draw.
    shape: of the indices to draw.
    indices: of transitions in the buffer, [count].
    lookahead: the n of n-step returns.
    priorities: one for each index, [count].
"""

from espjax.replay.buffer import Buffer
from espjax.replay.priorities import Priorities

__all__ = ["Buffer", "Priorities"]
