"""Built-in players. Each maps a key and one observation to an action, for either side."""

import jax
import jax.numpy as jnp
import numpy as np

from espjax.envs.tug_of_war import purchases, rules
from espjax.envs.tug_of_war.rules import BUILDING_COSTS, COUNTER, MAX_MINERALS

# With the actions sorted by cost, the legal ones are a prefix, so a draw need not scan the mask.
_CHEAPEST_FIRST = np.argsort(purchases.COSTS, kind="stable")  # [pylons owned, actions]
_AFFORDABLE = np.array(  # [pylons owned, minerals]
    [np.searchsorted(np.sort(costs), range(MAX_MINERALS + 1), "right") for costs in purchases.COSTS]
)


def random(key: jax.Array, observation: jax.Array) -> jax.Array:
    """Any legal purchase, each as likely as the next."""
    view = rules.decode(observation)
    choices = jnp.asarray(_AFFORDABLE)[view.pylons[0], view.minerals]
    rank = (jax.random.uniform(key) * choices).astype(jnp.int32)
    return jnp.asarray(_CHEAPEST_FIRST, jnp.int32)[view.pylons[0], rank]


def _single_kind_actions() -> np.ndarray:
    """[lanes, kinds, count]: the action that buys that many of one building, and nothing else."""
    counts = purchases.BUILDINGS
    table = np.zeros((*counts.shape[1:], counts.max() + 1), np.int32)
    alone = (np.count_nonzero(counts, axis=(1, 2)) == 1) & (purchases.PYLONS == 0)
    action, lane, kind = np.nonzero(counts * alone[:, None, None])
    table[lane, kind, counts[action, lane, kind]] = action
    return table


_SINGLE_KIND = _single_kind_actions()
# Both tables have an entry for each of the enemy's kinds, and were tuned against `random`.
_ANSWER = np.array([0.5, 0.25, 1.5], np.float32)  # minerals to spend for each that the enemy spent
_HABIT = np.array([0, 0, 100])  # when little threatens, buy marines, the counter to immortals


def scripted(key: jax.Array, observation: jax.Array) -> jax.Array:
    """Buy as many as possible of the counter that is most lacking, or save up for one.

    It favours the lane in which it has been outspent, and never buys a pylon.
    """
    view = rules.decode(observation)
    own, enemy = view.buildings * BUILDING_COSTS  # [lanes, kinds], in minerals
    outspent = (enemy - own).sum(axis=1, keepdims=True)
    unanswered = enemy * _ANSWER - own[:, COUNTER] + outspent / 2 + _HABIT  # [lanes, enemy kinds]
    tie_break = jax.random.uniform(key, unanswered.shape)
    lane, threat = jnp.divmod(jnp.argmax(unanswered + tie_break), len(rules.KINDS))
    kind = jnp.asarray(COUNTER)[threat]
    return jnp.asarray(_SINGLE_KIND)[lane, kind, view.minerals // jnp.asarray(BUILDING_COSTS)[kind]]


PLAYERS = {"random": random, "scripted": scripted}
