"""Collect a rollout with the current policy, learn from it, and discard it."""

import jax

from espjax import rollout
from espjax.agents import Agent
from espjax.envs import Env
from espjax.loops.base import Carry, Loop, Pace, Span, with_leading
from espjax.settings import setting
from espjax.types import Spec, Transition


class OnPolicy(Loop):
    """An iteration is one rollout, and one update on transitions [time, environments]."""

    batches = "rollouts"

    rollout_length: int = setting(128, "Steps of each environment per update.", static=True, low=1)

    @property
    def iteration_length(self) -> int:
        return self.rollout_length

    def batch_like(self, spec: Spec, like: Transition) -> Transition:
        return with_leading(like, (self.rollout_length, self.num_envs))

    def check(self, agent: Agent, env: Env) -> None:
        super().check(agent, env)
        agent.check_batch(self.iteration_steps)
        agent.check_envs(self.num_envs)

    def block(
        self, agent: Agent, env: Env, key: jax.Array, pace: Pace, carry: Carry, span: Span
    ) -> tuple[Carry, jax.Array]:
        """A rollout is long enough to be a block of its own."""
        iteration, policy = span[0], rollout.acting(agent, carry.agent)
        act_keys = self.held_keys(key, iteration)
        key = jax.random.fold_in(key, iteration)
        carry, batch, seen = self.play(env, policy, key, pace, carry, act_keys)
        carry = carry.replace(goals=self.goals.watch(carry.goals, iteration, seen))
        return self.learn(agent, key, carry, batch)[0], iteration + 1

    def play(
        self,
        env: Env,
        policy: rollout.Policy,
        key: jax.Array,
        pace: Pace,
        carry: Carry,
        act_keys: jax.Array | None = None,
    ) -> tuple[Carry, Transition, Transition]:
        """One rollout: as the agent learns from it, and as the goals see it."""
        envs, length = carry.position, self.rollout_length
        envs, batch = rollout.unroll(env, policy, key, envs, length, pace.in_blocks, act_keys)
        return carry.replace(position=envs, tally=carry.tally.add(batch)), batch, batch
