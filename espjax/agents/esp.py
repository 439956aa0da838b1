"""ESP-DQN (Lin, Lam and Fern, 2021): Q(s, a) = C(Q_F(s, a)).

Q_F predicts the discounted sums of named features, the GVFs. The combiner C turns them into Q.
"""

import functools
import operator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from espjax import ops
from espjax._jax.bit_width import in_32_bits
from espjax.agents.base import Agent, over_batch
from espjax.agents.neural import DeepQ, NeuralQ, Optimizer, QState, optimizer_setting, rate_setting
from espjax.errors import InputError
from espjax.networks import ESPNetwork, QNetwork
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition

NO_FEATURES = "An ESP agent learns from Transition.features, which this batch lacks."


class PredictsFeatures(Agent):
    """An agent that learns GVFs."""

    uses_features: ClassVar[bool] = True
    explains: ClassVar[bool] = True

    gvf_discount: Scalar = setting(
        0.99, "The discount of GVFs, for features without one of their own.", low=0, high=1
    )

    def gvf_discounts(self, spec: Spec, steps: Transition | None = None) -> jax.Array:
        """The discount of each feature: [features].

        Args:
            steps: with transitions [...], their own decay counts too: [..., features].
        """
        own = np.array(list(map(operator.attrgetter("discount"), spec.features)), np.float32)
        discounts = jnp.where(np.isnan(own), jnp.float32(self.gvf_discount), np.nan_to_num(own))
        factors = None if steps is None else steps.feature_discounts
        return discounts if factors is None else discounts * factors

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if not spec.features:
            raise InputError(f"{type(self).__name__} needs features; set env.features or Spec's.")


class ESPState(QState):
    gvf_bounds: ops.Bounds | None


class ESP(NeuralQ, PredictsFeatures):
    """The ESP model and its losses. `hidden`, `layer_norm` and `learning_rate` are for the GVFs.

    The defaults are the paper's Algorithm 1. Whatever the settings, the policy is the combiner's
    choice among the GVFs, and the Q loss never reaches them. The other settings have these reasons:

    - `fit_weights`: Q is then w · GVFs + b + the combiner's network. Single rewards tell weights
      apart that Q-values cannot. Only a feature with a linear head and the reward's discount gets a
      w. Where every step costs the same until a rare goal, it takes away the optimism of a Q that
      starts at zero, and some seeds may never find the goal.
    - `center_gvfs`: on an endless task, a GVF's level dwarfs its differences between states.
    - `settle_fraction`: between two actions of nearly one value the greedy choice flickers, and
      GVFs learn a mixture of policies.
    - `baseline_hidden`: GVFs differ far more between states than between actions, so a combiner
      that is fitted to levels ranks actions badly. This fits V(s) + C(s, a) - mean C(s, ·) instead.
      Then trust the gaps of `q_values` more than their level.
    - `target_epsilon`: where all safe actions tie, noise would otherwise decide between them.

    A feature's declared `weight` is its w, and Q is monotone in one with a `sign`, by construction.
    """

    gvf_epsilon: float = setting(
        0.0,
        "The GVFs describe the policy that acts at random with this chance.",
        static=True,
        low=0,
        high=1,
    )
    center_gvfs: bool = setting(False, "With agent.standardize, learn each GVF around its mean.")
    settle_fraction: Scalar | None = setting(
        None,
        "For this last share of the learning rate's fall, GVFs learn while Q is held still.",
        kind=float,
        above=0,
        high=0.4,
    )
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

    def loss(self, params: PyTree, state: ESPState, batch: Transition) -> tuple[jax.Array, Info]:
        """Algorithm 1: the GVFs move towards their target, and the combiner alone towards Q's."""
        network = self.q_network(state.spec)
        gvfs = network.gvfs(params, batch.observation, batch.action)
        if (target := batch.gvf_returns) is None:
            target = self.gvf_target(state, batch.ahead[-1].step if batch.ahead else batch)
        if batch.ahead:
            steps, goes_on = batch.path()
            discounts = self.gvf_discounts(state.spec, steps)
            target = ops.n_step_return(jnp.asarray(steps.features), discounts, goes_on, target)
        units = network.units(params)
        gvf_loss = ops.td_loss((target - gvfs) / units.spread, batch.weight, self.huber)

        # The GVFs must mean what their names say, so the Q loss may not bend them.
        fixed = params | {"predictor": jax.lax.stop_gradient(params["predictor"])}
        # Nor is the combiner to blame for the part of the TD error that theirs accounts for.
        excused = jnp.sum(units.weights * jax.lax.stop_gradient(target - gvfs), axis=-1)
        q_loss, info = self.q_loss(fixed, state, batch, excused if network.has_sum else 0.0)
        return gvf_loss + q_loss, info | {"gvf_loss": gvf_loss, "gvfs": gvfs}

    def gvf_target(self, state: ESPState, batch: Transition) -> jax.Array:
        """F + γ Q'_F(s', a'), with the a' of the Q target: [batch, features]."""
        spec, params, observation = state.spec, state.target_params, batch.next_observation
        network = self.q_network(spec)
        gvfs = network.gvfs(params, observation, self.next_action(state, batch))
        if self.gvf_epsilon:
            legal = spec.legal(observation, batch.next_mask)
            legal = None if legal is None else legal[..., None]
            mean = network.gvfs(params, observation).mean(axis=1, where=legal)
            gvfs = ops.soft_value(gvfs, mean, self.gvf_epsilon)
        features, discounts = jnp.asarray(batch.features), self.gvf_discounts(spec, batch)
        return ops.gvf_target(features, discounts, batch.terminated, gvfs, state.gvf_bounds)

    def q_loss(
        self, params: PyTree, state: ESPState, batch: Transition, excused: Scalar = 0.0
    ) -> tuple[jax.Array, Info]:
        """DQN's loss. With a baseline, a weak second term keeps the combiner near its level.

        Args:
            excused: [batch], the part of the TD error that the GVFs' own errors account for.
        """
        if (target := batch.returns) is None:
            target = self.target(state, batch.ahead[-1].step if batch.ahead else batch)
        if batch.ahead:
            steps, goes_on = batch.path()
            target = ops.n_step_return(steps.reward, self.discount, goes_on, target)
        network, level_loss = self.q_network(state.spec), jnp.zeros(())
        if self.baseline_hidden:
            values = self.values(params, state.spec, batch.observation, batch.mask)
            mean = values.mean(axis=-1, where=values != -jnp.inf)
            level = network.baseline(params, batch.observation)
            q = ops.select(values, batch.action) - mean + level
            drift = mean - jax.lax.stop_gradient(level)
            level_loss = self.level_weight * ops.td_loss(drift, batch.weight, self.huber)
        else:
            q = network(params, batch.observation, batch.action)
        loss = ops.td_loss(target - q - excused, batch.weight, self.huber)
        info = {"loss": loss, "q_value": q.mean(), "q": q, "td_error": target - q}
        return loss + level_loss, info

    def target(self, state: ESPState, batch: Transition) -> jax.Array:
        """r + β C'(Q'_F(s', a')): [batch]."""
        spec, params, observation = state.spec, state.target_params, batch.next_observation
        network, action = self.q_network(spec), self.next_action(state, batch)
        value = network(params, observation, action)
        if self.gvf_epsilon or self.target_epsilon is not None or self.baseline_hidden:
            values = self.values(params, spec, observation, batch.next_mask)
            mean = values.mean(axis=-1, where=values != -jnp.inf)
            epsilon = self.gvf_epsilon if self.target_epsilon is None else self.target_epsilon
            value = ops.soft_value(value, mean, epsilon)
            if self.baseline_hidden:
                value += network.baseline(params, observation) - mean
        return ops.td_target(batch.reward, self.discount, batch.terminated, value, state.bounds)

    def q_network(self, spec: Spec) -> ESPNetwork:
        layers = functools.partial(self.build, spec)
        shape = len(spec.features), self.action_input, self.dueling
        return ESPNetwork(
            QNetwork(spec, layers, self.discount, *shape),
            self.gvf_discounts(spec),
            {"relu": self.combiner_hidden, "linear": (), "identity": None}[self.combiner],
            self.fit_weights,
            self.standardize,
            self.center_gvfs,
            self.baseline_hidden,
        )

    @in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> ESPState:
        bounds = ops.Bounds.unset((len(spec.features),), self.bound_values)
        bounded = self.explains and not self.overrides("loss", "gvf_target")
        return ESPState(**vars(super().init(key, spec)), gvf_bounds=bounds if bounded else None)

    def update(self, state: ESPState, batch: Transition) -> tuple[ESPState, Info]:
        if batch.features is None:
            raise InputError(NO_FEATURES)
        before, (state, info) = state.params, super().update(state, batch)
        if self.settle_fraction is not None:
            left = self.rate_fraction(state) / self.settle_fraction
            state = state.replace(
                params=self.q_network(state.spec).settled(before, state.params, left)
            )
        if state.gvf_bounds is None:
            return state, info
        discounts = jnp.where(batch.terminated[:, None], 0.0, self.gvf_discounts(state.spec, batch))
        bounds = state.gvf_bounds.after(batch.features, discounts, info["gvfs"])
        return state.replace(gvf_bounds=bounds), info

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

    def transformation(
        self, optimizer: Optimizer, rate: Any, fraction: Scalar = 1.0
    ) -> optax.GradientTransformation:
        """One for each network, so that not even clipping lets the Q loss reach the GVFs."""
        if (last := self.settle_fraction) is not None:  # it falls to zero twice
            fraction = jnp.where(fraction > last, (fraction - last) / (1 - last), fraction)
        own_rate = rate if self.combiner_learning_rate is None else self.combiner_learning_rate
        parts = {
            "predictor": super().transformation(optimizer, rate, fraction),
            "combiner": super().transformation(self.combiner_optimizer, own_rate, fraction),
        }
        if self.combiner == "identity":  # it has no parameters
            parts["combiner"] = optax.set_to_zero()
        if self.baseline_hidden:
            parts["baseline"] = parts["predictor"]
        return optax.partition(parts, dict(zip(parts, parts, strict=True)))  # type: ignore[arg-type]

    def for_acting(self, state: Any) -> Any:
        return super().for_acting(state).replace(gvf_bounds=None)

    def diverged(self, state: Any) -> jax.Array:
        return super().diverged(state) | (state.gvf_bounds is not None and state.gvf_bounds.broken)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        soft = self.gvf_epsilon > 0
        if spec.afterstate is not None and (self.baseline_hidden or soft):
            name = "gvf_epsilon" if soft else "baseline_hidden"
            raise InputError(
                f"agent.{name}={getattr(self, name)} needs the GVFs of every action, and this task "
                f"scores afterstates one by one; set it to {0 if soft else []}."
            )
        summed = self.combiner == "identity" and not self.fit_weights
        for feature in (f for f in spec.features if summed and f.sign < 0 and f.weight is None):
            raise InputError(
                f"agent.combiner=identity adds {feature.name!r} with a weight of 1, against its "
                "sign; declare its weight, or set agent.fit_weights=true."
            )


class ESPDQN(DeepQ, ESP):
    """ESP-DQN. By default it is Algorithm 1 of the paper; `ESP` explains the other settings."""


class DQNFull(ESPDQN):
    """The paper's baseline: the ESP network, trained end to end on the Q loss alone."""

    explains: ClassVar[bool] = False

    def loss(self, params: PyTree, state: ESPState, batch: Transition) -> tuple[jax.Array, Info]:
        return self.q_loss(params, state, batch)
