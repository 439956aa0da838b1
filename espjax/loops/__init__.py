"""Training loops: when to act, what to remember, and when to update."""

from espjax.goals import Demonstrations
from espjax.loops.base import Carry, Loop, Pace
from espjax.loops.episodic import Episodic
from espjax.loops.off_policy import OffPolicy
from espjax.loops.on_policy import OnPolicy

__all__ = ["Carry", "Demonstrations", "Episodic", "Loop", "OffPolicy", "OnPolicy", "Pace"]
