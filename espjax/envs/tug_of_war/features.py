"""The ESP paper's two feature sets, in its order."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from espjax.envs.features import Feature, Step, each
from espjax.envs.tug_of_war import combat, rules
from espjax.envs.tug_of_war.rules import BASE_NAMES, KINDS, LANES, SIDES


def _base_damage(step: Step) -> jax.Array:
    """The damage to bases [attacking sides, lanes, kinds]. So the enemy's bases come first."""
    return step.next_state.battle.base_damage.transpose(1, 2, 0)


def _of_attacked_base(amount: jax.Array, step: Step) -> jax.Array:
    """`amount` as a share of the health that each attacked base had before the step."""
    before = step.state.battle.base_health[::-1, :, None]
    share = jnp.minimum(amount / jnp.where(before > 0, before, 1.0), 1.0)
    return jnp.broadcast_to(share, (len(SIDES), len(LANES), len(KINDS)))


def _health_kept(step: Step) -> jax.Array:
    return _of_attacked_base(step.next_state.battle.base_health[::-1, :, None], step)


def _losing_base(step: Step) -> jax.Array:
    return step.terminated * step.next_state.losing_base


def _ending(step: Step) -> jax.Array:
    fell = step.next_state.base_fell
    return jnp.stack([fell, ~fell])[:, None, None] * _losing_base(step)


def _unit_counts(step: Step) -> jax.Array:
    """[sides, lanes, zones + 1, kinds], from the agent's end; units at a base are counted twice."""
    army = step.next_state.battle.army
    at_base = combat.units_at_base(army)[:, :, None]
    own, enemy = jnp.concatenate([combat.units_by_zone(army), at_base], axis=2)
    return jnp.stack([own, enemy[:, ::-1]]) / 30


def _unit_count_names(side: str, lane: str) -> list[str]:
    zones = rules.unit_names(side, lane)
    if side == "own":
        return [*zones, *(f"own {lane} {kind}s at the enemy base" for kind in KINDS)]
    return [*(f"enemy {lane} {kind}s at own base" for kind in KINDS), *zones]


_ATTACKS = tuple(itertools.product(BASE_NAMES[2:] + BASE_NAMES[:2], KINDS))

# Chances of endings are not discounted: a softmax group has to sum to one.
_ENDING: dict[str, Any] = {"head": "softmax", "group": "ending", "discount": 1.0}
_LAST_WAVE = Feature(
    f"game reaches wave {rules.WAVES}",
    lambda step: step.next_state.time == rules.WAVES,
    head="sigmoid",
    discount=1.0,
)

OUTCOME = (
    # With this decay, the GVF is the share of the base's present health that a kind will take.
    *each(
        (f"share of {base} lost to {kind}s" for base, kind in _ATTACKS),
        lambda step: _of_attacked_base(_base_damage(step), step),
        _health_kept,
        head="sigmoid",
    ),
    *each((f"{base} ends weakest" for base in BASE_NAMES), _losing_base, **_ENDING),
    _LAST_WAVE,
)

DETAILED = (
    *each(
        (
            f"{base} {end}"
            for end in ("falls", "is weakest at the last wave")
            for base in BASE_NAMES
        ),
        _ending,
        **_ENDING,
    ),
    *each(
        (f"{side} income" for side in SIDES),
        lambda step: rules.income(step.next_state.pylons) / rules.MAX_MINERALS,
    ),
    *each(
        (name for side in SIDES for name in rules.building_names(side)),
        lambda step: step.next_state.buildings / 100,
    ),
    *each(
        (name for side in SIDES for lane in LANES for name in _unit_count_names(side, lane)),
        _unit_counts,
    ),
    *each(
        (f"{kind} damage to {base}" for base, kind in _ATTACKS),
        lambda step: _base_damage(step) / 200,
    ),
    *each(
        (
            f"{side} {lane} {attacker} damage to {victim}s"
            for side, lane, attacker, victim in itertools.product(SIDES, LANES, KINDS, KINDS)
        ),
        lambda step: step.next_state.battle.unit_damage.transpose(2, 3, 0, 1) / 5000,
    ),
    _LAST_WAVE,
)
