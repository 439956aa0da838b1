"""Soft actor-critic, with twin critics and a learned temperature (Haarnoja et al., 2018)."""

import functools
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from espjax import ops
from espjax.agents.base import BatchKind, over_batch
from espjax.agents.neural import NeuralAgent, rate_setting
from espjax.agents.neural_q import QState
from espjax.errors import InputError
from espjax.networks import apply, statistics, torso
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition

_CRITICS = ("critic_0", "critic_1")
_LOG_STD = -10.0, 2.0


class SAC(NeuralAgent):
    """Soft actor-critic. Critics and entropies take each action as if its range were -1 to 1."""

    batches: ClassVar[tuple[BatchKind, ...]] = ("steps",)

    learning_rate: Scalar = rate_setting(3e-4)
    polyak: Scalar = setting(
        0.005,
        "τ: how far the target critics move to the online ones at each update.",
        above=0,
        high=1,
    )
    initial_temperature: Scalar = setting(
        1.0, "The first α, which weighs the entropy bonus.", above=0
    )
    target_entropy: Scalar = setting(
        -1.0, "The entropy to aim at, for each dimension of the action."
    )
    normalize_observations: bool = setting(False, "Scale observations by their running moments.")

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> QState:
        self.validate(spec)
        own_key, actor_key, *critic_keys = jax.random.split(ops.fast_key(key), 4)
        size = len(spec.action_low)
        observation, action = jnp.zeros((1, *spec.observation_shape)), jnp.zeros((1, size))
        params = torso.added({}, "actor", self.build(spec, 2 * size), actor_key, observation)
        for name, critic_key in zip(_CRITICS, critic_keys, strict=True):
            params = torso.added(params, name, self.build(spec, 1), critic_key, observation, action)
        params["log_temperature"] = jnp.log(jnp.float32(self.initial_temperature))
        params = statistics.normalizing(params, spec) if self.normalize_observations else params
        state = self.start(QState, own_key, spec, params, target_params=None)
        return self.with_params(state, params)

    def update(self, state: QState, batch: Transition) -> tuple[QState, Info]:
        """One step of the critics, the actor and α together, on transitions [batch]."""
        chex.assert_rank([batch.reward, batch.terminated], 1)
        state = self.observe(state, batch.observation)
        state, info = self.descend(state, self.loss, batch)
        if "soft_reward" in info and "q" in info:
            discounts = jnp.where(batch.terminated, 0.0, self.discount)
            bounds = state.bounds.after(info["soft_reward"], discounts, info["q"])
            state = state.replace(bounds=bounds)
        critics = {name: state.params[name] for name in _CRITICS}
        target = optax.incremental_update(critics, state.target_params, self.polyak)
        return state.replace(target_params=target, updates=state.updates + 1), info

    def loss(self, params: PyTree, state: QState, batch: Transition) -> tuple[jax.Array, Info]:
        """The sum of three losses, each of which moves only its own parameters."""
        spec, observation = state.spec, batch.observation
        target, soft_reward = self.target(state, batch)
        policy = self.distribution(params, spec, observation)
        q = self.critics(params, spec, observation, policy.to_unit(batch.action))
        critic_loss = ops.td_loss(target[:, None] - q, batch.weight)

        action, log_prob = policy.draw(jax.random.fold_in(ops.fast_key(state.key), 1))
        fixed = params | {name: jax.lax.stop_gradient(params[name]) for name in _CRITICS}
        temperature = jnp.exp(state.params["log_temperature"])
        value = self.critics(fixed, spec, observation, action).min(axis=1)
        actor_loss = jnp.mean(temperature * log_prob - value)

        entropy = -jax.lax.stop_gradient(log_prob.mean())
        excess = entropy - self.target_entropy * int(policy.free.sum())
        temperature_loss = params["log_temperature"] * excess
        return critic_loss + actor_loss + temperature_loss, {
            "loss": critic_loss,
            "actor_loss": actor_loss,
            "entropy": entropy,
            "temperature": temperature,
            "q_value": q.mean(),
            "q": q.mean(axis=1),
            "td_error": target - q.mean(axis=1),
            "soft_reward": soft_reward,
        }

    def target(self, state: QState, batch: Transition) -> tuple[jax.Array, jax.Array]:
        """r + γ (min Q'(s', a') - α log π(a'|s')) for a drawn a', and its part that is not Q'."""
        spec, observation = state.spec, batch.next_observation
        policy = self.distribution(state.params, spec, observation)
        action, log_prob = policy.draw(jax.random.fold_in(ops.fast_key(state.key), 0))
        bonus = -jnp.exp(state.params["log_temperature"]) * log_prob
        reward = ops.td_target(batch.reward, self.discount, batch.terminated, bonus)
        value = self.critics(state.params | state.target_params, spec, observation, action).min(1)
        return ops.td_target(reward, self.discount, batch.terminated, value, state.bounds), reward

    def critics(
        self, params: PyTree, spec: Spec, observation: jax.Array, action: jax.Array
    ) -> jax.Array:
        """Both critics' Q under any parameters: [batch, 2].

        Args:
            observation: [batch, *observation_shape].
            action: [batch, dimensions], between -1 and 1.
        """
        critic = self.build(spec, 1)
        return jnp.hstack([apply(critic, params, name, observation, action) for name in _CRITICS])

    def distribution(self, params: PyTree, spec: Spec, observation: jax.Array) -> ops.Squashed:
        """The policy under any parameters.

        Args:
            observation: [batch, *observation_shape].
        """
        outputs = apply(self.build(spec, 2 * len(spec.action_low)), params, "actor", observation)
        mean, log_std = jnp.split(outputs, 2, axis=-1)
        gaussian = ops.Gaussian(mean, jnp.clip(log_std, *_LOG_STD))
        return ops.Squashed(gaussian, spec.action_low, spec.action_high)

    def policy(
        self, state: QState, observation: jax.Array, mask: jax.Array | None = None
    ) -> ops.Squashed:
        """π(· | s)."""
        distribution = functools.partial(self.distribution, state.params, state.spec)
        return over_batch(lambda batch, _: distribution(batch), state.spec, observation)

    def value(self, state: QState, observation: jax.Array) -> jax.Array:
        """The lesser critic's Q of the greedy action. It counts later entropy bonuses too."""

        def estimate(batch: jax.Array, _: jax.Array | None) -> jax.Array:
            policy = self.distribution(state.params, state.spec, batch)
            action = jnp.tanh(policy.gaussian.mean) * policy.free
            return self.critics(state.params, state.spec, batch, action).min(axis=1)

        return over_batch(estimate, state.spec, observation)

    def act(
        self, state: QState, key: jax.Array, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        return self.policy(state, observation).sample(ops.fast_key(key))

    def greedy(
        self, state: QState, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        return self.policy(state, observation).mode()

    def with_params(self, state: Any, params: PyTree) -> Any:
        critics = ops.copy({name: params[name] for name in _CRITICS})
        return state.replace(params=params, target_params=critics)

    def for_acting(self, state: Any) -> Any:
        return super().for_acting(state).replace(target_params=None)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if spec.discrete:
            raise InputError(
                f"{type(self).__name__} needs continuous actions, but this environment's are "
                "discrete; use dqn, pqn or ppo."
            )
        low, high = np.array([spec.action_low, spec.action_high])
        if not ((low > -1e30) & (high < 1e30)).all():
            raise InputError(
                f"{type(self).__name__} squashes each action into a finite range, but these run "
                f"from {spec.action_low} to {spec.action_high}; bound them, or use ppo."
            )
