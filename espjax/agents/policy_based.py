"""An actor and a critic: what every policy-gradient agent is made of."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from espjax import ops
from espjax.agents.base import BatchKind, over_batch
from espjax.agents.neural import NeuralAgent, NeuralState, flatten
from espjax.networks import ACTIVATIONS, Network, apply, statistics, torso
from espjax.settings import setting
from espjax.types import PyTree, Scalar, Spec, Transition


class PolicyState(NeuralState):
    """The state of an agent with an actor and a critic."""

    kl_penalty: jax.Array  # [], β of the adaptive objective


class PolicyBased(NeuralAgent):
    """Separate actor and critic networks, for discrete or continuous actions.

    `update` takes transitions [time, environments]: consecutive steps of the current policy.

    A subclass gives `update`, from `begin`, `advantages`, `distribution`, `descend` and `finish`.
    """

    batches: ClassVar[tuple[BatchKind, ...]] = ("rollouts", "episodes")

    activation: str = setting(
        "tanh", "The activation function of the hidden layers.", choices=ACTIVATIONS
    )
    layer_norm: bool = setting(False, "Apply layer norm in each hidden layer.")
    max_grad_norm: Scalar | None = setting(
        0.5, "Gradients are scaled down to this global norm.", above=0, optional=True
    )
    trace_decay: Scalar = setting(
        0.95, "λ of GAE, the generalised advantage estimate.", low=0, high=1
    )
    entropy_weight: Scalar = setting(0.01, "Weight of the entropy bonus.", low=0)
    value_weight: Scalar = setting(0.5, "Weight of the critic's loss.", low=0)
    reward_scale: Scalar = setting(1.0, "Rewards are multiplied by this for learning.", above=0)
    initial_std: Scalar = setting(
        0.5,
        "A continuous action's first standard deviation, as a share of half its range.",
        above=0,
    )
    normalize_observations: bool = setting(False, "Scale observations by their running moments.")

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> PolicyState:
        self.validate(spec)
        *keys, own_key = jax.random.split(ops.fast_key(key), 3)
        params = self.init_networks(spec, *keys)
        if not spec.discrete:
            params["log_std"] = jnp.full(len(spec.action_low), jnp.log(self.initial_std), "float32")
        params = statistics.normalizing(params, spec) if self.normalize_observations else params
        params = statistics.standardizing(params, spec) if self.standardize else params
        return self.start(PolicyState, own_key, spec, params, kl_penalty=jnp.ones(()))

    def init_networks(self, spec: Spec, actor_key: jax.Array, critic_key: jax.Array) -> PyTree:
        observation, (actor, critic) = jnp.zeros((1, *spec.observation_shape)), self.networks(spec)
        params = torso.added({}, "actor", actor, actor_key, observation)
        inputs = self.critic_inputs(spec, observation)
        return torso.added(params, "critic", critic, critic_key, *inputs)

    def policy(
        self, state: PolicyState, observation: jax.Array, mask: jax.Array | None = None
    ) -> ops.Distribution:
        """π(· | s)."""
        distribution = functools.partial(self.distribution, state.params, state)
        return over_batch(distribution, state.spec, observation, mask)

    def value(self, state: PolicyState, observation: jax.Array) -> jax.Array:
        """V(s), in units of reward."""
        estimate = functools.partial(self.scaled_value, state.params, state)
        return (
            over_batch(lambda batch, _: estimate(batch), state.spec, observation)
            / self.reward_scale
        )

    def act(
        self,
        state: PolicyState,
        key: jax.Array,
        observation: jax.Array,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """A sample of the policy. A continuous one may leave the bounds: store it unclipped."""
        return self.policy(state, observation, mask).sample(ops.fast_key(key))

    def greedy(
        self, state: PolicyState, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        return state.spec.clip(self.policy(state, observation, mask).mode())

    def networks(self, spec: Spec) -> tuple[Network, Network]:
        """The actor and the critic."""
        actor = self.build(spec, spec.num_actions or len(spec.action_low), output_gain=0.01)
        return actor, self.build(spec, 1, output_gain=1.0)

    def critic_inputs(
        self, spec: Spec, observation: jax.Array, action: jax.Array | None = None
    ) -> tuple[jax.Array, ...]:
        return (observation,)

    def value_loss(self, params: PyTree, values: jax.Array, targets: jax.Array) -> jax.Array:
        """Half the squared error of each value, in the critic's running units."""
        return optax.l2_loss((values - targets) / self.value_scale(params).unit)

    def standardized(self, state: PolicyState, advantages: jax.Array) -> jax.Array:
        """Advantages with a mean of 0 and a standard deviation of 1, whatever their units."""
        return ops.standardized(advantages / self.value_scale(state.params).unit)

    def distribution(
        self, params: PyTree, state: PolicyState, observation: jax.Array, mask: jax.Array | None
    ) -> ops.Distribution:
        """The policy under any parameters.

        Args:
            observation: [batch, *observation_shape].
        """
        spec = state.spec
        outputs = apply(self.networks(spec)[0], params, "actor", observation)
        if spec.legal_actions or mask is not None:
            return ops.Categorical.masked(outputs, spec.legal(observation, mask))
        if spec.num_actions:
            return ops.Categorical(outputs)
        centre, reach = action_range(spec)
        log_std = jnp.broadcast_to(params["log_std"] + np.log(reach), outputs.shape)
        return ops.Gaussian(centre + reach * outputs, log_std)

    def scaled_value(self, params: PyTree, state: PolicyState, observation: jax.Array) -> jax.Array:
        """The critic's output under any parameters, which is V times `reward_scale`: [batch].

        Args:
            observation: [batch, *observation_shape].
        """
        outputs = apply(self.networks(state.spec)[1], params, "critic", observation)[:, 0]
        return self.value_scale(params)(outputs)

    def advantages(self, state: PolicyState, batch: Transition) -> tuple[jax.Array, jax.Array]:
        """GAE and the critic's targets, in the critic's units: each [time, environments]."""
        steps, shape = flatten(batch), batch.reward.shape
        values = self.scaled_value(state.params, state, steps.observation).reshape(shape)
        if steps.observation.ndim > 2:
            following = self._values_after_images(state, batch, values)
        else:
            following = self.scaled_value(state.params, state, steps.next_observation).reshape(
                shape
            )
        rewards, done = batch.reward * self.reward_scale, batch.done
        targets = ops.td_target(rewards, self.discount, batch.terminated, following, state.bounds)
        advantages = ops.generalized_advantages(
            targets - values, self.discount, self.trace_decay, done
        )
        return advantages, advantages + values

    def begin(self, state: Any, batch: Transition) -> Any:
        """With `standardize`, add a rollout [time, environments] to the statistics.

        That comes before the update, since the first one has no units to work in without it.
        """
        if not self.standardize:
            return state
        return self.track(state, flatten(batch.replace(reward=batch.reward * self.reward_scale)))

    def finish(self, state: Any, steps: Transition, values: jax.Array) -> Any:
        """Count an update, and move the statistics that `begin` did not.

        Args:
            steps: the rollout, as transitions [samples].
            values: [samples], the critic's outputs for them.
        """
        if not self.standardize:
            state = self.observe(state, steps.observation)
        discounts = jnp.where(steps.terminated, 0.0, self.discount)
        bounds = state.bounds.after(steps.reward * self.reward_scale, discounts, values)
        return state.replace(updates=state.updates + 1, bounds=bounds)

    def _values_after_images(
        self, state: PolicyState, batch: Transition, values: jax.Array
    ) -> jax.Array:
        """V(s'), which is the next step's value except at a time limit or the rollout's end.

        A CPU saves time by running the critic on those images alone. A GPU would have to wait for
        their count, so it runs the critic on all.
        """

        def value_after(time: jax.Array, env: jax.Array) -> jax.Array:
            return self.scaled_value(
                state.params, state, jnp.asarray(batch.next_observation)[time, env]
            )

        cut, later = jnp.asarray(batch.truncated, bool).at[-1].set(True), jnp.roll(values, -1, 0)
        every = functools.partial(self.scaled_value, state.params, state)
        return jax.lax.platform_dependent(
            cpu=lambda: ops.map_where(value_after, cut, later, 2 * values.shape[1]),
            default=lambda: every(flatten(batch).next_observation).reshape(values.shape),
        )


def action_range(spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """The centre of each dimension of the actions, and the distance from it to a bound.

    Without bounds they are 0 and 1. If the bounds are equal, any distance will do, since the
    environment gets the action clipped.
    """
    bounds = np.array([spec.action_low, spec.action_high], np.float32)
    low, high = np.where(np.abs(bounds).max(axis=0) < 1e30, bounds, [[-1.0], [1.0]])
    centre, reach = ((high + low) / 2).astype(np.float32), ((high - low) / 2).astype(np.float32)
    return centre, reach + (reach == 0)
