"""Learning with networks: the gradient step, and the target network that Q-learning adds to it."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias, TypeVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from espjax import ops
from espjax._jax.batches import pack, unpack
from espjax._jax.bit_width import in_32_bits
from espjax._jax.keys import key_for
from espjax.agents.base import Agent, AgentState, Layout, over_batch
from espjax.agents.value_based import ValueBased
from espjax.errors import InputError
from espjax.networks import ACTIVATIONS, Network, own
from espjax.networks.q import legal_values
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
# [time, environments, ...] as [samples, ...], for every array of a tree.
flatten = functools.partial(
    jax.tree.map, functools.partial(jax.lax.collapse, start_dimension=0, stop_dimension=2)
)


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

    `params` has an entry for each. Its "statistics" hold the normaliser and the mutable collections
    of the user's module, and no gradient moves them.
    """

    key: jax.Array  # a loss gets a new one at every step
    bounds: ops.Bounds | None  # the range that values may take


class QState(NeuralState):
    """The state of an agent that learns Q with a network."""

    target_params: PyTree  # None between the updates of an agent that has no target network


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
    layer_norm: bool = setting(False, "Apply layer norm in each hidden layer.")
    network: nn.Module | None = setting(
        None, "Your own flax module, in place of the hidden layers.", kind=object
    )
    optimizer: Optimizer = optimizer_setting(
        "The optimiser's name, an optax optimiser, or a function from the learning rate to one."
    )
    max_grad_norm: Scalar | None = setting(
        None, "Gradients are scaled down to this global norm.", kind=float, above=0
    )
    bound_values: bool = setting(True, "Clip next values to what the rewards so far allow.")

    def build(self, spec: Spec, outputs: int, output_gain: float | None = None) -> Network:
        """A flax network from observations [batch, ...] to [batch, outputs], as the settings say.

        Args:
            outputs: how many.
            output_gain: given one, weights start orthogonal, with this gain in the last layer.
        """
        layers = self.hidden, self.activation, self.channels, self.network, spec.num_states
        return Network(outputs, *layers, output_gain, self.strides, self.layer_norm)

    def start(
        self, kind: type[State], key: jax.Array, spec: Spec, params: PyTree, **more: PyTree
    ) -> State:
        """A new state, with its optimiser's.

        Args:
            kind: `NeuralState`, or a subclass.
            params: a dictionary of the first parameters.
            **more: the fields that the subclass adds.
        """
        trained = {name: part for name, part in params.items() if name != "statistics"}
        more = {"bounds": ops.Bounds.unset(enforced=self.bound_values), **more}
        moments = self.transformation(self.optimizer, self.learning_rate).init(trained)
        return kind.start(spec, params, moments, key=key_for(type(self), key), **more)

    def descend(self, state: State, loss: Callable, batch: PyTree) -> tuple[State, Info]:
        """One step of the optimiser: the next state, and the loss's info. It counts no update.

        Args:
            loss: `loss(params, state, batch)` gives a scalar, and a dictionary to report.
            batch: whatever `loss` takes.
        """
        key, next_key = jax.random.split(state.key)
        now, params = state.replace(key=key), state.params
        if self.network is not None:
            now = self.with_noise(now, jax.random.fold_in(key, 2**30))
            params = own.with_noise(params, jax.random.fold_in(key, 2**30 + 1), training=True)
        gradients, info = jax.grad(loss, has_aux=True, allow_int=True)(params, now, batch)
        trained = dict(state.params)
        for fixed in ("statistics", "mode"):
            gradients.pop(fixed, None), trained.pop(fixed, None)

        progress = jnp.minimum(state.updates / state.planned_updates, 1)
        fraction = 1 - (1 - self.final_rate_fraction) * progress
        optimizer = self.transformation(self.optimizer, self.learning_rate, fraction)
        steps, moments = optimizer.update(gradients, state.optimizer_state, trained)
        params = state.params | optax.apply_updates(trained, steps)  # type: ignore[operator]
        return state.replace(params=params, optimizer_state=moments, key=next_key), info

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
        runs, image = len(samples.observation) // parts, samples.observation[0]
        starts = jax.random.bits(jax.random.fold_in(state.key, 2), (epochs, 1, runs)) % parts
        places = jnp.arange(runs) * parts + (jnp.int32(starts) + jnp.arange(parts)[:, None]) % parts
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
            flat, unravel = ravel_pytree(info)  # stored by one kernel, not by one for each
            return state, flat

        state, infos = jax.lax.scan(step, state, places.reshape(epochs * parts, runs))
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
        if moments := params.get("statistics", {}).get("observations"):
            params = own.with_statistics(params, observations=moments.add(observations))
            observations = moments.standardize(observations)
        if self.network is not None:
            params = own.refreshed(self.build(state.spec, 1), params, state.key, observations)
        return state.replace(params=params)

    def with_noise(self, state: State, key: jax.Array) -> State:
        """A state in which the user's module draws noise, if it has any."""
        return state.replace(params=own.with_noise(state.params, key))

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


class NeuralQ(NeuralAgent, ValueBased):
    """Q-learning with a network, which takes two more parents.

    A model gives `q_network`, `loss` and `target`: `PlainQ` or `ESP`. A way to train gives the
    rest: `DeepQ` or `QLambda`. It comes first among the parents, so that its defaults win.
    """

    huber: Scalar | None = setting(
        None, "Use the Huber loss, which counts errors beyond this linearly.", kind=float, above=0
    )
    action_input: bool = setting(False, "The Q-network reads an action and has one output.")
    dueling: bool = setting(False, "Use a dueling network: a state value plus action advantages.")
    standardize: bool = setting(False, "Scale observations, Q and GVFs by their running moments.")

    def q_network(self, spec: Spec) -> Any:
        raise NotImplementedError

    def loss(self, params: PyTree, state: Any, batch: Transition) -> tuple[jax.Array, Info]:
        raise NotImplementedError

    def target(self, state: Any, batch: Transition) -> jax.Array:
        raise NotImplementedError

    def next_action(self, state: Any, batch: Transition) -> jax.Array:
        raise NotImplementedError

    @in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> QState:
        self.validate(spec)
        params = self.q_network(spec).init(key)
        state = self.start(QState, jax.random.fold_in(key, 3), spec, params, target_params=None)
        # The user's own target may add a bonus, which the rewards say nothing of.
        return state.replace(bounds=None) if self.overrides("loss", "target") else state

    def update(self, state: Any, batch: Transition) -> tuple[Any, Info]:
        """One gradient step on transitions [batch]. `info["td_error"]` is per transition."""
        chex.assert_rank([batch.action, batch.reward, batch.terminated], 1)
        if "statistics" in state.params:
            state = self._tracking(state, batch)
        state, info = self.descend(state, self.loss, batch)
        if state.bounds is not None:
            discounts = jnp.where(batch.terminated, 0.0, self.discount)
            state = state.replace(bounds=state.bounds.after(batch.reward, discounts, info["q"]))
        return self.follow(state.replace(updates=state.updates + 1)), info

    def follow(self, state: State) -> State:
        """Move the target network, if there is one."""
        return state

    def values(
        self, params: PyTree, spec: Spec, observation: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        """Q of every action under any parameters, -inf for an illegal one: [batch, actions].

        Args:
            observation: [batch, *observation_shape].
        """
        network = self.q_network(spec)
        mask = spec.legal(observation, mask) if spec.legal_actions else mask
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
        if self.network is not None:
            state = NeuralAgent.with_noise(self, state, jax.random.fold_in(key, 2**30))
        return super().act(state, key, observation, mask)

    def observe(self, state: Any, observations: jax.Array) -> Any:
        return state if state.spec.afterstate else super().observe(state, observations)

    def _tracking(self, state: QState, batch: Transition) -> QState:
        """The state with a batch in all of its statistics."""
        spec, seen = state.spec, batch.observation
        seen = jax.vmap(spec.afterstate)(seen, batch.action) if spec.afterstate else seen
        state = super().observe(state, seen)
        return state.replace(params=self.q_network(spec).tracking(state.params, batch))


class DeepQ(NeuralQ):
    """Training as DQN does: on replayed steps, towards the values of a target network."""

    batches: ClassVar[tuple[Layout, ...]] = ("steps",)
    n_step: ClassVar[bool] = True

    target_period: int = setting(100, "Updates between changes of the target network.", low=1)
    polyak: Scalar = setting(
        1.0, "τ: how far the target network moves to the online one; 1 copies.", above=0, high=1
    )
    double_q: bool = setting(False, "Double DQN: the online network chooses the next action.")

    @in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> Any:
        state = super().init(key, spec)
        # Its own buffers, so that both can be donated.
        return state.replace(target_params=jax.tree.map(jnp.copy, state.params))

    def follow(self, state: State) -> State:
        """Move the target network towards the online one, if that is due."""
        target = state.target_params  # type: ignore[attr-defined]
        move = functools.partial(optax.incremental_update, state.params, target, self.polyak)
        due = state.updates % self.target_period == 0
        return state.replace(target_params=jax.lax.cond(due, move, target.copy))

    def next_action(self, state: Any, batch: Transition) -> jax.Array:
        """a' = argmax Q(s', ·), under the target network or, with `double_q`, the online one."""
        params = state.params if self.double_q else state.target_params
        values = self.values(params, state.spec, batch.next_observation, batch.next_mask)
        return ops.best(values) if state.spec.afterstate else values.argmax(axis=-1)

    def td_errors(self, state: QState, batch: Transition) -> jax.Array:
        q = ops.select(self.q_values(state, batch.observation, batch.mask), batch.action)
        return self.target(state, batch) - q

    @property
    def holds_target(self) -> bool:
        return not self.overrides("update", "follow")

    def with_noise(self, state: Any, key: jax.Array) -> Any:
        own_key, target_key = jax.random.split(key)
        state = state.replace(target_params=own.with_noise(state.target_params, target_key))
        return super().with_noise(state, own_key)

    def with_params(self, state: Any, params: PyTree) -> Any:
        return state.replace(params=params, target_params=jax.tree.map(jnp.copy, params))

    def for_acting(self, state: Any) -> Any:
        return super().for_acting(state).replace(target_params=None)
