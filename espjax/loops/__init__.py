"""Training loops: when to act, what to remember, and when to update.

Their methods are pure, and take one run. The trainer maps them over seeds and settings.

Args:
    agent: what learns.
    agents: those of the runs that train together.
    env: the task.
    spec: what agents know of it.
    seed: the run's.
    key: for the call's random numbers.
    train_key: the run's key for training, into which each iteration is folded.
    carry: the run's state.
    iteration: counted from 0, and shared by all runs.
    start: the first iteration.
    stop: the iteration after the last.
    span: those two.
    pace: how iterations are laid out for the device.
    cpu: whether the device is a CPU.
    policy: what acts.
    hoist: draw the random numbers of all steps at once, as suits a GPU.
    like: the shapes and types of one step of all environments.
    batch: transitions, laid out as the agent's `update` takes them.
    real: false for a turn that only fills up a block.
"""

from espjax.goals import Demonstrations
from espjax.loops.base import Carry, Loop, Pace
from espjax.loops.branching import Branching
from espjax.loops.episodic import Episodic
from espjax.loops.off_policy import OffPolicy
from espjax.loops.on_policy import OnPolicy

__all__ = [
    "Branching",
    "Carry",
    "Demonstrations",
    "Episodic",
    "Loop",
    "OffPolicy",
    "OnPolicy",
    "Pace",
]
