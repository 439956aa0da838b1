"""Tug-of-War, the ESP paper's strategy game: its rules, with a combat model of our own.

A base has 2,000 health. A wave lasts 30 seconds, units spawn after 5, and they expire after 100.
The end of wave 40 is a termination. Actions are ordered by their cost to a player without pylons.

The observation holds the player's own minerals, both sides' buildings and pylons, the units in four
zones of each lane, the bases' health and the wave.

| Set | Index | Feature | Head |
|---|---|---|---|
| `outcome` | 0-11 | Share of each base's health lost to each kind | sigmoid |
| | 12-15 | Which base ends weakest | softmax |
| | 16 | The game reaches wave 40 | sigmoid |
| `detailed` | 0-7 | Which base falls, or is weakest at wave 40 | softmax |
| | 8-9 | Income / 1,500 | linear |
| | 10-21 | Buildings / 100 | linear |
| | 22-81 | Units in each zone, and in range of a base, / 30 | linear |
| | 82-93 | Damage to each base by each kind / 200 | linear |
| | 94-129 | Damage by each kind to each kind, by side and lane, / 5,000 | linear |
| | 130 | The game reaches wave 40 | sigmoid |

Combat moves cohorts, the units of one kind from one wave, in ticks of a second. The counters win at
equal cost, except that two banelings kill three marines and are spent. These rules are ours:

- Only units within 2.2 of their side's front are hit. Within a cohort, shots kill one unit at a
  time.
- A baneling's blast covers 6.5 marines, and an immortal takes the room of four. Only as many
  banelings burst as the front needs, and one that is shot does not burst.
- An immortal's shield and hit points are one pool, with the average damage per hit.
- Each wave multiplies each side's strength against units, in each lane, by a draw from 1 ± `luck`.
"""

from espjax.envs.tug_of_war.environment import Params, TugOfWar
from espjax.envs.tug_of_war.game import State

__all__ = ["Params", "State", "TugOfWar"]
