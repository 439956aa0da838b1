"""An ensemble of reward networks, fitted to preferences between segments of experience.

Args:
    pairs: segments with the leading axes [pairs, 2].
"""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import optax

from espjax.networks.layers import Network
from espjax.ops import preferences
from espjax.types import PyTree, Spec

_OPTIMIZER = optax.flatten(optax.adamw(3e-3, weight_decay=0.01))
_BATCH = 16  # pairs, for each member
_LAPSE = 0.1  # the share of answers that are taken to be random, as in the paper


class Segments(NamedTuple):
    """Consecutive steps. Pairs of them have the leading axes [pairs, 2]."""

    observation: jax.Array  # [..., length, *observation_shape]
    action: jax.Array  # [..., length, *action_shape]
    valid: jax.Array  # [..., length], false once the episode has ended


class RewardEnsemble(flax.struct.PyTreeNode):
    """Each member maps an observation and an action to a reward."""

    params: PyTree  # [members, ...]
    optimizer_state: PyTree  # of all members
    key: jax.Array  # fixes the weight that each member gives to each pair
    spec: Spec = flax.struct.field(pytree_node=False)
    network: Network = flax.struct.field(pytree_node=False)  # one member's layers

    @classmethod
    def create(
        cls, key: jax.Array, spec: Spec, hidden: tuple[int, ...] = (32, 32), members: int = 3
    ) -> "RewardEnsemble":
        """An untrained ensemble of `members` networks, each with these `hidden` layers."""
        network = Network(1, hidden, num_states=spec.num_states, first_state=spec.first_state)
        inputs = (
            jnp.zeros((1, *spec.observation_shape)),
            jnp.zeros((1, spec.num_actions or len(spec.action_low))),
        )
        start_key, own_key = jax.random.split(key)
        keys = jax.random.split(start_key, members)
        params = jax.vmap(lambda key: network.init(key, *inputs))(keys)
        return cls(params, _OPTIMIZER.init(params), own_key, spec, network)

    def reward(self, observation: jax.Array, action: jax.Array) -> jax.Array:
        """The mean of the members' rewards: [...].

        Args:
            observation: [..., *observation_shape].
            action: [..., *action_shape].
        """
        return jax.vmap(self._member, (0, None, None))(self.params, observation, action).mean(0)

    def logits(self, pairs: Segments) -> jax.Array:
        """Each member's log-odds that the first of a pair is better: [members, pairs]."""
        return jax.vmap(self._logits, (0, None))(self.params, pairs)

    def most_disputed(self, pairs: Segments, count: int) -> jax.Array:
        """The indices of the `count` pairs on which the members disagree most."""
        return jax.lax.top_k(preferences.preference_disagreement(self.logits(pairs)), count)[1]

    def fit(
        self,
        key: jax.Array,
        pairs: Segments,
        labels: jax.Array,
        updates: int,
        count: jax.Array | None = None,
    ) -> "RewardEnsemble":
        """The ensemble after `updates` more gradient steps.

        Args:
            labels: [pairs], the probability that the first of a pair is better.
            count: use only the first `count` pairs. By default, all.
        """
        members = len(jax.tree.leaves(self.params)[0])
        # A Bayesian bootstrap. Unlike with resampling, a pair keeps its weight as more are added.
        weights = jax.random.exponential(self.key, (members, len(labels)))

        def loss(params: PyTree, weights: jax.Array, chosen: jax.Array) -> jax.Array:
            logits = self._logits(params, jax.tree.map(lambda array: array[chosen], pairs))
            losses = preferences.preference_loss(logits, labels[chosen], _LAPSE)
            return jnp.mean(weights[chosen] * losses)

        def update(carry: tuple, chosen: jax.Array) -> tuple[tuple, None]:
            params, moments = carry
            gradients = jax.vmap(jax.grad(loss))(params, weights, chosen)
            steps, moments = _OPTIMIZER.update(gradients, moments, params)
            return (optax.apply_updates(params, steps), moments), None

        known = len(labels) if count is None else count
        batches = jax.random.randint(key, (updates, members, _BATCH), 0, known)
        (params, moments), _ = jax.lax.scan(update, (self.params, self.optimizer_state), batches)
        return self.replace(params=params, optimizer_state=moments)

    def _logits(self, params: PyTree, pairs: Segments) -> jax.Array:
        rewards = self._member(params, pairs.observation, pairs.action)
        return preferences.preference_logits(rewards, pairs.valid)

    def _member(self, params: PyTree, observation: jax.Array, action: jax.Array) -> jax.Array:
        spec = self.spec
        taken = jax.nn.one_hot(action, spec.num_actions) if spec.discrete else spec.clip(action)
        rows = observation.reshape(-1, *spec.observation_shape)
        rewards = self.network.apply(params, rows, taken.reshape(len(rows), -1))
        return jnp.reshape(rewards, taken.shape[:-1])  # type: ignore[arg-type]
