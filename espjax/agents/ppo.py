"""Proximal policy optimisation (Schulman et al., 2017)."""

import functools

import chex
import flax.struct
import jax
import jax.numpy as jnp
import optax

from espjax import ops
from espjax.agents.neural import check_minibatches, flatten, rate_setting
from espjax.agents.policy_based import PolicyBased, PolicyState
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Transition


class Samples(flax.struct.PyTreeNode):
    """What the loss needs of a rollout. Every field starts with [samples]."""

    observation: jax.Array
    mask: jax.Array | None
    action: jax.Array
    old_policy: ops.Distribution
    advantage: jax.Array
    value_target: jax.Array


class PPO(PolicyBased):
    """PPO: several passes over each rollout, held near the policy that made it."""

    learning_rate: Scalar = rate_setting(2.5e-4)
    final_rate_fraction: Scalar = setting(
        0.0, "The learning rate falls linearly to this share of its first value.", low=0, high=1
    )
    epochs: int = setting(4, "Passes of training over each rollout.", static=True, low=1)
    minibatches: int = setting(4, "Minibatches into which a rollout is split.", static=True, low=1)
    objective: str = setting(
        "clip",
        "PPO's objective: a clipped ratio, or an adaptive KL penalty.",
        choices=("clip", "kl"),
    )
    clip: Scalar = setting(
        0.2, "The clipped objective keeps the policy's ratio within 1 ± this.", above=0
    )
    target_kl: Scalar = setting(
        0.01, "The KL divergence per update that objective=kl aims at.", above=0
    )

    def update(self, state: PolicyState, batch: Transition) -> tuple[PolicyState, Info]:
        """All epochs on transitions [time, environments]."""
        chex.assert_rank([batch.reward, batch.terminated, batch.truncated], 2)
        chex.assert_is_divisible(batch.reward.size, self.minibatches)
        steps, (advantages, targets) = flatten((batch, self.advantages(state, batch)))
        old = self.distribution(state.params, state, steps.observation, steps.mask)
        standard = ops.standardized(advantages)
        samples = Samples(steps.observation, steps.mask, steps.action, old, standard, targets)
        learn = functools.partial(self.descend, loss=self.loss)
        state, info = self.passes(state, learn, samples, self.epochs, self.minibatches)
        if self.objective == "kl":
            policy = self.distribution(state.params, state, steps.observation, steps.mask)
            state, info = self.adapt(state, info, old.kl(policy).mean())  # type: ignore[arg-type]
        return self.finish(state, steps, targets - advantages), info

    def loss(self, params: PyTree, state: PolicyState, samples: Samples) -> tuple[jax.Array, Info]:
        """The critic's squared error, less the policy's objective and its entropy bonus.

        Args:
            samples: a minibatch, with its old policy, advantages and value targets.
        """
        policy = self.distribution(params, state, samples.observation, samples.mask)
        old = samples.old_policy
        ratio = jnp.exp(policy.log_prob(samples.action) - old.log_prob(samples.action))
        kl, entropy = old.kl(policy), policy.entropy()  # type: ignore[arg-type]
        if self.objective == "clip":
            gain = ops.clipped_objective(ratio, samples.advantage, self.clip)
        else:
            gain = ops.penalized_objective(ratio, samples.advantage, kl, state.kl_penalty)
        value = self.scaled_value(params, state, samples.observation)
        value_loss = optax.l2_loss(value, samples.value_target)
        loss = self.value_weight * value_loss - gain - self.entropy_weight * entropy
        info = {"loss": loss, "value_loss": value_loss, "entropy": entropy, "kl": kl}
        return loss.mean(), jax.tree.map(jnp.mean, info)

    def adapt(self, state: PolicyState, info: Info, kl: jax.Array) -> tuple[PolicyState, Info]:
        """Move the KL penalty, and report it.

        Args:
            info: what the update has reported.
            kl: the mean KL of the whole update.
        """
        penalty = ops.adapt_penalty(state.kl_penalty, kl, self.target_kl)
        return state.replace(kl_penalty=penalty), info | {"kl": kl, "kl_penalty": penalty}

    def check_batch(self, size: int) -> None:
        check_minibatches(self.minibatches, size)
