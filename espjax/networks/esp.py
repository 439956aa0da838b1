"""The ESP network: GVFs of each action, and Q = w · GVFs + b + a small network of the GVFs.

A feature's declared `weight` is its w, and the small network does not read it. A declared `sign`
makes both parts monotone in it. The other weights are zero, or are fitted to the steps' rewards.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from espjax import ops
from espjax.networks import torso
from espjax.networks.layers import MLP, Network, apply
from espjax.networks.q import QNetwork
from espjax.networks.statistics import (
    Scale,
    Statistics,
    size_of_sum,
    standardizing,
    with_statistics,
)
from espjax.types import PyTree, Scalar, Spec, Transition

_UNLIMITED = 1e30  # It is finite, since a state with an infinite number counts as diverged.
Layers = list[tuple[jax.Array, jax.Array]]


class Units(NamedTuple):
    """Q = weights · GVFs + bias + rest × the output of the small network."""

    gvfs: Scale  # [features]
    weights: jax.Array  # [features]
    bias: jax.Array  # []
    rest: Scalar


@dataclasses.dataclass
class ESPNetwork:
    """Call it as a `QNetwork`. Its parameters are "predictor", "combiner", "baseline"."""

    predictor: QNetwork  # with an output for each feature
    gvf_discounts: jax.Array  # [features]
    combiner_hidden: tuple[int, ...] | None  # None: no small network, and w is 1 unless known
    fit_weights: bool = False  # regress single rewards on the features, for w and b
    standardize: bool = False  # scale inputs, GVFs and Q by running moments
    center: bool = False  # learn each GVF around its mean level
    baseline_hidden: tuple[int, ...] = ()  # the hidden layers of V(s), if there is one
    limited: bool = False  # keep each GVF within what its feature can add up to

    def __post_init__(self) -> None:
        self.spec, self.discount = self.predictor.spec, self.predictor.discount
        features = self.spec.features
        self._linear = np.array([feature.head == "linear" for feature in features])
        self._signs = np.array([feature.sign for feature in features])
        self._known = np.array([feature.weight is not None for feature in features])
        unknown = float(self.combiner_hidden is None and not self.fit_weights)
        weights = [unknown if feature.weight is None else feature.weight for feature in features]
        self._weights = np.array(weights, np.float32)
        self.has_sum = self.fit_weights or self._weights.any()

    def init(self, key: jax.Array) -> PyTree:
        """New parameters."""
        predictor_key, combiner_key, baseline_key = jax.random.split(ops.fast_key(key), 3)
        params = self.predictor.init(predictor_key) | {"combiner": {}}
        if self.combiner_hidden is not None:
            gvfs = jnp.zeros(self.predictor.size)
            params = torso.added(
                params, "combiner", MLP(self.combiner_hidden, 1), combiner_key, gvfs
            )
            if self.fit_weights:  # It starts flat, and so adds no slope that rewards do not show.
                last = f"layer_{len(self.combiner_hidden)}"
                params["combiner"][last] = jax.tree.map(jnp.zeros_like, params["combiner"][last])
        if self.baseline_hidden:
            observation = jnp.zeros((1, *self.spec.observation_shape))
            params = torso.added(params, "baseline", self._baseline, baseline_key, observation)
        if self.standardize:
            params = standardizing(params, self.spec, self.predictor.size)
        if self.standardize and self.center:
            params = with_statistics(params, endings=ops.Moments.empty((self.predictor.size,)))
        if self.limited:
            params = with_statistics(params, gvf_limits=jnp.zeros((2, self.predictor.size)))
        if self.fit_weights:
            fit = ops.Regression.start(jnp.append(self._weights, 0.0))
            params = with_statistics(params, regression=fit, summable=jnp.float32(self._linear))
        return params

    def __call__(
        self, params: PyTree, observation: jax.Array, action: jax.Array | None = None
    ) -> jax.Array:
        """Q of every action [batch, actions], or of the given ones [batch]."""
        return self.combine(params, self.gvfs(params, observation, action))

    def gvfs(
        self, params: PyTree, observation: jax.Array, action: jax.Array | None = None
    ) -> jax.Array:
        """[batch, actions, features], or [batch, features] for the given actions."""
        statistics, scale = Statistics.of(params), self.units(params).gvfs
        gaps: Scalar = 1.0
        if statistics.gaps:  # The differences between actions have units of their own.
            gaps = jnp.where(self._linear, self.gap_units(params)[:-1] / scale.unit, 1.0)
        gvfs = self.predictor.outputs(params, observation, action, gaps)
        gvfs = gvfs if self._linear.all() else _apply_heads(self.spec, gvfs)
        gvfs = scale(gvfs) if self.standardize else gvfs
        if (limits := statistics.gvf_limits) is None:
            return gvfs
        # The gradient ignores the limits, or a GVF that lies beyond one could never come back.
        fixed = jax.lax.stop_gradient(gvfs)
        return jnp.where(self._linear, jnp.clip(fixed, *limits), fixed) + (gvfs - fixed)

    def combine(self, params: PyTree, gvfs: jax.Array) -> jax.Array:
        """Q from GVFs: [...].

        Args:
            gvfs: [..., features].
        """
        units = self.units(params)
        q = self.weighted_sum(params, gvfs) + units.bias if self.has_sum else 0.0
        if self.combiner_hidden is None:
            return jnp.asarray(q)
        layers = params["combiner"]
        if self._known.any() or self._signs.any():
            layers = self._as_declared(layers)
        inputs = (gvfs - units.gvfs.centre) * units.gvfs.inverse if self.standardize else gvfs
        rest: Any = MLP(self.combiner_hidden, 1).apply({"params": layers}, inputs)
        return q + units.rest * rest[..., 0]

    def weighted_sum(self, params: PyTree, gvfs: jax.Array) -> Scalar:
        """w · GVFs, the part of Q that declared or fitted weights give."""
        return jnp.sum(self.units(params).weights * gvfs, axis=-1) if self.has_sum else 0.0

    def layers(self, params: PyTree) -> Layers:
        """`combine` as [(weights, bias), ...] with ReLU between."""
        units = self.units(params)
        if self.combiner_hidden is None:
            return [(units.weights[:, None], units.bias[None])]
        named = self._as_declared(params["combiner"])
        layers = [(layer["kernel"], layer["bias"]) for layer in named.values()]
        first = layers[0][0] * units.gvfs.inverse[:, None]
        layers[0] = first, layers[0][1] - jnp.sum(first.T * units.gvfs.centre, axis=1)
        layers[-1] = jax.tree.map(lambda array: array * units.rest, layers[-1])
        return _beside(layers, units.weights[:, None], units.bias) if self.has_sum else layers

    def baseline(self, params: PyTree, observation: jax.Array) -> jax.Array:
        """V(s), which only training reads: [batch]."""
        value = apply(self._baseline, params, "baseline", observation)[:, 0]
        return Statistics.of(params).value_scale(self.discount)(value)

    def value(self, params: PyTree, observation: jax.Array, gvfs: jax.Array) -> jax.Array:
        """V(s) from the states' GVFs [batch, features], where the baseline adds only the rest."""
        units, rest = self.units(params), apply(self._baseline, params, "baseline", observation)
        return self.weighted_sum(params, gvfs) + units.bias + units.rest * rest[:, 0]

    def units(self, params: PyTree) -> Units:
        """What the statistics make of the networks' outputs."""
        statistics = Statistics.of(params)
        centre, spread = statistics.gvf_scale(self.gvf_discounts)
        # A feature whose head makes it a probability keeps its own units.
        scale = Scale(jnp.where(self._linear, centre, 0.0), jnp.where(self._linear, spread, 1.0))
        rest = statistics.value_scale(self.discount).spread
        units = Units(scale, jnp.array(self._weights), jnp.zeros(()), rest)
        if self.fit_weights:  # Where the weights explain every reward, the small network vanishes.
            fit = jax.lax.stop_gradient(params["statistics"].regression)
            rest = size_of_sum(fit.squared_error, self.discount)
            units = units._replace(weights=fit.weights[:-1], bias=fit.weights[-1], rest=rest)
        return units

    def gap_units(self, params: PyTree) -> jax.Array:
        """The usual size of a difference between actions, in each GVF and last in Q."""
        statistics = params["statistics"]
        levels = self.units(params).gvfs.unit, statistics.value_scale(self.discount).unit
        return jnp.maximum(jnp.sqrt(statistics.gaps.mean), 1e-3 * jnp.append(*levels))

    def tracking(self, params: PyTree, batch: Transition) -> PyTree:
        """`params` with the batch's features and rewards in their statistics."""
        features, discounts = batch.feature_signal(self.gvf_discounts)
        statistics = Statistics.of(params)
        if statistics.signals:
            signals = jnp.column_stack([features, batch.reward])
            params = with_statistics(params, signals=statistics.signals.add(signals))
        if statistics.endings:
            endings = jnp.where(batch.terminated[:, None], 1.0, 1 - discounts)
            params = with_statistics(params, endings=statistics.endings.add(endings))
        if statistics.gvf_limits is not None:
            # A feature that occurs only on a last step counts at most once. Any other can add up.
            is_last = batch.terminated[:, None] | (discounts == 0)
            reach = jnp.where(is_last, features, jnp.sign(features) * _UNLIMITED)
            seen = jnp.concatenate([statistics.gvf_limits, reach])
            params = with_statistics(params, gvf_limits=jnp.stack([seen.min(0), seen.max(0)]))
        return self._regressed(params, batch, discounts) if self.fit_weights else params

    def _regressed(self, params: PyTree, batch: Transition, discounts: jax.Array) -> PyTree:
        """`params` after a step of the regression of rewards on features.

        If r = w · F on every step, then Q = w · GVFs, provided that both have one discount. A
        feature with another is left to the small network. The input of b is 1 - γ, or 1 at a
        termination, since that sums to 1 however long an episode lasts.
        """
        statistics = params["statistics"]
        alike = jnp.atleast_2d(discounts == jnp.float32(self.discount)).all(axis=0)
        summable = statistics.summable * alike
        free = (summable > 0) & ~self._known
        low = jnp.append(jnp.where(free & (self._signs <= 0), -jnp.inf, self._weights), -jnp.inf)
        high = jnp.append(jnp.where(free & (self._signs >= 0), jnp.inf, self._weights), jnp.inf)
        ending = jnp.where(batch.terminated, 1.0, 1 - self.discount)
        inputs = jnp.column_stack([jnp.asarray(batch.features), ending])
        fit = statistics.regression.add(inputs, batch.reward, low, high)
        return with_statistics(params, regression=fit, summable=summable)

    def _as_declared(self, layers: PyTree) -> PyTree:
        """The small network's layers, made monotone in each feature that declares a sign.

        Every other hidden unit may only raise Q, and the rest only lower it. That fixes the sign of
        each weight along a path from such a feature.
        """
        result, incoming, reads = {}, self._signs, ~self._known
        for name in (f"layer_{index}" for index in range(len(layers))):
            kernel = layers[name]["kernel"]
            effect = (-1) ** np.arange(kernel.shape[1]) * self._signs.any()
            wanted = np.outer(incoming, effect)
            kernel = jnp.where(wanted != 0, jnp.abs(kernel) * wanted, kernel) * reads[:, None]
            result[name] = layers[name] | {"kernel": kernel}
            incoming, reads = effect, np.ones(len(effect), bool)
        return result

    @property
    def _baseline(self) -> Network:
        count, first = self.spec.num_states, self.spec.first_state
        return Network(1, self.baseline_hidden, num_states=count, first_state=first)


def _apply_heads(spec: Spec, outputs: jax.Array) -> jax.Array:
    """Each feature's output function: linear, sigmoid, or softmax within its group."""
    gvfs = outputs
    for head, group in dict.fromkeys((feature.head, feature.group) for feature in spec.features):
        members = np.array([(f.head, f.group) == (head, group) for f in spec.features])
        if head == "sigmoid":
            gvfs = jnp.where(members, jax.nn.sigmoid(outputs), gvfs)
        elif head == "softmax":
            gvfs = jnp.where(members, jax.nn.softmax(outputs, where=members), gvfs)
    return gvfs


def _beside(layers: Layers, weights: jax.Array, bias: jax.Array) -> Layers:
    """A ReLU network plus y = x · weights + bias. Two more units carry y, as relu(y) - relu(-y)."""
    if len(layers) == 1:
        return [(layers[0][0] + weights, layers[0][1] + bias)]
    (first, first_bias), *middle, (last, last_bias) = layers
    return [
        (jnp.hstack([first, weights, -weights]), jnp.append(first_bias, jnp.stack([bias, -bias]))),
        *((jax.scipy.linalg.block_diag(w, jnp.eye(2)), jnp.pad(b, (0, 2))) for w, b in middle),
        (jnp.vstack([last, jnp.array([[1.0], [-1.0]])]), last_bias),
    ]
