"""Lunar Lander in pure JAX, on a rigid-body step of its own.

The hull and the two legs share one hinge. The step works in five coordinates (the centre of mass,
the hull's angle and two splays), so the hinge needs no solver. It keeps two quirks of the original
that policies can notice: the legs are springy under load, and a contact flag clears when its foot
slides from one ground segment to the next.

The craft has landed once hull and legs stay under 0.01 m/s and 2°/s for half a second. On a step
that terminates, all features but "safe landing" are zero.
"""

from espjax.envs.lunar_lander.environment import LunarLander, Params, State
from espjax.envs.lunar_lander.pilot import heuristic
from espjax.envs.lunar_lander.rewards import FEATURES, REWARD_WEIGHTS

__all__ = ["FEATURES", "REWARD_WEIGHTS", "LunarLander", "Params", "State", "heuristic"]
