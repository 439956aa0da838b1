"""One gradient step on each rollout, along Σ credit · ∇ log π(a|s). REINFORCE is the first."""

from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import optax

from espjax import ops
from espjax.agents.base import BatchKind
from espjax.agents.neural import flatten
from espjax.agents.policy_based import PolicyBased, PolicyState
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class PolicyGradient(PolicyBased):
    """One gradient step on each rollout. A subclass says what `credit` each action gets."""

    entropy_weight: Scalar = setting(0.0, "Weight of the entropy bonus.", low=0)

    @ops.in_32_bits
    def update(self, state: PolicyState, batch: Transition) -> tuple[PolicyState, Info]:
        """One step on transitions [time, environments]."""
        chex.assert_rank([batch.reward, batch.terminated, batch.truncated], 2)
        moved, info = self.descend(state, self.loss, batch)
        return self.finish(moved, flatten(batch), info.pop("values")), info

    def loss(self, params: PyTree, state: PolicyState, batch: Transition) -> tuple[jax.Array, Info]:
        """A mean over steps. The number of episodes is random, and dividing by it adds a bias."""
        steps, (credit, targets) = flatten((batch, self.credit(state, batch)))
        policy = self.distribution(params, state, steps.observation, steps.mask)
        entropy = policy.entropy()
        gain = credit * policy.log_prob(steps.action) + self.entropy_weight * entropy
        values = self.prediction(params, state, steps)
        value_loss = optax.l2_loss(values, targets)
        weight = 1.0 if steps.weight is None else steps.weight
        loss = jnp.mean(weight * (self.value_weight * value_loss - gain))
        info = {"value_loss": value_loss, "entropy": entropy}
        means = {name: jnp.average(each, weights=steps.weight) for name, each in info.items()}
        return loss, means | {"loss": loss, "values": values}

    def credit(self, state: PolicyState, batch: Transition) -> tuple[jax.Array, jax.Array]:
        """The factor on each ∇ log π, and the critic's targets: each [time, environments]."""
        raise NotImplementedError

    def prediction(self, params: PyTree, state: PolicyState, steps: Transition) -> jax.Array:
        """What the critic says: [batch].

        Args:
            steps: transitions [batch].
        """
        return self.scaled_value(params, state, steps.observation)


class ReinforceState(PolicyState):
    mean_return: jax.Array  # [], of the previous rollout: its own would depend on its actions


class Reinforce(PolicyGradient):
    """REINFORCE (Williams, 1992), on whole episodes: an action's credit is a return."""

    batches: ClassVar[tuple[BatchKind, ...]] = ("episodes",)

    returns: str = setting(
        "to_go",
        "Credit an action with the rewards from it on, or with its whole episode's.",
        choices=("to_go", "episode"),
    )
    baseline: str = setting(
        "critic",
        "What is subtracted from a return: V(s), the last rollout's mean, or nothing.",
        choices=("critic", "mean", "none"),
    )
    discount_credit: bool = setting(
        False, "Scale the credit at step t by γ^t, as the exact gradient of the return does."
    )

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> ReinforceState:
        return ReinforceState(**vars(super().init(key, spec)), mean_return=jnp.zeros(()))

    def credit(self, state: PolicyState, batch: Transition) -> tuple[jax.Array, jax.Array]:
        assert isinstance(state, ReinforceState)
        credit = returns = self._returns(batch)
        if self.baseline == "mean":
            credit = returns - state.mean_return
        if self.baseline == "critic":
            credit = returns - self.value(state, batch.observation) * self.reward_scale
        if self.discount_credit and self.returns == "to_go":
            credit = credit * self.discount ** ops.episode_ages(batch.done)
        return credit, returns

    @ops.in_32_bits
    def update(self, state: PolicyState, batch: Transition) -> tuple[PolicyState, Info]:
        state, info = super().update(state, batch)
        mean = jnp.average(self._returns(batch), weights=batch.weight)
        return state.replace(mean_return=mean), info

    def _returns(self, batch: Transition) -> jax.Array:
        total = ops.discounted_sums if self.returns == "to_go" else ops.episode_returns
        return total(batch.reward * self.reward_scale, self.discount, batch.done)
