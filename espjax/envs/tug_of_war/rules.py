"""The board, the economy, and what a player sees.

Side 0 is the agent and side 1 its opponent. Lanes run top, bottom. Each side measures positions
from its own end, so one piece of code serves both.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

SIDES = ("own", "enemy")
LANES = ("top", "bottom")
KINDS = ("marine", "baneling", "immortal")
MARINE, BANELING, IMMORTAL = range(3)
COUNTER = np.array([BANELING, IMMORTAL, MARINE], np.int32)  # [kinds], the kind that beats each

WAVES = 40
LENGTH, SPAWN, BASE = 128.0, 20.0, 27.0
ZONE_EDGES = (45.5, 64.0, 82.5)
ZONES = len(ZONE_EDGES) + 1
BASE_HEALTH = 2000.0

STARTING_MINERALS, MAX_MINERALS = 150, 1500
BUILDING_COSTS = np.array([50, 75, 200])  # [kinds]
PYLON_COSTS = (300, 400, 500)  # of the first, second and third


def income(pylons: jax.Array) -> jax.Array:
    """The minerals that each wave pays."""
    return 100 + 75 * pylons


class View(NamedTuple):
    """An observation in the game's own units. "Own" comes first along a side axis."""

    minerals: jax.Array  # [], the enemy's are hidden
    buildings: jax.Array  # [sides, lanes, kinds]
    pylons: jax.Array  # [sides]
    units: jax.Array  # [sides, lanes, zones, kinds], zones counted from the viewer's end
    base_health: jax.Array  # [sides, lanes]
    wave: jax.Array  # [], 1 at the first decision


def unit_names(side: str, lane: str) -> list[str]:
    """Names for one lane's [zones, kinds] counts."""
    return [f"{side} {lane} {kind}s in zone {zone + 1}" for zone in range(ZONES) for kind in KINDS]


def building_names(side: str) -> list[str]:
    """Names for one side's [lanes, kinds] buildings."""
    return [f"{side} {lane} {kind} buildings" for lane in LANES for kind in KINDS]


BASE_NAMES = tuple(f"{side} {lane} base" for side in SIDES for lane in LANES)
OBSERVATION_NAMES = (
    "minerals",
    *(name for side in SIDES for name in (*building_names(side), f"{side} pylons")),
    *(name for side in SIDES for lane in LANES for name in unit_names(side, lane)),
    *(f"{base} health" for base in BASE_NAMES),
    "wave",
)

_PER_KIND = [30, 30, 10]
_DIVISORS = np.array(
    [MAX_MINERALS, *(_PER_KIND * 2 + [3]) * 2, *_PER_KIND * 16, *[BASE_HEALTH] * 4, WAVES],
    np.float32,
)
# Compilers may turn a division into this product. Using it ourselves gives the same bits always.
_SCALES = 1 / _DIVISORS


def encode(view: View) -> jax.Array:
    """The paper's 68 scaled numbers."""
    owned = jnp.concatenate([view.buildings.reshape(2, -1), view.pylons[:, None]], axis=1)
    parts = (view.minerals, owned, view.units, view.base_health, view.wave)
    return jnp.concatenate([jnp.ravel(part).astype(jnp.float32) for part in parts]) * _SCALES


def decode(observation: jax.Array) -> View:
    """The inverse of `encode`. Counts are rounded, so they come back exactly."""
    values = jnp.asarray(observation) * _DIVISORS
    counts = jnp.round(values).astype(jnp.int32)
    owned = counts[1:15].reshape(2, -1)
    return View(
        minerals=counts[0],
        buildings=owned[:, :-1].reshape(2, 2, -1),
        pylons=owned[:, -1],
        units=counts[15:63].reshape(2, 2, ZONES, -1),
        base_health=values[63:67].reshape(2, 2),
        wave=counts[67],
    )


def with_holdings(
    observation: jax.Array, minerals: jax.Array, buildings: jax.Array, pylons: jax.Array
) -> jax.Array:
    """`observation` with the viewer's own holdings replaced, and the rest untouched."""
    own = jnp.concatenate([minerals[None], buildings.ravel(), pylons[None]]).astype(jnp.float32)
    return jnp.concatenate([own * _SCALES[: own.size], observation[own.size :]])
