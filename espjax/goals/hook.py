"""The calls that a loop makes to the goals. Those that are unused add nothing to a program."""

import functools
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from espjax.agents import Agent
from espjax.envs import Env, wrapping
from espjax.errors import InputError
from espjax.goals.imitation import Imitation
from espjax.goals.preferences import Preferences, RewardLearner
from espjax.goals.self_play import League, SelfPlay, with_pool
from espjax.goals.start import Start
from espjax.settings import Holder, group
from espjax.types import Info, Transition

Carry = Any  # a loop's state, which has a `GoalState` as its field `goals`


class GoalState(flax.struct.PyTreeNode):
    """What the goals keep during a run."""

    reward_learner: RewardLearner | None = None
    league: League | None = None


class Goals(Holder):
    """The goals of a loop. Their settings appear as the loop's own, such as `loop.preferences`."""

    start: Start = group(Start())
    imitation: Imitation = group(Imitation())
    feedback: Preferences = group(Preferences())
    self_play: SelfPlay | None = group(None)

    def check(self, agent: Agent, env: Env, iterations: int) -> None:
        for layer in wrapping.layers(env.gymnax):
            if (shaping := vars(layer).get("shaping_discount")) not in (None, agent.discount):
                raise InputError(
                    f"agent.discount={agent.discount} differs from the potential's discount of "
                    f"{shaping}, so shaping would change the best policy; make them equal."
                )
        self.start.check(agent, env)
        self.imitation.check(agent, env)
        self.feedback.check(env, iterations)
        if self.self_play:
            self.self_play.check(env)

    def init(
        self,
        agent: Agent,
        env: Env,
        key: jax.Array,
        state: Any,
        like: Transition,
        iteration_length: int,
    ) -> tuple[Any, GoalState]:
        """The agent's state after any cloning, and the goals' state. `like` is an example step."""
        clone_key, reward_key = jax.random.split(key)
        state = self.imitation.cloned(agent, state, clone_key, like)
        learner = self.feedback.learner(env, reward_key, like, iteration_length)
        league = self.self_play.league(agent, state) if self.self_play else None
        return state, GoalState(learner, league)

    def train(
        self,
        run: Callable[[Env, Carry, jax.Array, jax.Array], Carry],  # trains a range of iterations
        env: Env,
        key: jax.Array,
        carry: Carry,
        start: jax.Array,
        stop: jax.Array,
        iterations: int,  # of the whole run
        iteration_length: int,
    ) -> Carry:
        """Call `run`, against the self-play pool if there is one, and pause to ask the oracle."""
        env = with_pool(env, carry.goals.league.pool) if carry.goals.league else env
        if not (rounds := self.feedback.rounds):
            return run(env, carry, start, stop)
        length = iterations // (rounds + 1)  # training goes on after the last round

        def one_round(number: jax.Array, carry: Carry) -> Carry:
            first = number * length
            due = (start <= first) & (number > 0) & (number <= rounds)
            round_key, written = jax.random.fold_in(key, -number), first * iteration_length
            ask = functools.partial(self.feedback.ask, round_key, written)
            learner = jax.lax.cond(due, ask, lambda same: same, carry.goals.reward_learner)
            carry = carry.replace(goals=carry.goals.replace(reward_learner=learner))
            return run(env, carry, jnp.maximum(first, start), jnp.minimum(first + length, stop))

        return jax.lax.fori_loop(start // length, -(-stop // length), one_round, carry)

    def watch(
        self, own: GoalState, iteration: jax.Array, steps: Transition, real: jax.Array | bool = True
    ) -> GoalState:
        """Show the oracle an iteration's steps [time, envs]. It ignores them unless `real`."""
        if not (own.reward_learner and (oracle := own.reward_learner.oracle)):
            return own
        learner = own.reward_learner.replace(oracle=oracle.watch(iteration, steps, real))
        return own.replace(reward_learner=learner)

    def batch(self, own: GoalState, key: jax.Array, batch: Transition) -> Transition:
        """The batch to learn from, with demonstrations added and rewards replaced as needed."""
        batch = self.imitation.mixed(key, batch)
        return own.reward_learner.relabel(batch) if own.reward_learner else batch

    def evaluate(
        self,
        own: GoalState,
        agent: Agent,
        env: Env,
        state: Any,
        score: Callable[[Env], jax.Array],
        early: jax.Array,  # [], true before the first evenly spaced evaluation: no promotion yet
    ) -> tuple[GoalState, Info]:
        """Update the pool, and report the goals' metrics. `score` evaluates the agent in an env."""
        report = {}
        if own.reward_learner:
            report["answers"] = jnp.float32(own.reward_learner.labelled)
        if self.self_play and own.league:
            result = score(with_pool(env, own.league.pool))
            counted = jnp.where(early, -jnp.inf, result)
            league = self.self_play.promote(own.league, agent, state, counted)
            own = own.replace(league=league)
            report |= {"pool_return": result, "promotions": league.promotions}
        return own, report
