"""ESP-DQN (Lin, Lam and Fern, 2021): Q(s, a) = C(Q_F(s, a)).

Q_F predicts the discounted sums of named features, the GVFs. The combiner C turns them into Q.
"""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from espjax import ops
from espjax.agents.base import legal, over_batch, weighted_mean
from espjax.agents.dqn import DQN, QState
from espjax.agents.neural import OPTIMIZERS, Optimizer
from espjax.errors import InputError
from espjax.networks import MLP, Network, Predictor, forward
from espjax.networks.heads import apply_heads
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class ESPDQN(DQN):
    """By default, Algorithm 1 of the paper. `hidden` and `learning_rate` are the GVF network's.

    docs/audit.md says what `standardize`, `baseline_hidden` and `target_epsilon` are for.
    """

    uses_features: ClassVar[bool] = True
    explains: ClassVar[bool] = True
    gvf_epsilon: ClassVar[float] = 0.0

    gvf_discount: Scalar = setting(0.99, "Discount of features without their own.", low=0, high=1)
    combiner: str = setting(
        "relu", "The form of the combiner.", choices=("relu", "linear", "identity")
    )
    combiner_hidden: tuple[int, ...] = setting((32,), "Hidden layers of a ReLU combiner.", low=1)
    combiner_optimizer: Optimizer = setting(
        "adam", "The combiner's optimiser.", kind=object, choices=OPTIMIZERS
    )
    combiner_learning_rate: Scalar | None = setting(
        None, "The combiner's step size, if not `learning_rate`.", kind=float, low=0
    )
    baseline_hidden: tuple[int, ...] = setting(
        (), "Hidden layers of a state value, which lets the combiner fit action gaps first.", low=1
    )
    level_weight: Scalar = setting(
        0.01, "With a baseline, how much the level of Q counts beside its gaps.", low=0
    )
    target_epsilon: Scalar | None = setting(
        None, "The Q target allows for this chance of a random action.", kind=float, low=0, high=1
    )

    def gvfs(
        self, state: QState, observation: jax.Array, action: jax.Array | None = None
    ) -> jax.Array:
        """The GVFs of every action [..., actions, features], or of one [..., features]."""
        params, spec = state.params, state.spec

        def predict(batch: jax.Array, _: jax.Array | None) -> jax.Array:
            if action is None:
                return self.predictor(spec).every(params["predictor"], self.inputs(params, batch))
            return self.predict(params, spec, batch, jnp.reshape(action, -1))

        return self._gvfs(params, spec, over_batch(predict, spec, observation))

    def combiner_layers(self, state: QState) -> list[tuple[jax.Array, jax.Array]]:
        """The combiner as [(weights, bias), ...] with ReLU between, from GVFs to Q."""
        if self.combiner == "identity":
            return [(jnp.ones((len(state.spec.features), 1)), jnp.zeros(1))]
        params = state.params["combiner"]
        named = (params[f"layer_{index}"] for index in range(len(params)))
        layers = [(layer["kernel"], layer["bias"]) for layer in named]
        layers[0] = (layers[0][0].T / self._gvf_scale(state.params, state.spec)).T, layers[0][1]
        layers[-1] = jax.tree.map(lambda array: array * self.q_scale(state.params), layers[-1])
        return layers

    def gvf_discounts(self, spec: Spec) -> jax.Array:
        """The discount of each feature: [features]."""
        own = [feature.discount for feature in spec.features]
        return jnp.stack([jnp.float32(self.gvf_discount if d is None else d) for d in own])

    def update(self, state: QState, batch: Transition) -> tuple[QState, Info]:
        if batch.features is None:
            raise InputError("ESP-DQN learns from Transition.features, which this batch lacks.")
        return super().update(state, batch)

    def loss(self, params: PyTree, state: QState, batch: Transition) -> tuple[jax.Array, Info]:
        # The GVFs must mean what their names say, so the Q loss may not bend them.
        fixed = params | {"predictor": jax.lax.stop_gradient(params["predictor"])}
        q_loss, info = self.value_loss(fixed, state, batch)
        spec = state.spec
        gvfs = self._gvfs(params, spec, self.predict(params, spec, batch.observation, batch.action))
        one_step, discounts = functools.partial(self.gvf_target, state), self.gvf_discounts(spec)
        target = ops.n_step_target(batch, one_step, lambda step: step.feature_signal(discounts))
        errors = (target - gvfs) / self._gvf_scale(params, spec)
        gvf_loss = weighted_mean(self.penalty(errors).mean(axis=-1), batch.weight)
        return q_loss + gvf_loss, info | {"gvf_loss": gvf_loss}

    def value_loss(
        self, params: PyTree, state: QState, batch: Transition
    ) -> tuple[jax.Array, Info]:
        """DQN's loss. With a baseline, a weak second term keeps the combiner near its level."""
        if not self.baseline_hidden:
            return super().loss(params, state, batch)
        values, centre = self._values(params, state.spec, batch.observation, batch.mask)
        excess = centre - self._baseline(params, state.spec, batch.observation)
        loss, info = self.q_loss(ops.select(values, batch.action) - excess, state, batch)
        drift = centre - jax.lax.stop_gradient(centre - excess)
        return loss + self.level_weight * weighted_mean(self.penalty(drift), batch.weight), info

    def target(self, state: QState, batch: Transition) -> jax.Array:
        if self.target_epsilon is None and not self.baseline_hidden:
            return super().target(state, batch)
        params, spec, observation = state.target_params, state.spec, batch.next_observation
        values, centre = self._values(params, spec, observation, batch.next_mask)
        gap = ops.select(values, self.next_action(state, batch)) - centre
        if self.target_epsilon is not None:
            gap *= 1 - self.target_epsilon
        level = self._baseline(params, spec, observation) if self.baseline_hidden else centre
        return ops.td_target(batch.reward, self.discount, batch.terminated, level + gap)

    def gvf_target(self, state: QState, batch: Transition) -> jax.Array:
        """F + γ Q'_F(s', a'), with the a' of the Q target: [batch, features]."""
        next_gvfs = self._gvfs(state.target_params, state.spec, self.next_prediction(state, batch))
        features, discounts = batch.feature_signal(self.gvf_discounts(state.spec))
        return ops.gvf_target(features, discounts, batch.terminated, next_gvfs)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if not spec.features:
            raise InputError(f"{type(self).__name__} needs features; set env.features or Spec's.")
        if self.baseline_hidden and spec.afterstate is not None:
            raise InputError(
                f"agent.baseline_hidden={self.baseline_hidden} needs a gradient through every "
                "action, and this task scores afterstates one by one; set it to []."
            )

    def predictor(self, spec: Spec, size: int = 1) -> Predictor:
        return super().predictor(spec, len(spec.features))

    def init_params(self, key: jax.Array, spec: Spec) -> PyTree:
        predictor_key, combiner_key, baseline_key = jax.random.split(key, 3)
        params = super().init_params(predictor_key, spec) | {"combiner": {}}
        if self.combiner != "identity":
            gvfs = jnp.zeros(len(spec.features))
            params["combiner"] = self._combiner.init(combiner_key, gvfs)["params"]
        if self.baseline_hidden:
            observation = jnp.zeros((1, *spec.observation_shape))
            params["baseline"] = self._state_value(spec).init(baseline_key, observation)["params"]
        return params

    def combine(self, params: PyTree, spec: Spec, prediction: jax.Array) -> jax.Array:
        if self.combiner == "identity":  # with several features, their sum
            return self._gvfs(params, spec, prediction).sum(axis=-1)
        q = forward(self._combiner, params["combiner"], apply_heads(spec, prediction))
        return q[..., 0] * self.q_scale(params)

    def optimizers(self, rate_fraction: Scalar) -> dict[str, optax.GradientTransformation]:
        # Apart, so that not even gradient clipping lets the Q loss reach the GVF network.
        rate = self.combiner_learning_rate
        rate = self.learning_rate if rate is None else rate
        parts = super().optimizers(rate_fraction)
        parts["combiner"] = self.clipped(self.combiner_optimizer, rate * rate_fraction)
        if self.combiner == "identity":  # it has no parameters
            parts["combiner"] = optax.set_to_zero()
        return parts | ({"baseline": parts["predictor"]} if self.baseline_hidden else {})

    def _gvfs(self, params: PyTree, spec: Spec, prediction: jax.Array) -> jax.Array:
        return apply_heads(spec, prediction) * self._gvf_scale(params, spec)

    def _gvf_scale(self, params: PyTree, spec: Spec) -> Scalar:
        return params["scales"].of_gvfs(spec, self.gvf_discounts(spec)) if self.standardize else 1.0

    def _values(
        self, params: PyTree, spec: Spec, observation: jax.Array, mask: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Q of every action [batch, actions], and its mean over the legal ones [batch]."""
        mask = legal(spec, observation, mask)
        values = self.values(params, spec, observation, mask)
        return values, values.mean(axis=-1, where=mask)

    def _baseline(self, params: PyTree, spec: Spec, observation: jax.Array) -> jax.Array:
        network, inputs = self._state_value(spec), self.inputs(params, observation)
        return forward(network, params["baseline"], inputs)[:, 0] * self.q_scale(params)

    def _state_value(self, spec: Spec) -> Network:
        return Network(1, tuple(self.baseline_hidden), num_states=spec.num_states)

    @property
    def _combiner(self) -> MLP:
        return MLP(tuple(self.combiner_hidden) if self.combiner == "relu" else (), 1)


class DQNFull(ESPDQN):
    """The paper's baseline: the ESP network, trained end to end on the Q loss alone."""

    explains: ClassVar[bool] = False

    def loss(self, params: PyTree, state: QState, batch: Transition) -> tuple[jax.Array, Info]:
        return self.value_loss(params, state, batch)
