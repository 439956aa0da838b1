"""Telling an agent its goal other than by the reward: demonstrations, preferences, self-play."""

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
