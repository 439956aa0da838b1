"""The ESP model (Lin, Lam and Fern, 2021), which each ESP agent trains in its own way."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from espjax import ops
from espjax.agents.base import over_batch
from espjax.agents.neural import Optimizer, optimizer_setting, rate_setting
from espjax.agents.neural_q import NeuralQ, QState
from espjax.errors import InputError
from espjax.networks import ESPNetwork
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class ESPState(QState):
    """The state of an ESP agent."""

    gvf_bounds: ops.Bounds | None  # the range that the features so far allow the GVFs


class ESP(NeuralQ):
    """Q(s, a) = C(Q_F(s, a)). `hidden`, `layer_norm` and `learning_rate` are for the GVFs, Q_F.

    Whatever the settings, the policy is the combiner's choice among the GVFs, and the Q loss never
    reaches them. These settings extend the paper's model:

    - `fit_weights` makes Q = w · GVFs + b + the combiner's network, and fits w to single rewards,
      which tell weights apart that Q-values cannot. Only a feature with a linear head and the
      reward's discount gets a w.
    - `center_gvfs` helps on an endless task, where a GVF's level dwarfs its differences.
    - `gvf_epsilon`, `target_epsilon` and `baseline_hidden` have their reasons in `next_gvfs`,
      `next_value` and `prediction`.

    A feature's declared `weight` is its w, and Q is monotone in one with a `sign`, by construction.
    """

    uses_features: ClassVar[bool] = True
    explains: ClassVar[bool] = True

    gvf_discount: Scalar = setting(
        0.99, "The discount of GVFs, for features without one of their own.", low=0, high=1
    )
    gvf_epsilon: float = setting(
        0.0,
        "The GVFs describe the policy that acts at random with this chance.",
        static=True,
        low=0,
        high=1,
    )
    center_gvfs: bool = setting(False, "With agent.standardize, learn each GVF around its mean.")
    fit_weights: bool = setting(
        False,
        "Fit the features' weights to single rewards; the combiner's network learns the rest.",
    )
    combiner: str = setting(
        "relu",
        "How GVFs become Q: by a ReLU network, a linear layer or a plain sum.",
        choices=("relu", "linear", "identity"),
    )
    combiner_hidden: tuple[int, ...] = setting(
        (32,), "Sizes of a ReLU combiner's hidden layers.", low=1
    )
    combiner_optimizer: Optimizer = optimizer_setting("The combiner's optimiser.")
    combiner_learning_rate: Scalar | None = rate_setting(
        None, "The combiner's learning rate, if it differs from agent.learning_rate."
    )
    baseline_hidden: tuple[int, ...] = setting(
        (), "Hidden layers of a state-value baseline, which helps the combiner rank actions.", low=1
    )
    level_weight: Scalar = setting(
        0.01,
        "With agent.baseline_hidden, the weight of Q's level beside its gaps in the loss.",
        low=0,
    )
    target_epsilon: Scalar | None = setting(
        None,
        "The Q target assumes a random next action with this chance; none uses agent.gvf_epsilon.",
        kind=float,
        low=0,
        high=1,
    )

    def q_network(self, spec: Spec) -> ESPNetwork:
        return ESPNetwork(
            self.build_q(spec, len(spec.features), standardize=False),
            self.gvf_discounts(spec),
            {"relu": self.combiner_hidden, "linear": (), "identity": None}[self.combiner],
            self.fit_weights,
            self.standardize,
            self.center_gvfs,
            () if spec.afterstate else self.baseline_hidden,  # It needs the Q of every action.
            limited=self.explains and self.standardize,
        )

    def gvf_discounts(self, spec: Spec, steps: Transition | None = None) -> jax.Array:
        """The discount of each feature: [features].

        Args:
            steps: with transitions [...], their own decay counts too: [..., features].
        """
        return spec.gvf_discounts(self.gvf_discount, steps)

    def gvfs(
        self, state: ESPState, observation: jax.Array, action: jax.Array | None = None
    ) -> jax.Array:
        """The GVFs of every action [..., actions, features], or of one [..., features]."""
        taken = None if action is None else jnp.reshape(action, -1)
        gvfs = functools.partial(self.q_network(state.spec).gvfs, state.params)
        return over_batch(lambda batch, _: gvfs(batch, taken), state.spec, observation)

    def combiner_layers(self, state: ESPState) -> list[tuple[jax.Array, jax.Array]]:
        """The combiner as [(weights, bias), ...] with ReLU between, from GVFs to Q."""
        return self.q_network(state.spec).layers(state.params)

    def gvf_loss(
        self, params: PyTree, spec: Spec, errors: jax.Array, weight: jax.Array | None
    ) -> jax.Array:
        """The mean of ½ errors², for errors in the GVFs [batch, features].

        With `standardize`, each error is in its own units. The error that they make in Q then
        counts once more, or many features that weigh nothing would crowd out the few that decide.
        """
        network = self.q_network(spec)
        loss = ops.td_loss(errors / network.units(params).gvfs.unit, weight, self.huber)
        if self.standardize and network.has_sum:
            in_q = network.weighted_sum(params, errors) / self.value_scale(params).unit
            loss += ops.td_loss(in_q, weight, self.huber)
        return loss

    def next_gvfs(self, state: ESPState, batch: Transition, action: jax.Array) -> jax.Array:
        """Q'_F(s', a'), of the target network: [batch, features].

        With `gvf_epsilon` they are those of an ε-greedy policy, which vary more smoothly.
        """
        network, observation = self.q_network(state.spec), batch.next_observation
        gvfs = network.gvfs(state.target_params, observation, action)
        if not self.gvf_epsilon:
            return gvfs
        legal = state.spec.legal(observation, batch.next_mask)
        every = network.gvfs(state.target_params, observation)
        mean = every.mean(axis=1, where=None if legal is None else legal[..., None])
        return ops.soft_value(gvfs, mean, self.gvf_epsilon)

    def next_value(self, state: ESPState, batch: Transition, action: jax.Array) -> jax.Array:
        """Q'(s', a'), of the target networks: [batch].

        With `target_epsilon` it allows for a random next action. Where all safe actions would tie,
        the safest then wins, and not the one that noise favours.
        """
        params, network = state.target_params, self.q_network(state.spec)
        value = network(params, batch.next_observation, action)
        if not (self.gvf_epsilon or self.target_epsilon is not None or network.baseline_hidden):
            return value
        values = self.values(params, state.spec, batch.next_observation, batch.next_mask)
        mean = values.mean(axis=-1, where=values != -jnp.inf)
        value = ops.soft_value(value, mean, self.q_epsilon)
        if network.baseline_hidden:
            value += network.baseline(params, batch.next_observation) - mean
        return value

    @property
    def q_epsilon(self) -> Scalar:
        """The chance of a random action in the policy that Q describes."""
        return self.gvf_epsilon if self.target_epsilon is None else self.target_epsilon

    def prediction(self, params: PyTree, spec: Spec, batch: Transition) -> tuple[jax.Array, Scalar]:
        """Q(s, a) as the Q loss sees it [batch], and a further loss.

        GVFs differ far more between states than between actions, so a combiner that is fitted to
        Q's level ranks actions badly. With `baseline_hidden`, Q is V(s) + C(s, a) - mean C(s, ·)
        here, and the further loss only keeps the mean of C near V.
        """
        network = self.q_network(spec)
        if not network.baseline_hidden:
            return network(params, batch.observation, batch.action), 0.0
        values = self.values(params, spec, batch.observation, batch.mask)
        mean = values.mean(axis=-1, where=values != -jnp.inf)
        level = network.baseline(params, batch.observation)
        drift = (mean - jax.lax.stop_gradient(level)) / self.value_scale(params).unit
        level_loss = self.level_weight * ops.td_loss(drift, batch.weight, self.huber)
        return ops.select(values, batch.action) - mean + level, level_loss

    def start(self, kind: Any, key: jax.Array, spec: Spec, params: PyTree, **more: PyTree) -> Any:
        bounds = ops.Bounds.unset((len(spec.features),), self.bound_values)
        more = {"gvf_bounds": bounds if self.explains else None, **more}
        return super().start(kind, key, spec, params, **more)

    def track_rewards(self, state: Any, batch: Transition) -> Any:
        features_of(batch)  # This is the first use of a batch, so a lack of features shows here.
        if not (self.standardize or self.fit_weights):
            return state
        return state.replace(params=self.q_network(state.spec).tracking(state.params, batch))

    def watch(self, state: Any, batch: Transition, info: Info) -> Any:
        state = super().watch(state, batch, info)
        if state.gvf_bounds is None:
            return state
        gvfs = info["gvfs"] if "gvfs" in info else self.gvfs(state, batch.observation, batch.action)
        discounts = jnp.where(batch.terminated[:, None], 0.0, self.gvf_discounts(state.spec, batch))
        return state.replace(gvf_bounds=state.gvf_bounds.after(batch.features, discounts, gvfs))

    def transformation(
        self, optimizer: Optimizer, rate: Any, fraction: Scalar = 1.0
    ) -> optax.GradientTransformation:
        """One for each network, so that not even clipping lets the Q loss reach the GVFs."""
        own_rate = rate if self.combiner_learning_rate is None else self.combiner_learning_rate
        parts = {
            "predictor": super().transformation(optimizer, rate, fraction),
            "combiner": super().transformation(self.combiner_optimizer, own_rate, fraction),
        }
        if self.combiner == "identity":  # it has no parameters
            parts["combiner"] = optax.set_to_zero()
        if self.baseline_hidden:
            parts["baseline"] = parts["predictor"]
        return optax.partition(parts, lambda weights: {name: name for name in weights})  # type: ignore[arg-type]

    def for_acting(self, state: Any) -> Any:
        return super().for_acting(state).replace(gvf_bounds=None)

    def diverged(self, state: Any) -> jax.Array:
        return super().diverged(state) | (state.gvf_bounds is not None and state.gvf_bounds.broken)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_features(self, spec)
        if spec.afterstate is not None and self.gvf_epsilon > 0:
            raise InputError(
                f"agent.gvf_epsilon={self.gvf_epsilon} needs the GVFs of every action, and this "
                "task scores afterstates one by one; set it to 0."
            )
        summed = self.combiner == "identity" and not self.fit_weights
        for feature in (f for f in spec.features if summed and f.sign < 0 and f.weight is None):
            raise InputError(
                f"agent.combiner=identity adds {feature.name!r} with a weight of 1, against its "
                "sign; declare its weight, or set agent.fit_weights=true."
            )


def features_of(batch: Transition) -> jax.Array:
    if batch.features is None:
        raise InputError("An ESP agent learns from Transition.features, which this batch lacks.")
    return jnp.asarray(batch.features)


def check_features(agent: object, spec: Spec) -> None:
    if not spec.features:
        raise InputError(f"{type(agent).__name__} needs features; set env.features or Spec's.")
