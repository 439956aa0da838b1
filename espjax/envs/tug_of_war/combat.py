"""One wave of fighting, between cohorts on a line.

A cohort is the units of one kind that one wave spawned in one lane. Units cannot pass the enemy,
so the nearest enemy is always at the other side's front, and no pairs of units need comparing.
Arrays here end in [sides, lanes]: lanes never interact, so a batch of games is only more lanes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from espjax.envs.tug_of_war.rules import BANELING, BASE, IMMORTAL, KINDS, LENGTH, SPAWN, ZONE_EDGES

WAVE_SECONDS, SPAWN_SECOND, LIFETIME = 30, 5, 100  # the model ticks once a second
AGES = 4  # waves whose units can be alive at once
BASE_RADIUS = 2.0
FRONT_DEPTH = 2.2  # the blast's radius; only units this near their side's front are hit
BLAST_AREA = 6.5  # marines that one blast covers: chosen to match recorded games
SLACK = 1e-3  # absorbs rounding in comparisons of distances and counts


def _per_kind(*values: float) -> np.ndarray:
    return np.array(values, np.float32).reshape(-1, 1, 1, 1)


HEALTH = _per_kind(45, 30, 175)
RANGE = _per_kind(5, 0.25, 5)
SPEED = _per_kind(2.25, 2.5, 2.25)
RADIUS = _per_kind(0.375, 0.375, 0.75)
AREA = (RADIUS / RADIUS[0]) ** 2  # in marines
SHOTS_PER_SECOND = _per_kind(1 / 0.8608, 0, 1 / 1.45)
BASE_DAMAGE = _per_kind(5, 80, 34)  # per hit, after armour
EXPLODES = _per_kind(*range(len(KINDS))) == BANELING


def _damage_per_hit() -> np.ndarray:
    """[attackers, victims, 1, 1, 1], after armour."""
    raw = np.array([[6, 6, 6], [35, 20, 20], [5, 5, 35]], np.float32)
    net = raw - np.array([0, 4, 1], np.float32)
    # An immortal has a shield of 100, which loses at most 10 a hit, and 75 hit points behind it.
    # We use the average damage per hit over both.
    hits_to_kill = 100 / np.minimum(raw[:, IMMORTAL], 10) + 75 / net[:, IMMORTAL]
    net[:, IMMORTAL] = 175 / hits_to_kill
    return net[..., None, None, None]


DAMAGE = _damage_per_hit()


class Army(NamedTuple):
    """Every cohort, youngest first. Each field is [kinds, ages, sides, lanes]."""

    size: jax.Array  # in units; a fraction is a wounded one, which still fights at full strength
    health: jax.Array  # of each whole unit; only blasts lower it
    position: jax.Array  # from the cohort's own end

    @property
    def units(self) -> jax.Array:
        return jnp.ceil(self.size - SLACK)

    @property
    def base_gap(self) -> jax.Array:
        """The distance to the opposing base, edge to edge."""
        return jnp.subtract(LENGTH - BASE - BASE_RADIUS - RADIUS, self.position)


class Battle(NamedTuple):
    """The board, and what the latest wave did to it."""

    army: Army
    base_health: jax.Array  # [sides, lanes]
    base_seconds: jax.Array  # [sides, lanes], for how much of the wave each base stood
    base_damage: jax.Array  # [kinds, sides, lanes], by the attacker's side
    unit_damage: jax.Array  # [attackers, victims, sides, lanes], by the attacker's side


def recruits(count: jax.Array) -> Army:
    """Unhurt cohorts at their spawn point."""
    count = count.astype(jnp.float32)
    return Army(count, jnp.broadcast_to(HEALTH, count.shape), jnp.full_like(count, SPAWN))


def begin(army: Army, base_health: jax.Array) -> Battle:
    """A battle in which nothing has happened yet."""

    def zeros(*axes: int) -> jax.Array:
        return jnp.zeros((*axes, *base_health.shape), jnp.float32)

    return Battle(army, base_health, zeros(), zeros(len(KINDS)), zeros(len(KINDS), len(KINDS)))


def play_wave(battle: Battle, buildings: jax.Array, luck: jax.Array) -> Battle:
    """Spawn a unit for each of `buildings` [sides, lanes, kinds], and fight for one wave.

    `luck` [sides, lanes] multiplies the rate of fire at units, and the area of blasts.
    """
    spawned = recruits(jnp.moveaxis(buildings, -1, 0)[:, None])
    army = jax.tree.map(
        lambda new, old: jnp.concatenate([new, old[:, :-1]], axis=1), spawned, battle.army
    )
    return _fight(army, battle.base_health, luck)


def units_by_zone(army: Army) -> jax.Array:
    """[sides, lanes, zones, kinds], zones counted from each side's own end."""
    zone = sum(army.position >= edge for edge in ZONE_EDGES)
    counts = [jnp.sum(army.units * (zone == index), 1) for index in range(len(ZONE_EDGES) + 1)]
    return jnp.stack(counts).transpose(2, 3, 0, 1)


def units_at_base(army: Army) -> jax.Array:
    """[sides, lanes, kinds], in range of the opposing base."""
    return jnp.sum(army.units * (army.base_gap <= RANGE + SLACK), 1).transpose(1, 2, 0)


@jax.custom_batching.custom_vmap
def _fight(army: Army, base_health: jax.Array, luck: jax.Array) -> Battle:
    def tick(second: jax.Array, battle: Battle) -> Battle:
        return _tick(battle, second, luck)

    return jax.lax.fori_loop(0, WAVE_SECONDS, tick, begin(army, base_health))


@_fight.def_vmap
def _fight_as_more_lanes(size: int, batched: list[Any], *arguments: Any) -> tuple[Battle, Battle]:
    """Fold the batch into the last axis, where a CPU's vector instructions reach it."""

    def fold(array: jax.Array, is_batched: bool) -> jax.Array:
        array = array if is_batched else jnp.broadcast_to(array, (size, *array.shape))
        return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)

    def unfold(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array.reshape(*array.shape[:-1], size, -1), -2, 0)

    battle = _fight(*jax.tree.map(fold, arguments, tuple(batched)))
    return jax.tree.map(unfold, battle), jax.tree.map(lambda _: True, battle)


def _reduce(reduction: Callable[..., jax.Array], array: jax.Array, axis: Any) -> jax.Array:
    # The barriers keep nearby arithmetic from being fused into the reduction, which slows a CPU.
    barrier = jax.lax.optimization_barrier
    return barrier(reduction(barrier(array), axis))


_sum, _max = functools.partial(_reduce, jnp.sum), functools.partial(_reduce, jnp.max)


def _opposite(array: jax.Array) -> jax.Array:
    """The other side's values."""
    return jnp.flip(array, -2)


def _tick(battle: Battle, second: jax.Array, luck: jax.Array) -> Battle:
    """Each cohort walks towards the nearest enemy, and attacks for the rest of the second."""
    army = battle.army
    age = second - SPAWN_SECOND + WAVE_SECONDS * np.arange(AGES).reshape(-1, 1, 1)
    units = army.units * (age >= 0)
    edge = army.position + RADIUS
    front = _max(jnp.where(units > 0, edge, 0.0), (0, 1))
    unit_gap = LENGTH - _opposite(front) - edge
    at_units = unit_gap <= army.base_gap + SLACK
    walking = jnp.clip((jnp.minimum(unit_gap, army.base_gap) - RANGE) / SPEED, 0, 1)
    hits = units * jnp.where(EXPLODES, walking < 1, (1 - walking) * SHOTS_PER_SECOND)

    exposed = units * (edge >= front - FRONT_DEPTH)
    incoming = _opposite(_sum(hits * at_units, 1))  # [attackers, sides, lanes], by victim's side
    hurt, blasts, blast_damage = _suffer_blasts(army, exposed, incoming[BANELING], _opposite(luck))
    shots = jnp.where(EXPLODES[:, 0], 0.0, incoming * _opposite(luck))
    hurt, shot_damage = _suffer_shots(hurt, exposed, shots)
    suffered = jnp.where(EXPLODES[..., :1], blast_damage, shot_damage)

    # Banelings that were not needed against units live on.
    needed = _opposite(blasts / jnp.maximum(incoming[BANELING], 1))
    count = hurt.size - EXPLODES * hits * jnp.where(at_units, needed, 1.0)
    army = Army(
        size=jnp.where((count > SLACK) & (age + 1 < LIFETIME), count, 0.0),
        health=hurt.health,
        position=army.position + SPEED * walking * (units > 0),
    )
    battle = battle._replace(army=army, unit_damage=battle.unit_damage + _opposite(suffered))
    return _besiege(battle, _sum(hits * ~at_units * BASE_DAMAGE, 1))


def _suffer_blasts(
    army: Army, exposed: jax.Array, banelings: jax.Array, luck: jax.Array
) -> tuple[Army, jax.Array, jax.Array]:
    """Let as many of the `banelings` burst as it takes to kill the army's front.

    Returns:
        The army afterwards, the number of blasts, and the damage to each kind.
    """
    covered = jnp.minimum(1, BLAST_AREA * luck / jnp.maximum(_sum(exposed * AREA, (0, 1)), 1))
    lethal = jnp.maximum(1, jnp.ceil(army.health / DAMAGE[BANELING] - SLACK))  # blasts, for a unit
    enough = jnp.ceil(_max(lethal * (exposed > 0), (0, 1)) / covered - SLACK)
    blasts = jnp.minimum(banelings, enough)
    received = blasts * covered * (exposed > 0)  # by the average unit
    # Blasts hit the same units until those die. If there are too few to kill, they only wound.
    kills = blasts >= lethal
    count = army.size * jnp.where(kills, jnp.maximum(0, 1 - received / lethal), 1.0)
    health = army.health - jnp.where(kills, 0.0, received * DAMAGE[BANELING])
    damage = _sum(army.size * army.health - count * health, 1)
    return army._replace(size=count, health=health), blasts, damage


def _suffer_shots(army: Army, exposed: jax.Array, shots: jax.Array) -> tuple[Army, jax.Array]:
    """The army after `shots` spread over its front, and the damage by attacker and victim."""
    share = exposed / jnp.maximum(_sum(exposed, (0, 1)), 1)
    volleys = shots[:, None, None] * DAMAGE  # [attackers, victims, 1, sides, lanes]
    volley = _sum(volleys, 0)
    damage = jnp.minimum(share * volley, army.size * army.health)
    by_attacker = volleys[:, :, 0] * _sum(damage, 1) / jnp.maximum(volley[:, 0], SLACK)
    return army._replace(size=army.size - damage / army.health), by_attacker


def _besiege(battle: Battle, damage: jax.Array) -> Battle:
    """Apply `damage` [kinds, sides, lanes] to the opposing bases, up to their remaining health."""
    total = _opposite(_sum(damage, 0))
    survives = total < battle.base_health
    stood = jnp.where(survives, 1.0, battle.base_health / jnp.maximum(total, SLACK))
    return battle._replace(
        base_health=jnp.maximum(battle.base_health - total, 0),
        base_seconds=battle.base_seconds + stood,
        base_damage=battle.base_damage + damage * _opposite(stood),
    )
