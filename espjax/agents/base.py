"""What every agent has in common."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Protocol, TypeVar, runtime_checkable

import flax.struct
import jax
import jax.numpy as jnp

from espjax import ops, settings
from espjax._jax.keys import as_threefry
from espjax.errors import InputError
from espjax.settings import LARGEST_INT, setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition

UNPLANNED = LARGEST_INT  # With this many planned updates, a schedule stays at its start.
# "steps" are transitions [batch] in no order, and "branches" are such steps with their `branches`.
# The others are consecutive transitions [time, environments].
BatchKind = Literal["steps", "branches", "rollouts", "episodes"]


class AgentState(flax.struct.PyTreeNode):
    """Everything that an agent has learned, and how far along its schedules it is."""

    spec: Spec = flax.struct.field(pytree_node=False)  # the task
    params: PyTree  # all that acting needs
    optimizer_state: PyTree  # None once training is over
    updates: jax.Array  # [], calls of `update` so far
    planned_updates: jax.Array  # [], the length of the schedules

    @classmethod
    def start(cls, spec: Spec, params: PyTree, optimizer_state: PyTree, **more: PyTree) -> Any:
        """A state before any update.

        Args:
            params: the first parameters.
            optimizer_state: the optimiser's, or None.
            **more: the fields that a subclass adds.
        """
        counts = jnp.int32(0), jnp.int32(UNPLANNED)
        return cls(spec, params, optimizer_state, *counts, **more)

    @property
    def progress(self) -> jax.Array:
        """The share of the planned updates that is done. With no plan, it stays near 0."""
        return self.updates / self.planned_updates


State = TypeVar("State", bound=AgentState)


class Agent(settings.Holder):
    """The base of all agents. It sees only a `Spec` and transitions, never an environment.

    A subclass gives `init`, `act`, `greedy` and `update`. An agent with a memory gives
    `initial_carry` and `step` too. Training, evaluation and audits then thread the memory through
    and reset it with each episode, and `batch.carry` holds the one with which each action was
    chosen.
    """

    # The kinds of batch that `update` takes.
    batches: ClassVar[tuple[BatchKind, ...]] = ("steps", "rollouts", "episodes")
    n_step: ClassVar[bool] = False  # whether `update` reads `batch.ahead`
    uses_features: ClassVar[bool] = False
    explains: ClassVar[bool] = False  # whether its GVFs predict what their names say

    discount: Scalar = setting(0.99, "γ, the discount of future rewards.", low=0, high=1)
    learning_rate: Scalar = setting(1e-3, "The learning rate at the start.", low=0)
    final_rate_fraction: Scalar = setting(
        1.0, "The learning rate falls linearly to this share of its first value.", low=0, high=1
    )

    def __post_init__(self) -> None:
        settings.normalize(self, "agent")

    def init(self, key: jax.Array, spec: Spec) -> Any:
        """A new state."""
        raise NotImplementedError

    def act(
        self, state: Any, key: jax.Array, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        """The action to take while learning: [...], or [..., dimensions] if it is continuous."""
        raise NotImplementedError

    def greedy(
        self, state: Any, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        """The best action, without exploration."""
        raise NotImplementedError

    def update(self, state: Any, batch: Transition) -> tuple[Any, Info]:
        """Learn from a batch.

        Returns:
            The next state, and a dictionary whose scalars become columns of the curves. For
            prioritised replay it holds `td_error` [batch].
        """
        raise NotImplementedError

    def plan(self, state: State, updates: int | jax.Array) -> State:
        """The state with its schedules stretched over a whole training.

        Without a plan the step size stays as it is, and exploration falls over 10,000 updates.

        Args:
            updates: how often `update` will be called.
        """
        return state.replace(planned_updates=jnp.maximum(jnp.int32(updates), 1))

    def initial_carry(self, state: Any) -> PyTree:
        """A recurrent agent's memory at the start of one episode."""
        return None

    def step(
        self,
        state: Any,
        key: jax.Array | None,
        carry: PyTree,
        observation: jax.Array,
        mask: jax.Array | None = None,
    ) -> tuple[PyTree, jax.Array]:
        """The next memory and the actions, for a batch.

        Args:
            key: None asks for the greedy action.
            carry: [batch, ...], the memory so far.
            observation: [batch, *observation_shape].
        """
        given = (observation,) if mask is None else (observation, mask)
        if key is None:
            return carry, self.greedy(state, *given)
        return carry, self.act(state, as_threefry(key), *given)

    def observe(self, state: State, observations: jax.Array) -> State:
        """Fold observations into the running statistics, if there are any.

        Args:
            observations: [batch, *observation_shape].
        """
        return state

    def with_params(self, state: State, params: PyTree) -> State:
        """Start again from these parameters."""
        return state.replace(params=params)

    def for_acting(self, state: State) -> State:
        """The state without what only learning needs."""
        return state.replace(optimizer_state=None)

    def td_errors(self, state: Any, batch: Transition) -> jax.Array:
        """The priorities of transitions [batch], where `update` reports no `td_error`."""
        raise InputError(
            f"Prioritised replay needs {type(self).__name__}.update to report `td_error`, an "
            "error for each transition; add that, or set loop.replay=uniform."
        )

    def diverged(self, state: Any) -> jax.Array:
        """Whether learning has blown up. Here: a number in the state is not finite."""
        leaves = [x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating)]
        return ~jnp.isfinite(jnp.concatenate([jnp.zeros(1), *map(jnp.ravel, leaves)])).all()

    def check(self, spec: Spec) -> None:
        """Raise `InputError` unless these settings suit each other and the task."""

    def validate(self, spec: Spec) -> None:
        """Check every setting of an agent that was built by hand, as `init` does."""
        settings.checked(self, "agent").check(spec)

    def check_batch(self, size: int) -> None:
        """Raise `InputError` unless `update` can take a rollout of this many transitions."""

    def check_envs(self, count: int) -> None:
        """Raise `InputError` unless `update` can take a rollout of this many environments."""

    def rate_fraction(self, state: AgentState) -> jax.Array:
        """The share of the first learning rate that is left."""
        return 1 - (1 - self.final_rate_fraction) * jnp.minimum(state.progress, 1)


@runtime_checkable
class HasQValues(Protocol):
    """An agent that values each action. Explanations rank actions by these values."""

    def q_values(
        self, state: Any, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        """The value of each action, -inf for an illegal one: [..., actions]."""


@runtime_checkable
class HasPolicy(Protocol):
    """An agent with a stochastic policy and a critic."""

    def policy(
        self, state: Any, observation: jax.Array, mask: jax.Array | None = None
    ) -> ops.Distribution:
        """π(· | s)."""

    def value(self, state: Any, observation: jax.Array) -> jax.Array:
        """V(s), in units of reward."""


@runtime_checkable
class Explainable(HasQValues, Protocol):
    """An agent whose Q is a ReLU network of its GVFs."""

    @property
    def gvf_epsilon(self) -> Scalar:
        """The chance of a random action in the policy that the GVFs describe."""

    def gvfs(
        self, state: Any, observation: jax.Array, action: jax.Array | None = None
    ) -> jax.Array:
        """The GVFs of every action [..., actions, features], or of one [..., features]."""

    def gvf_discounts(self, spec: Spec) -> jax.Array:
        """The discount of each feature: [features]."""

    def combiner_layers(self, state: Any) -> list[tuple[jax.Array, jax.Array]]:
        """The combiner as [(weights, bias), ...] with ReLU between, from GVFs to Q."""


@runtime_checkable
class HasTarget(Protocol):
    """An agent whose state has `target_params`."""

    @property
    def target_period(self) -> int: ...

    def follow(self, state: Any) -> Any:
        """Move the target network, if `state.updates` is a multiple of its period."""


def over_batch(
    fn: Callable[[jax.Array, jax.Array | None], PyTree],
    spec: Spec,
    observation: jax.Array,
    mask: jax.Array | None = None,
) -> PyTree:
    """Apply a function of one batch axis to observations with any number of them.

    Args:
        fn: takes observations [batch, ...], and their mask [batch, actions] or None.

    Returns:
        The result of `fn`, with the observations' leading axes in place of the batch's.
    """
    observation = jnp.asarray(observation)
    axes = observation.ndim - len(spec.observation_shape)
    if axes < 0 or observation.shape[axes:] != tuple(spec.observation_shape):
        raise InputError(
            f"The observation has shape {observation.shape}, but this agent reads "
            f"{spec.observation_shape}, or a batch of those."
        )
    leading = observation.shape[:axes]
    observation = observation.reshape(-1, *spec.observation_shape)
    if mask is not None:
        mask = jnp.broadcast_to(jnp.asarray(mask, bool), (*leading, spec.num_actions))
        mask = mask.reshape(-1, spec.num_actions)
    result = fn(observation, spec.legal(observation, mask))
    return jax.tree.map(lambda array: array.reshape(leading + array.shape[1:]), result)
