"""The ESP paper's eight features. The reward is defined as their weighted sum."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from espjax.envs.features import Feature, OfStep, Step
from espjax.envs.lunar_lander.engines import LEFT, MAIN, RIGHT


def _while_flying(name: str, read: OfStep) -> Feature:
    """A feature that is 0 on a terminating step, where only the outcome is paid."""
    return Feature(name, lambda step: jnp.where(step.terminated, 0.0, read(step)))


def _change(name: str, value: Callable[[jax.Array], jax.Array]) -> Feature:
    return _while_flying(name, lambda step: value(step.next_observation) - value(step.observation))


def _in_reward_units(feature: Feature, weight: float) -> Feature:
    return Feature(f"reward for {feature.name}", lambda step: weight * feature.read(step))


def _outcome(step: Step) -> jax.Array:
    return jnp.where(step.next_state.landed, 1.0, -1.0 * step.terminated)


_WEIGHTED = (
    (_change("distance to pad", lambda seen: jnp.sqrt(seen[0] ** 2 + seen[1] ** 2)), -100.0),
    (_change("speed", lambda seen: jnp.sqrt(seen[2] ** 2 + seen[3] ** 2)), -100.0),
    (_change("tilt", lambda seen: jnp.abs(seen[4])), -100.0),
    (_change("right leg down", lambda seen: seen[6]), 10.0),
    (_change("left leg down", lambda seen: seen[7]), 10.0),
    (_while_flying("main engine", lambda step: 0.01 * (step.action == MAIN)), -30.0),
    (
        _while_flying(
            "side engines", lambda step: 0.01 * ((step.action == LEFT) | (step.action == RIGHT))
        ),
        -3.0,
    ),
    (Feature("safe landing", _outcome), 100.0),
)
FEATURES = tuple(feature for feature, _ in _WEIGHTED)
"""The ESP paper's eight features, which are the set `paper`."""
REWARD_WEIGHTS = tuple(weight for _, weight in _WEIGHTED)
"""What one unit of each of `FEATURES` earns."""
REWARD_PARTS = tuple(map(_in_reward_units, FEATURES, REWARD_WEIGHTS))


def reward(step: Step) -> jax.Array:
    return jnp.asarray(sum(weight * feature.read(step) for feature, weight in _WEIGHTED))
