"""Deep Q-learning with a target network (Mnih et al., 2015)."""

import functools
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import optax

from espjax import ops
from espjax.agents.base import AgentState, Layout, State, legal, over_batch, weighted_mean
from espjax.agents.neural import NeuralAgent
from espjax.agents.scales import Scales
from espjax.agents.value_based import ValueBased
from espjax.networks import Predictor
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class QState(AgentState):
    target_params: PyTree


class DQN(ValueBased, NeuralAgent):
    """Q(s, a) = combine(predict(s, a)). Here the prediction is Q itself.

    A variant overrides one of `next_action`, `target` and `loss`.
    """

    batches: ClassVar[tuple[Layout, ...]] = ("steps",)
    n_step: ClassVar[bool] = True

    target_period: int = setting(100, "Updates between moves of the target network.", low=1)
    polyak: Scalar = setting(
        1.0, "How far the target moves towards the online network; 1 copies.", above=0, high=1
    )
    double_q: bool = setting(False, "The online network chooses the next action.")
    huber: Scalar | None = setting(
        None, "Errors beyond this count linearly, not squared.", kind=float, above=0
    )
    action_input: bool = setting(False, "The action is an input, not one of the outputs.")
    dueling: bool = setting(False, "Split the outputs into a state part and action differences.")
    standardize: bool = setting(False, "Scale vector observations, Q and GVFs by running moments.")

    def init(self, key: jax.Array, spec: Spec) -> QState:
        self.validate(spec)
        params = self.init_params(key, spec)
        if self.standardize:  # among the parameters, so that the target network has its own
            params["scales"] = Scales.empty(spec, len(spec.features) * self.uses_features)
        target = jax.tree.map(jnp.copy, params)  # its own buffers, so that both can be donated
        return QState.start(spec, params, self.transformation().init(params), target_params=target)

    def q_values(
        self, state: QState, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        values = functools.partial(self.values, state.params, state.spec)
        return over_batch(values, state.spec, observation, mask)

    def update(self, state: QState, batch: Transition) -> tuple[QState, Info]:
        """One gradient step on transitions [batch]. `info["td_error"]` is per transition."""
        chex.assert_rank([batch.action, batch.reward, batch.terminated], 1)
        if self.standardize:
            scales = state.params["scales"].add(batch)
            state = state.replace(params=state.params | {"scales": scales})
        gradients, info = jax.grad(self.loss, has_aux=True)(state.params, state, batch)
        state = self.descend(state, gradients)
        return self.follow(state.replace(updates=state.updates + 1)), info

    def follow(self, state: QState) -> QState:
        target = jax.lax.cond(
            state.updates % self.target_period == 0,
            lambda: optax.incremental_update(state.params, state.target_params, self.polyak),
            lambda: state.target_params,
        )
        return state.replace(target_params=target)

    @property
    def holds_target(self) -> bool:
        return type(self).update.__module__.startswith("espjax.")

    def with_params(self, state: State, params: PyTree) -> State:
        return state.replace(params=params, target_params=jax.tree.map(jnp.copy, params))

    def for_acting(self, state: State) -> State:
        return state.replace(optimizer_state=None, target_params=None)

    def td_errors(self, state: QState, batch: Transition) -> jax.Array:
        q = ops.select(self.q_values(state, batch.observation, batch.mask), batch.action)
        return self.target(state, batch) - q

    def loss(self, params: PyTree, state: QState, batch: Transition) -> tuple[jax.Array, Info]:
        prediction = self.predict(params, state.spec, batch.observation, batch.action)
        return self.q_loss(self.combine(params, state.spec, prediction), state, batch)

    def q_loss(self, q: jax.Array, state: QState, batch: Transition) -> tuple[jax.Array, Info]:
        target = functools.partial(self.target, state)
        error = ops.n_step_target(batch, target, lambda step: (step.reward, self.discount)) - q
        loss = weighted_mean(self.penalty(error), batch.weight)
        return loss, {"loss": loss, "q_value": q.mean(), "td_error": error}

    def penalty(self, error: jax.Array) -> jax.Array:
        if self.huber is None:
            return optax.l2_loss(error)
        return optax.huber_loss(error, delta=self.huber)

    def target(self, state: QState, batch: Transition) -> jax.Array:
        """r + γ Q'(s', a'): [batch]."""
        value = self.combine(state.target_params, state.spec, self.next_prediction(state, batch))
        return ops.td_target(batch.reward, self.discount, batch.terminated, value)

    def next_prediction(self, state: QState, batch: Transition) -> jax.Array:
        action = self.next_action(state, batch)
        return self.predict(state.target_params, state.spec, batch.next_observation, action)

    def next_action(self, state: QState, batch: Transition) -> jax.Array:
        params = state.params if self.double_q else state.target_params
        mask = legal(state.spec, batch.next_observation, batch.next_mask)
        return ops.best(self.values(params, state.spec, batch.next_observation, mask))

    def predictor(self, spec: Spec, size: int = 1) -> Predictor:
        build = functools.partial(self.build, spec)
        return Predictor(spec, size, build, self.action_input, self.dueling)

    def init_params(self, key: jax.Array, spec: Spec) -> PyTree:
        return {"predictor": self.predictor(spec).init(key)}

    def predict(
        self, params: PyTree, spec: Spec, observation: jax.Array, action: jax.Array
    ) -> jax.Array:
        """The network's output for one action of each observation: [batch, size]."""
        return self.predictor(spec).taken(
            params["predictor"], self.inputs(params, observation), action
        )

    def combine(self, params: PyTree, spec: Spec, prediction: jax.Array) -> jax.Array:
        """Q from the network's output: [..., size] to [...]."""
        return prediction[..., 0] * self.q_scale(params)

    def values(
        self, params: PyTree, spec: Spec, observation: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        """Q of every action under any parameters: [batch, actions]."""
        combine = functools.partial(self.combine, params, spec)
        inputs = self.inputs(params, observation)
        return self.predictor(spec).scores(params["predictor"], inputs, mask, combine)

    def inputs(self, params: PyTree, observation: jax.Array) -> jax.Array:
        return params["scales"].inputs(observation) if self.standardize else observation

    def q_scale(self, params: PyTree) -> Scalar:
        return params["scales"].of_values(self.discount) if self.standardize else 1.0

    def transformation(self, rate_fraction: Scalar = 1.0) -> optax.GradientTransformation:
        parts = self.optimizers(rate_fraction)
        if self.standardize:
            parts["scales"] = optax.set_to_zero()
        return optax.partition(parts, {name: name for name in parts})

    def optimizers(self, rate_fraction: Scalar) -> dict[str, optax.GradientTransformation]:
        """One for each entry of `init_params`."""
        return {"predictor": super().transformation(rate_fraction)}
