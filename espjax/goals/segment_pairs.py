"""Pairs of segments for a person to compare, with the states that draw them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from espjax import rollout
from espjax._jax.keys import Stream, stream_key
from espjax.envs import Env, EnvBatch
from espjax.goals.preferences import CANDIDATES, RECENT_STEPS, Answers, draw_pairs
from espjax.networks.reward import Segments

_ENVS = 8


@functools.partial(jax.jit, static_argnames=("count", "length", "answers"))
def propose(
    agent: Any,
    state: Any,
    env: Env,
    feedback: Any,
    seed: int | jax.Array,
    count: int,
    length: int,
    answers: Answers | None = None,
) -> tuple[Segments, EnvBatch]:
    """Pairs of segments [count, 2, length] from an agent's play, exploration included.

    Without a `state`, the play is random. With earlier `answers`, the pairs are those on which an
    ensemble of reward models, fitted to those answers, disagrees most.
    """
    reset_key, play_key, draw_key, fit_key = jax.random.split(stream_key(seed, Stream.INSPECT), 4)

    chance = rollout.Policy(lambda key, _, *seen: (None, _random_actions(env, key, *seen)))
    policy = chance if state is None else rollout.acting(agent, state)

    def one(position: EnvBatch, key: jax.Array) -> tuple[EnvBatch, tuple]:
        moved, step = rollout.step(env, policy, key, position)
        return moved, (position._replace(carry=None), step.action, step.done)

    keys = jax.random.split(play_key, max(RECENT_STEPS // _ENVS, 2 * length))
    first = rollout.start(env, policy, reset_key, _ENVS)
    _, (positions, actions, done) = jax.lax.scan(one, first, keys)
    index, valid = draw_pairs(draw_key, done, count * CANDIDATES, length, len(keys))
    drawn = Segments(positions.observation[index], actions[index], valid)
    chosen = jnp.arange(count)
    if answers:
        ensemble = answers.teach(feedback.ensemble(env, fit_key), play_key, feedback.reward_updates)
        chosen = ensemble.most_disputed(drawn, count)
    places = tuple(part[chosen] for part in index)
    return jax.tree.map(lambda x: x[chosen], drawn), jax.tree.map(lambda x: x[places], positions)


def _random_actions(
    env: Env, key: jax.Array, observation: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    spec, count = env.spec, len(observation)
    if not spec.discrete:
        low, high = jnp.clip(jnp.array([spec.action_low, spec.action_high]), -1e3, 1e3)
        return jax.random.uniform(key, (count, len(low)), minval=low, maxval=high)
    legal = True if (mask := spec.legal(observation, mask)) is None else mask
    return jax.random.categorical(key, jnp.where(legal, jnp.zeros((count, spec.num_actions)), -1e9))
