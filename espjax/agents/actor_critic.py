"""A critic of V or of Q: beside an actor that learns from it, or watching a fixed policy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from espjax import ops
from espjax.agents.base import BatchKind, over_batch
from espjax.agents.policy_based import PolicyState
from espjax.agents.policy_gradient import PolicyGradient
from espjax.errors import InputError
from espjax.networks import Network, apply
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class ActorCritic(PolicyGradient):
    """An action's credit is its advantage under V, or the Q that the critic learns by Sarsa.

    For a Q critic of continuous actions, lower `actor_pace`, or the actor outruns the critic and
    sticks at a bound.
    """

    estimate: str = setting("v", "The critic learns V(s), or Q(s, a) by Sarsa.", choices=("v", "q"))
    action_input: bool = setting(False, "A Q critic reads a discrete action and has one output.")
    center_q: bool = setting(
        True, "With a Q critic, the actor follows Q(s, a) - V(s), and not Q itself."
    )
    actor_pace: Scalar = setting(
        1.0, "The actor's learning rate, as a share of the critic's.", low=0, high=1
    )

    def action_value(
        self, state: PolicyState, observation: jax.Array, action: jax.Array
    ) -> jax.Array:
        """Q(s, a), in units of reward, for one action of each observation."""
        if self.estimate != "q":
            raise InputError("This critic learned V(s); for action values set agent.estimate=q.")
        spec = state.spec
        actions = jnp.reshape(action, -1 if spec.discrete else (-1, len(spec.action_low)))

        def estimate(batch: jax.Array, _: jax.Array | None) -> jax.Array:
            return self._q(state.params, state, batch, actions) / self.reward_scale

        return over_batch(estimate, spec, observation)

    def credit(self, state: PolicyState, batch: Transition) -> tuple[jax.Array, jax.Array]:
        if self.estimate == "v":
            return self.advantages(state, batch)
        drawn = self.act(state, state.key, batch.next_observation, batch.next_mask)
        following = ops.next_actions(batch.action, batch.done, drawn)
        q = self.action_value(state, batch.observation, batch.action)
        next_q = self.action_value(state, batch.next_observation, following)
        credit = q - self.value(state, batch.observation) if self.center_q else q
        rewards, q, next_q, credit = (
            x * self.reward_scale for x in (batch.reward, q, next_q, credit)
        )
        errors = ops.td_target(rewards, self.discount, batch.terminated, next_q, state.bounds) - q
        traced = ops.generalized_advantages(errors, self.discount, self.trace_decay, batch.done)
        return credit, q + traced

    def descend(self, state: Any, loss: Callable, batch: PyTree) -> tuple[Any, Info]:
        moved, info = super().descend(state, loss, batch)
        actor = {name: moved.params[name] for name in ("actor", "log_std") if name in moved.params}
        before = {name: state.params[name] for name in actor}
        slowed: PyTree = optax.incremental_update(actor, before, self.actor_pace)
        return moved.replace(params=moved.params | slowed), info

    def prediction(self, params: PyTree, state: PolicyState, steps: Transition) -> jax.Array:
        if self.estimate == "v":
            return super().prediction(params, state, steps)
        return self._q(params, state, steps.observation, steps.action)

    def networks(self, spec: Spec) -> tuple[Network, Network]:
        actor, critic = super().networks(spec)
        per_action = self.estimate == "q" and not self._reads_action(spec)
        return actor, critic.clone(outputs=spec.num_actions) if per_action else critic

    def critic_inputs(
        self, spec: Spec, observation: jax.Array, action: jax.Array | None = None
    ) -> tuple[jax.Array, ...]:
        if self.estimate == "v" or not self._reads_action(spec):
            return (observation,)
        if action is None:  # only the shape matters
            return observation, jnp.zeros((1, spec.num_actions or len(spec.action_low)))
        encoded = jax.nn.one_hot(action, spec.num_actions) if spec.discrete else spec.clip(action)
        return observation, encoded

    def scaled_value(self, params: PyTree, state: PolicyState, observation: jax.Array) -> jax.Array:
        """From a Q critic: Σ π(a|s) Q(s, a), or Q of the mean of a continuous action."""
        if self.estimate == "v":
            return super().scaled_value(params, state, observation)
        policy = self.distribution(params, state, observation, None)
        if isinstance(policy, ops.Gaussian):
            return self._q(params, state, observation, policy.mean)
        actions = jnp.indices(policy.logits.shape)[1]
        q = jax.vmap(lambda action: self._q(params, state, observation, action), 1, 1)(actions)
        return jnp.sum(jnp.exp(policy.log_probs) * q, axis=-1)

    def _q(
        self, params: PyTree, state: PolicyState, observation: jax.Array, action: jax.Array
    ) -> jax.Array:
        inputs = self.critic_inputs(state.spec, observation, action)
        outputs = apply(self.networks(state.spec)[1], params, "critic", *inputs)
        return outputs[:, 0] if self._reads_action(state.spec) else ops.select(outputs, action)

    def _reads_action(self, spec: Spec) -> bool:
        return self.action_input or not spec.discrete


class Critic(ActorCritic):
    """Learns V or Q of a policy that stays as it is. Monte-Carlo targets need whole episodes.

    ```python
    critic = espjax.agents.Critic(estimate="q", target="monte_carlo")
    run = espjax.train(espjax.Experiment(critic, espjax.loops.Episodic(), "CartPole-v1"))[0]
    critic.action_value(run.state, [0.0, 0.0, 0.0, 0.0], 1)
    ```
    """

    fixed_policy: Callable[[jax.Array], ops.Distribution] | None = setting(
        None,
        "The policy to evaluate, from observations to a distribution; none is uniform.",
        kind=object,
    )
    target: str = setting(
        "td",
        "The critic's target: a TD target, or the whole return.",
        choices=("td", "monte_carlo"),
    )
    trace_decay: Scalar = setting(0.0, "λ of the TD target.", low=0, high=1)

    @property
    def batches(self) -> tuple[BatchKind, ...]:  # type: ignore[override]
        return ("episodes",) if self.target == "monte_carlo" else ("rollouts", "episodes")

    def distribution(
        self, params: PyTree, state: PolicyState, observation: jax.Array, mask: jax.Array | None
    ) -> ops.Distribution:
        uniform = ops.Categorical(jnp.zeros((len(observation), state.spec.num_actions)))
        policy = self.fixed_policy(observation) if self.fixed_policy else uniform
        if isinstance(policy, ops.Gaussian):
            return policy
        return ops.Categorical.masked(policy.logits, state.spec.legal(observation, mask))

    def credit(self, state: PolicyState, batch: Transition) -> tuple[jax.Array, jax.Array]:
        if self.target == "td":
            _, targets = super().credit(state, batch)
        else:
            rewards = batch.reward * self.reward_scale
            targets = ops.discounted_sums(rewards, self.discount, batch.done)
        return jnp.zeros_like(targets), targets

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.fixed_policy is None and not spec.discrete:
            raise InputError("Continuous actions have no default policy; give agent.fixed_policy.")
