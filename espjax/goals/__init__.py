"""Ways to train beyond the plain reward: demonstrations, preferences, self-play and warm starts.

This is not goal-conditioned RL. A loop reaches all of them through one object, `Goals`.
"""

from espjax.goals.demonstrations import Demonstrations
from espjax.goals.hook import Goals, GoalState
from espjax.goals.imitation import Imitation, ReplayedImitation
from espjax.goals.preferences import Preferences
from espjax.goals.self_play import SelfPlay

__all__ = [
    "Demonstrations",
    "GoalState",
    "Goals",
    "Imitation",
    "Preferences",
    "ReplayedImitation",
    "SelfPlay",
]
