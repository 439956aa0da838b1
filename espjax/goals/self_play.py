"""A two-player game against a pool of agents, which the learner joins as it improves."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp

from espjax.agents import Agent
from espjax.envs import Env
from espjax.errors import InputError
from espjax.settings import Holder, setting
from espjax.types import PyTree, Scalar

SUFFIX = "_selfplay"  # of an algorithm's name


@runtime_checkable
class HasOpponent(Protocol):
    """The parameters of a game whose second player can be any policy."""

    def against(self, policy: Callable, pool: PyTree) -> Self: ...


class League(NamedTuple):
    """The opponents of a self-play run."""

    pool: PyTree  # each leaf [pool_size, ...]
    promotions: jax.Array  # []


class SelfPlay(Holder):
    """Train against a pool of the learner's earlier policies, which starts with untrained ones.

    `eval_return` is still measured against the environment's own opponent, which never changes.
    """

    pool_size: int = setting(4, "Earlier selves kept as opponents.", static=True, low=1)
    promote_at: Scalar = setting(
        0.9,
        "The score against the pool at which the learner replaces its oldest member.",
        low=0,
        high=1,
    )

    def check(self, env: Env) -> None:
        check_game(env)

    def league(self, agent: Agent, state: Any) -> League:
        return League(stack([as_member(agent, state)] * self.pool_size), jnp.int32(0))

    def promote(self, league: League, agent: Agent, state: Any, score: jax.Array) -> League:
        """Replace the oldest member by the learner, if it scored well enough against the pool."""
        promoted, oldest = score >= self.promote_at, league.promotions % self.pool_size

        def admit(members: jax.Array, learner: jax.Array) -> jax.Array:
            return members.at[oldest].set(jax.lax.select(promoted, learner, members[oldest]))

        learner = jax.tree.map(jnp.asarray, as_member(agent, state))
        return League(jax.tree.map(admit, league.pool, learner), league.promotions + promoted)


def greedy(member: PyTree, key: jax.Array, observation: jax.Array) -> jax.Array:
    """The policy of a pool of agents."""
    return member["agent"].greedy(member["state"], observation)


def as_member(agent: Agent, state: Any) -> PyTree:
    """What a pool keeps of an agent."""
    if agent.initial_carry(state) is not None:
        raise InputError(
            f"{type(agent).__name__} has a recurrent carry, and a game keeps none for its second "
            "player; use an agent without one as an opponent."
        )
    return {"agent": agent, "state": agent.for_acting(state)}


@jax.jit
def stack(members: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)


def with_pool(env: Env, pool: PyTree) -> Env:
    return env.replace(params=env.params.against(greedy, pool))


def check_game(env: Env) -> None:
    if not isinstance(env.params, HasOpponent):
        raise InputError(f"{env.name} has no second player; opponents belong to TugOfWar-v0.")
