"""An actor and a critic: what every policy-gradient agent is made of."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from espjax import ops
from espjax.agents.base import AgentState, Layout, State, over_batch
from espjax.agents.neural import NeuralAgent
from espjax.networks import ACTIVATIONS, forward
from espjax.settings import setting
from espjax.types import PyTree, Scalar, Spec, Transition


class PolicyState(AgentState):
    key: jax.Array  # for shuffling, folded with the update's number
    moments: ops.Moments | None  # of observations, if they are normalised
    kl_penalty: jax.Array  # [], β of the adaptive objective


class PolicyBased(NeuralAgent):
    """Separate actor and critic networks, for discrete or continuous actions.

    `update` takes transitions [time, environments]: consecutive steps of the current policy.
    """

    batches: ClassVar[tuple[Layout, ...]] = ("rollouts", "episodes")

    activation: str = setting("tanh", "Their activation.", choices=ACTIVATIONS)
    max_grad_norm: Scalar | None = setting(
        0.5, "Gradients are scaled down to this global norm.", above=0, optional=True
    )
    trace_decay: Scalar = setting(0.95, "λ of the advantage estimate.", low=0, high=1)
    entropy_weight: Scalar = setting(0.01, "Weight of the entropy bonus.", low=0)
    value_weight: Scalar = setting(0.5, "Weight of the critic's loss.", low=0)
    reward_scale: Scalar = setting(1.0, "The critic learns returns times this.", above=0)
    initial_std: Scalar = setting(
        0.5, "First deviation of a continuous action, as a share of half its range.", above=0
    )
    normalize_observations: bool = setting(False, "Standardise by running mean and variance.")

    def init(self, key: jax.Array, spec: Spec) -> PolicyState:
        self.validate(spec)
        actor_key, critic_key, own_key = jax.random.split(key, 3)
        observation = jnp.zeros((1, *spec.observation_shape))
        params = {
            "actor": self.actor(spec).init(actor_key, observation)["params"],
            "critic": self.critic(spec).init(critic_key, observation)["params"],
        }
        if not spec.discrete:
            params["log_std"] = jnp.full(len(spec.action_low), jnp.log(self.initial_std), "float32")
        normalizes = self.normalize_observations and spec.observation_shape != ()
        return PolicyState.start(
            spec,
            params,
            self.transformation().init(params),
            key=own_key,
            moments=ops.Moments.empty(spec.observation_shape) if normalizes else None,
            kl_penalty=jnp.ones(()),
        )

    def policy(
        self, state: PolicyState, observation: jax.Array, mask: jax.Array | None = None
    ) -> ops.Distribution:
        """π(· | s)."""

        def distribution(batch: jax.Array, legal: jax.Array | None) -> ops.Distribution:
            return self.distribution(state.params, state, batch, legal)

        return over_batch(distribution, state.spec, observation, mask)

    def value(self, state: PolicyState, observation: jax.Array) -> jax.Array:
        """V(s), in units of reward."""

        def estimate(batch: jax.Array, _: jax.Array | None) -> jax.Array:
            return self.scaled_value(state.params, state, batch) / self.reward_scale

        return over_batch(estimate, state.spec, observation)

    def act(
        self,
        state: PolicyState,
        key: jax.Array,
        observation: jax.Array,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """A sample of the policy. A continuous one may leave the bounds: store it unclipped."""
        return self.policy(state, observation, mask).sample(key)

    def greedy(
        self, state: PolicyState, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        action = self.policy(state, observation, mask).mode()
        return state.spec.clip(action)

    def for_acting(self, state: State) -> State:
        return state.replace(optimizer_state=None, key=None)

    def actor(self, spec: Spec) -> nn.Module:
        return self.build(spec, spec.num_actions or len(spec.action_low), output_gain=0.01)

    def critic(self, spec: Spec) -> nn.Module:
        return self.build(spec, 1, output_gain=1.0)

    def distribution(
        self, params: PyTree, state: PolicyState, observation: jax.Array, mask: jax.Array | None
    ) -> ops.Distribution:
        """The policy under any parameters, for observations [batch, ...]."""
        spec = state.spec
        outputs = forward(self.actor(spec), params["actor"], _read(state, observation))
        if spec.discrete:
            return ops.Categorical.masked(outputs, mask)
        # The network works in [-1, 1] whatever the bounds, or unscaled where there are none.
        bounds = np.array([spec.action_low, spec.action_high], np.float32)
        low, high = np.where(np.abs(bounds).max(axis=0) < 1e30, bounds, [[-1.0], [1.0]])
        centre, reach = np.float32((high + low) / 2), np.float32((high - low) / 2)
        log_std = jnp.broadcast_to(params["log_std"] + np.log(reach), outputs.shape)
        return ops.Gaussian(centre + reach * outputs, log_std)

    def scaled_value(self, params: PyTree, state: PolicyState, observation: jax.Array) -> jax.Array:
        """The critic's output under any parameters: [batch]."""
        critic = self.critic(state.spec)
        return forward(critic, params["critic"], _read(state, observation))[:, 0]

    def advantages(self, state: PolicyState, batch: Transition) -> tuple[jax.Array, jax.Array]:
        """GAE and the critic's targets, in the critic's units: each [time, environments]."""
        values = self.scaled_value(state.params, state, flatten(batch).observation)
        values = values.reshape(batch.reward.shape)

        def value_after(time: jax.Array, env: jax.Array) -> jax.Array:
            return self.scaled_value(state.params, state, batch.next_observation[time, env])

        # The next step's value is the next value, except at a time limit or the rollout's end.
        cut = jnp.asarray(batch.truncated, bool).at[-1].set(True)
        block = 2 * values.shape[1]
        next_values = ops.map_where(value_after, cut, jnp.roll(values, -1, axis=0), block)
        rewards = batch.reward * self.reward_scale
        errors = ops.td_target(rewards, self.discount, batch.terminated, next_values) - values
        advantages = ops.generalized_advantages(errors, self.discount, self.trace_decay, batch.done)
        return advantages, advantages + values

    def finish(self, state: PolicyState, batch: Transition) -> PolicyState:
        """End an update. Statistics move only now, so acting and learning used the same ones."""
        moments = state.moments and state.moments.add(flatten(batch).observation)
        return state.replace(updates=state.updates + 1, moments=moments)


def flatten(batch: PyTree) -> PyTree:
    """[time, environments, ...] as [samples, ...]."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), batch)


def standardized(values: jax.Array) -> jax.Array:
    return (values - values.mean()) / (values.std() + 1e-8)


def _read(state: PolicyState, observation: jax.Array) -> jax.Array:
    return state.moments.standardize(observation) if state.moments else observation
