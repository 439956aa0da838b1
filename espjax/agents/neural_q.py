"""The base of the agents that learn Q with a network. It acts, and leaves learning to them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from espjax import ops
from espjax.agents.base import over_batch
from espjax.agents.neural import NeuralAgent, NeuralState
from espjax.agents.value_based import ValueBased
from espjax.networks import QNetwork, torso
from espjax.networks.q import legal_values
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class QState(NeuralState):
    """The state of an agent that learns Q with a network."""

    target_params: PyTree  # None between the updates of an agent that has no target network


class NeuralQ(NeuralAgent, ValueBased):
    """The base of DQN, PQN and the ESP agents. A subclass gives `init`, `update`, `q_network`."""

    huber: Scalar | None = setting(
        None, "Use the Huber loss, which counts errors beyond this linearly.", kind=float, above=0
    )
    action_input: bool = setting(False, "The Q-network reads an action and has one output.")
    dueling: bool = setting(False, "Use a dueling network: a state value plus action advantages.")
    standardize: bool = setting(False, "Scale observations, Q and GVFs by their running moments.")

    def q_network(self, spec: Spec) -> Any:
        """The network. It is called as `network(params, observation, action)` for Q."""
        raise NotImplementedError

    def build_q(self, spec: Spec, size: int, standardize: bool) -> QNetwork:
        """A network with `size` outputs for each action, as the settings say."""
        layers = functools.partial(self.build, spec)
        return QNetwork(
            spec, layers, self.discount, size, self.action_input, self.dueling, standardize
        )

    def values(
        self, params: PyTree, spec: Spec, observation: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        """Q of every action under any parameters, -inf for an illegal one: [batch, actions].

        Args:
            observation: [batch, *observation_shape].
        """
        network, mask = self.q_network(spec), spec.legal(observation, mask)
        if mask is None:
            return network(params, observation)
        return legal_values(network, params, spec, observation, mask)

    def q_values(
        self, state: QState, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        values = functools.partial(self.values, state.params, state.spec)
        return over_batch(values, state.spec, observation, mask)

    def act(
        self, state: Any, key: jax.Array, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        if self.network is not None:  # The user's module may explore by noise of its own.
            noise_key = jax.random.fold_in(ops.fast_key(key), 2**30)
            state = state.replace(params=torso.with_noise(state.params, noise_key))
        return super().act(state, key, observation, mask)

    def track(self, state: Any, batch: Transition) -> Any:
        """Add transitions [batch] to the running statistics, if the settings keep any."""
        if "statistics" not in state.params:
            return state
        spec, inputs = state.spec, batch.observation
        inputs = jax.vmap(spec.afterstate)(inputs, batch.action) if spec.afterstate else inputs
        state = super().observe(state, inputs)
        return state.replace(params=self.q_network(spec).tracking(state.params, batch))

    def watch(self, state: Any, batch: Transition, info: Info) -> Any:
        """Compare Q with the range that the rewards allow, so that `diverged` sees a blow-up.

        Args:
            info: what the loss reported. Its `q` [batch], if any, saves computing Q again.
        """
        if (q := info.get("q")) is None:
            q = self.q_network(state.spec)(state.params, batch.observation, batch.action)
        discounts = jnp.where(batch.terminated, 0.0, self.discount)
        return state.replace(bounds=state.bounds.after(batch.reward, discounts, q))

    def observe(self, state: Any, observations: jax.Array) -> Any:
        # A network that reads afterstates keeps its statistics of those, in `track`.
        return state if state.spec.afterstate else super().observe(state, observations)

    def td_errors(self, state: QState, batch: Transition) -> jax.Array:
        if not hasattr(self, "target"):
            return super().td_errors(state, batch)
        q = ops.select(self.q_values(state, batch.observation, batch.mask), batch.action)
        return self.target(state, batch) - q

    def with_noise(self, state: Any, key: jax.Array) -> Any:
        if state.target_params is not None:
            key, target_key = jax.random.split(key)
            state = state.replace(target_params=torso.with_noise(state.target_params, target_key))
        return super().with_noise(state, key)

    def with_params(self, state: Any, params: PyTree) -> Any:
        target = None if state.target_params is None else ops.copy(params)
        return state.replace(params=params, target_params=target)

    def for_acting(self, state: Any) -> Any:
        return super().for_acting(state).replace(target_params=None)
