"""Collect whole episodes with the current policy, for agents that learn from their returns."""

from typing import Any

import jax
import jax.numpy as jnp

from espjax import ops, rollout
from espjax.envs import Env, EnvBatch
from espjax.errors import InputError
from espjax.loops.base import Carry, Pace
from espjax.loops.on_policy import OnPolicy
from espjax.settings import setting
from espjax.types import Spec, Transition


class Episodic(OnPolicy):
    """Each rollout starts from a reset. The episodes that start too late to finish get weight 0.

    Keeping those that happen to finish would favour short ones. Choosing by the start alone does
    not (Wald's identity). Every step counts against the budget, whatever its weight.
    """

    batches = "episodes"

    num_envs: int = setting(1, "Environments that step together.", static=True, low=1)
    rollout_length: int = setting(
        2000, "Steps of each environment per update: two long episodes or more.", static=True, low=1
    )

    def collect(
        self, env: Env, policy: rollout.AnyPolicy, key: jax.Array, hoist: bool = False
    ) -> Transition:
        """Transitions [time, environments], with weight 1 on the episodes to learn from."""
        return self._collect(env, policy, key, hoist, None)[1]

    def _collect(
        self,
        env: Env,
        policy: Any,
        key: jax.Array,
        hoist: bool,
        after: EnvBatch | None,
        act_keys: Any = None,
    ) -> tuple[EnvBatch, Transition]:
        reset_key, play_key = jax.random.split(key)
        envs = rollout.start(env, policy, reset_key, self.num_envs, after)
        envs, batch = rollout.unroll(
            env, policy, play_key, envs, self.rollout_length, hoist, act_keys
        )
        # Many environments declare a limit far beyond their episodes; at most half is held back.
        half = self.rollout_length // 2
        reserve = jnp.minimum(env.time_limit, half)
        early = ops.episode_starts(batch.done) <= self.rollout_length - reserve
        return envs, batch.replace(weight=early.astype(jnp.float32))

    def check_episodes(self, any_finished: bool) -> None:
        """Stop a training in which every episode so far has outlasted its rollout."""
        if not any_finished:
            raise InputError(
                f"No episode has ended within loop.rollout_length={self.rollout_length}, and this "
                "agent learns from whole episodes. Raise that to twice the longest episode, or "
                "lower env.max_steps_in_episode, and train into a new folder."
            )

    def batch_like(self, spec: Spec, like: Transition) -> Transition:
        batch = super().batch_like(spec, like)
        return batch.replace(weight=batch.reward)

    def play(
        self,
        env: Env,
        policy: rollout.Policy,
        key: jax.Array,
        pace: Pace,
        carry: Carry,
        act_keys: jax.Array | None = None,
    ) -> tuple[Carry, Transition, Transition]:
        # A wrapper's running statistics go on in the next rollout, and in evaluations.
        after = carry.position if env.keeps_statistics else None
        envs, batch = self._collect(env, policy, key, pace.in_blocks, after, act_keys)
        carry = carry if after is None else carry.replace(position=envs)
        ends = batch.done & (batch.weight == 1)
        tally = carry.tally.replace(running=jnp.zeros_like(carry.tally.running))
        tally = tally.add(batch.replace(terminated=ends, truncated=ends))
        seen = batch.replace(truncated=batch.truncated.at[-1].set(True))
        return carry.replace(tally=tally), batch, seen
