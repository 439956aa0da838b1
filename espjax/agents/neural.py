"""The base of agents with networks: how they are built, and the gradient step."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from espjax import ops
from espjax._jax.batches import pack, unpack
from espjax._jax.keys import as_threefry
from espjax.agents.base import Agent, AgentState
from espjax.errors import InputError
from espjax.networks import ACTIVATIONS, Network, Statistics, torso
from espjax.networks.statistics import Scale, with_statistics
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition

Optimizer: TypeAlias = (
    str | optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]
)
OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "adam": functools.partial(optax.adam, eps=1e-5),
    "adamw": optax.adamw,
    "radam": optax.radam,
    "rmsprop": optax.rmsprop,
    "sgd": optax.sgd,
}


def flatten(tree: PyTree) -> PyTree:
    """Every array [time, environments, ...] of a tree as [samples, ...]."""
    return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), tree)


def optimizer_setting(doc: str) -> Any:
    return setting("adam", doc, kind=optax.GradientTransformation, choices=OPTIMIZERS)


def rate_setting(default: float | None, doc: str = "The learning rate at the start.") -> Any:
    return setting(default, doc, kind=float, low=0, schedule=True)


def check_minibatches(minibatches: int, size: int) -> None:
    if size % minibatches:
        raise InputError(
            f"agent.minibatches={minibatches} does not divide the {size} steps of a "
            "rollout (loop.num_envs × loop.rollout_length); change one of the three."
        )


class NeuralState(AgentState):
    """The state of an agent with networks.

    `params` has an entry for each network. Any running statistics are `params["statistics"]`, a
    [`Statistics`][espjax.networks.Statistics].
    """

    key: jax.Array  # a loss gets a new one at every step
    bounds: ops.Bounds | None  # the range that the rewards so far allow the values


State = TypeVar("State", bound=NeuralState)


class NeuralAgent(Agent):
    """The base of agents with networks, which gives them `build`, `start` and `descend`.

    `optimizer` may be a function of the learning rate, such as `optax.lion`. The rate then still
    sweeps and falls. A ready optimiser is used as it is, after any `max_grad_norm`. An optax
    schedule as `learning_rate` counts gradient steps, and replaces `final_rate_fraction`.

    An actor and a critic each get their own copy of `network`. It may draw noise, and keep
    statistics, which move once an update:

    | In your module | In the loss | Exploring, and in targets | Greedy |
    |---|---|---|---|
    | `nn.Dropout` | Drops | Off | Off |
    | `nn.BatchNorm` | The batch's moments | Running moments | Running moments |
    | An argument `train` or `training` | True | False | False |
    | `self.has_rng("noise")` | True | True, except in a policy gradient's acting | False |

    So a noisy layer (Fortunato et al., 2018) draws from `self.make_rng("noise")` if it has one.
    """

    learning_rate: Scalar = rate_setting(1e-3)
    hidden: tuple[int, ...] = setting((64, 64), "Sizes of the hidden layers.", low=1)
    activation: str = setting(
        "relu", "The activation function of the hidden layers.", choices=ACTIVATIONS
    )
    channels: tuple[int, ...] = setting(
        (16,), "Channels of each 3×3 convolution, for image observations.", low=1
    )
    strides: tuple[int, ...] = setting(
        (), "Strides of the first convolutions; later ones have 1.", low=1
    )
    layer_norm: bool = setting(
        True, "Apply layer norm in each hidden layer, which keeps bootstrapped values bounded."
    )
    standardize: bool = setting(
        False, "Learn in units that follow the running moments of observations and rewards."
    )
    network: nn.Module | None = setting(
        None, "Your own flax module, in place of the hidden layers.", kind=object
    )
    optimizer: Optimizer = optimizer_setting(
        "The optimiser's name, an optax optimiser, or a function from the learning rate to one."
    )
    max_grad_norm: Scalar | None = setting(
        None, "Gradients are scaled down to this global norm.", kind=float, above=0
    )
    bound_values: bool = setting(
        False,
        "Clip next values to what the rewards so far allow. It cuts off a bonus that you add.",
    )

    def build(self, spec: Spec, outputs: int, output_gain: float | None = None) -> Network:
        """A flax network from observations [batch, ...] to [batch, outputs], as the settings say.

        Args:
            outputs: how many.
            output_gain: given one, weights start orthogonal, with this gain in the last layer.
        """
        layers = self.hidden, self.activation, self.channels, self.network, spec.num_states
        return Network(
            outputs, *layers, output_gain, self.strides, self.layer_norm, spec.first_state
        )

    def start(
        self, kind: type[State], key: jax.Array, spec: Spec, params: PyTree, **more: PyTree
    ) -> State:
        """A new state, with its optimiser's.

        Args:
            kind: `NeuralState`, or a subclass.
            params: a dictionary of the first parameters.
            **more: the fields that the subclass adds.
        """
        more = {"bounds": ops.Bounds.unset(enforced=self.bound_values), **more}
        moments = self.transformation(self.optimizer, self.learning_rate).init(_trained(params))
        return kind.start(spec, params, moments, key=as_threefry(key), **more)

    def descend(self, state: State, loss: Callable, batch: PyTree) -> tuple[State, Info]:
        """One step of the optimiser: the next state, and the loss's info. It counts no update.

        Args:
            loss: `loss(params, state, batch)` gives a scalar, and a dictionary to report.
            batch: whatever `loss` takes.
        """
        key, next_key = jax.random.split(ops.fast_key(state.key))
        seen, params = state.replace(key=as_threefry(key)), state.params
        if self.network is not None:
            # The user's module may draw noise, and is told that it trains.
            seen = self.with_noise(seen, jax.random.fold_in(key, 2**30))
            params = torso.with_noise(params, jax.random.fold_in(key, 2**30 + 1), training=True)

        def loss_of(weights: PyTree) -> tuple[jax.Array, Info]:
            return loss(params | weights, seen, batch)

        weights = _trained(state.params)
        gradients, info = jax.grad(loss_of, has_aux=True)(weights)
        fraction = self.rate_fraction(state)
        optimizer = self.transformation(self.optimizer, self.learning_rate, fraction)
        steps, moments = optimizer.update(gradients, state.optimizer_state, weights)
        params = state.params | optax.apply_updates(weights, steps)  # type: ignore[operator]
        return state.replace(
            params=params, optimizer_state=moments, key=as_threefry(next_key)
        ), info

    def passes(
        self, state: Any, learn: Callable, samples: Any, epochs: int, parts: int
    ) -> tuple[Any, Info]:
        """Learn from minibatches. Gives the next state, and the mean info of the last pass.

        Of every `parts` consecutive samples, each minibatch gets one, from a random offset. That
        needs no sort, and gives every minibatch an even share of the rollout.

        Args:
            learn: `learn(state, batch=minibatch)` gives the next state and its info.
            samples: a dataclass of arrays [samples, ...], with an `observation`.
            epochs: passes over the samples.
            parts: minibatches in each pass.
        """
        size, image = len(samples.observation) // parts, samples.observation[0]
        key = jax.random.fold_in(ops.fast_key(state.key), 2)
        starts = jax.random.bits(key, (epochs, 1, size)) % parts
        places = jnp.arange(size) * parts + (jnp.int32(starts) + jnp.arange(parts)[:, None]) % parts
        if packed := image.dtype == bool:  # gathering bits is many times faster
            samples = samples.replace(observation=pack(samples.observation))

        unravel: Any = None

        def step(state: Any, chosen: jax.Array) -> tuple[Any, jax.Array]:
            take = functools.partial(jnp.take, indices=chosen, axis=0, mode="clip")
            minibatch = jax.tree.map(take, samples)
            if packed:
                minibatch = minibatch.replace(observation=unpack(minibatch.observation, image))
            nonlocal unravel
            state, info = learn(state, batch=minibatch)
            scalars = {name: value for name, value in info.items() if jnp.ndim(value) == 0}
            flat, unravel = ravel_pytree(scalars)  # One kernel then stores them all.
            return state, flat

        state, infos = jax.lax.scan(step, state, places.reshape(epochs * parts, size))
        return state, unravel(infos[-parts:].mean(axis=0))

    def transformation(
        self, optimizer: Optimizer, rate: Scalar | optax.Schedule, fraction: Scalar = 1.0
    ) -> optax.GradientTransformation:
        """The optax optimiser of one step.

        Args:
            optimizer: as the setting of that name.
            rate: the learning rate, or a schedule.
            fraction: how much of a plain rate is left.
        """
        make = OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
        made = make(rate if callable(rate) else rate * fraction) if callable(make) else make
        if self.max_grad_norm is None:
            return made
        # As one vector, the norm takes one kernel and not one for each array.
        return optax.chain(optax.flatten(optax.clip_by_global_norm(self.max_grad_norm)), made)

    def observe(self, state: Any, observations: jax.Array) -> Any:
        """Fold a batch into the normaliser, and into the collections of the user's module."""
        params = state.params
        if "statistics" not in params:
            return state
        statistics = Statistics.of(params)
        params = params | {"statistics": statistics.with_observations(observations)}
        if self.network is not None:
            network, key = self.build(state.spec, 1), ops.fast_key(state.key)
            params = torso.refreshed(network, params, key, statistics.standardize(observations))
        return state.replace(params=params)

    def track(self, state: Any, batch: Transition) -> Any:
        """Add transitions [batch] to the running statistics, if the settings keep any."""
        return self.track_rewards(self.observe(state, batch.observation), batch)

    def track_rewards(self, state: Any, batch: Transition) -> Any:
        if (signals := Statistics.of(state.params).signals) is None:
            return state
        params = with_statistics(state.params, signals=signals.add(batch.reward[:, None]))
        return state.replace(params=params)

    def value_scale(self, params: PyTree) -> Scale:
        """The units of values. Divide an error by its `unit`, and the loss has no units."""
        return Statistics.of(params).value_scale(self.discount)

    def with_noise(self, state: State, key: jax.Array) -> State:
        """A state in which the user's module draws noise, if it has any."""
        return state.replace(params=torso.with_noise(state.params, key))

    def for_acting(self, state: Any) -> Any:
        return state.replace(optimizer_state=None, key=None, bounds=None)

    def diverged(self, state: NeuralState) -> jax.Array:
        return super().diverged(state) | (state.bounds is not None and state.bounds.broken)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if not isinstance(self.network, nn.Module | None):
            raise InputError(f"agent.network={self.network!r} is not an instance of a flax module.")
        if len(self.strides) > len(self.channels):
            raise InputError(
                f"agent.strides={self.strides} is longer than agent.channels={self.channels}; "
                "give at most one stride for each convolution."
            )


def _trained(params: PyTree) -> PyTree:
    return {name: part for name, part in params.items() if name != "statistics"}
