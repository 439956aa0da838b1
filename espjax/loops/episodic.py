"""Collect whole episodes with the current policy, for agents that learn from their returns."""

import functools

import jax
import jax.numpy as jnp

from espjax import ops, rollout
from espjax.agents import Agent
from espjax.envs import Env
from espjax.loops.base import Carry, learn
from espjax.loops.on_policy import OnPolicy
from espjax.settings import setting
from espjax.types import Transition


class Episodic(OnPolicy):
    """Each rollout starts from a reset. The episodes that start too late to finish get weight 0.

    Keeping those that happen to finish would favour short ones. Choosing by the start alone does
    not (Wald's identity). Every step counts against the budget, whatever its weight.
    """

    num_envs: int = setting(1, "Environments that step together.", static=True, low=1)
    rollout_length: int = setting(
        2000, "Steps of each environment per update: two long episodes or more.", static=True, low=1
    )

    def collect(self, env: Env, policy: rollout.AnyPolicy, key: jax.Array) -> Transition:
        """Transitions [time, environments], with weight 1 on the episodes to learn from."""
        reset_key, play_key = jax.random.split(key)
        position = env.reset(reset_key, self.num_envs)
        _, batch = rollout.unroll(env, policy, play_key, position, self.rollout_length)
        # Many environments declare a limit far beyond their episodes; at most half is held back.
        half = self.rollout_length // 2
        reserve = jnp.minimum(getattr(env.params, "max_steps_in_episode", half), half)
        early = ops.episode_starts(batch.done) <= self.rollout_length - reserve
        return batch.replace(weight=early.astype(jnp.float32))

    def batch_like(self, like: Transition) -> Transition:
        batch = super().batch_like(like)
        return batch.replace(weight=batch.reward)

    def iterate(
        self, agent: Agent, env: Env, key: jax.Array, carry: Carry, iteration: jax.Array
    ) -> Carry:
        batch = self.collect(env, functools.partial(agent.act, carry.agent), key)
        carry = carry.watched(iteration, batch.replace(truncated=batch.truncated.at[-1].set(True)))
        ends = batch.done & (batch.weight == 1)
        counted = batch.replace(terminated=ends, truncated=ends)
        tally = carry.tally.replace(running=jnp.zeros_like(carry.tally.running))
        return learn(agent, carry.replace(tally=tally.add(counted)), batch)[0]
