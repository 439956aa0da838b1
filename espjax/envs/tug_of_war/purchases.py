"""The table of actions: every bundle of buildings in one lane, plus pylons."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from espjax.envs.tug_of_war import rules
from espjax.envs.tug_of_war.rules import BUILDING_COSTS, KINDS, LANES, MAX_MINERALS, PYLON_COSTS


class Purchase(NamedTuple):
    """What an action buys, and what that costs."""

    buildings: jax.Array  # [lanes, kinds]
    pylons: jax.Array  # []
    cost: jax.Array  # []


def _pylon_cost(owned: int, bought: int) -> int:
    """The price of further pylons. It is unaffordable if they would exceed the maximum."""
    if owned + bought > len(PYLON_COSTS):
        return MAX_MINERALS + 1
    return sum(PYLON_COSTS[owned : owned + bought])


def _table() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every purchase within `MAX_MINERALS`, ordered by its cost to a player without pylons."""
    pylon_counts = range(len(PYLON_COSTS) + 1)
    ranges = (range(MAX_MINERALS // cost + 1) for cost in BUILDING_COSTS)
    bundles = np.array(list(itertools.product(*ranges)))
    none = np.zeros_like(bundles)
    # The empty bundle is the same in either lane, so only the top lane has it.
    placed = np.concatenate([np.stack([bundles, none], 1), np.stack([none, bundles], 1)[1:]])
    buildings = np.tile(placed, (len(pylon_counts), 1, 1))
    pylons = np.repeat(pylon_counts, len(placed))
    prices = np.array([[_pylon_cost(own, new) for new in pylon_counts] for own in pylon_counts])
    costs = buildings.sum(1) @ BUILDING_COSTS + prices[:, pylons]
    kept = np.argsort(costs[0], kind="stable")[: np.sum(costs[0] <= MAX_MINERALS)]
    return jax.tree.map(np.int32, (buildings[kept], pylons[kept], costs[:, kept]))


def _name(buildings: np.ndarray, pylons: int) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'s' * (int(count) > 1)}"

    parts = [
        f"{lane} lane: " + ", ".join(counted(*p) for p in zip(bundle, KINDS, strict=True) if p[0])
        for lane, bundle in zip(LANES, buildings.tolist(), strict=True)
        if any(bundle)
    ]
    if pylons:
        parts.append(counted(pylons, "pylon"))
    return "; ".join(parts) or "buy nothing"


BUILDINGS, PYLONS, COSTS = _table()  # [actions, lanes, kinds], [actions], [pylons owned, actions]
ACTION_NAMES = tuple(map(_name, BUILDINGS, PYLONS))


def purchase(minerals: jax.Array, pylons: jax.Array, action: jax.Array) -> Purchase:
    """What `action` buys for a player with these means: nothing, if it is illegal."""
    costs = jnp.asarray(COSTS)
    legal = (action >= 0) & (action < len(ACTION_NAMES)) & (costs[pylons, action] <= minerals)
    action = jnp.where(legal, action, 0)
    return Purchase(
        jnp.asarray(BUILDINGS)[action], jnp.asarray(PYLONS)[action], costs[pylons, action]
    )


def legal_actions(observation: jax.Array) -> jax.Array:
    """Which purchases the observer can afford, [actions]. Action 0 always is one."""
    view = rules.decode(observation)
    return jnp.asarray(COSTS)[view.pylons[0]] <= view.minerals


def afterstate(observation: jax.Array, action: jax.Array) -> jax.Array:
    """The observation once the purchase is paid for and built, before the wave is played."""
    view = rules.decode(observation)
    bought = purchase(view.minerals, view.pylons[0], action)
    return rules.with_holdings(
        observation,
        minerals=view.minerals - bought.cost,
        buildings=view.buildings[0] + bought.buildings,
        pylons=view.pylons[0] + bought.pylons,
    )
