"""What agents and environments exchange."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
Scalar = float | jax.Array
Info = dict[str, jax.Array]


class Transition(flax.struct.PyTreeNode):
    """One step of experience. A batch is the same with leading axes."""

    observation: jax.Array  # [*observation_shape]
    action: jax.Array  # [] if discrete, else [*action_shape]
    reward: jax.Array  # []
    next_observation: jax.Array  # [*observation_shape], before any reset
    terminated: jax.Array  # [], the task ended: nothing follows
    truncated: jax.Array  # [], a time limit cut the episode: values still bootstrap
    features: jax.Array | None = None  # [features]
    feature_discounts: jax.Array | None = None  # [features], factors on the GVF discounts
    mask: jax.Array | None = None  # [actions], true where legal
    next_mask: jax.Array | None = None  # [actions]
    weight: jax.Array | None = None  # [], scales this transition's loss
    ahead: "tuple[LaterStep, ...] | None" = None  # the steps that followed, for n-step targets
    carry: PyTree = None  # a recurrent agent's memory, as it was when it chose the action
    returns: jax.Array | None = None  # [], the target of Q, where it was worked out beforehand
    gvf_returns: jax.Array | None = None  # [features], the same for the GVFs
    branches: "Branches | None" = None  # what followed several actions in this step's state
    info: Info | None = None  # the scalars of the environment's `info`, in evaluations alone

    @property
    def done(self) -> jax.Array:
        """Whether the episode ended here, for either reason."""
        return jnp.logical_or(self.terminated, self.truncated)

    @property
    def last(self) -> "Transition":
        """The last of the steps `ahead`, or this step if there are none."""
        return self.ahead[-1].step if self.ahead else self

    def path(self) -> tuple["Transition", jax.Array]:
        """The steps before `last` [steps, ...], and whether another step followed each of them."""
        if not self.ahead:
            return jax.tree.map(lambda array: jnp.asarray(array)[None][:0], (self, self.done))
        steps = self, *(later.step for later in self.ahead[:-1])
        alike = (step.replace(ahead=None, weight=None) for step in steps)
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *alike)
        return stacked, jnp.stack([later.exists for later in self.ahead])

    def feature_signal(self, discounts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The features, and the discounts [features] times this step's own factors on them."""
        assert self.features is not None
        factors = self.feature_discounts
        return self.features, discounts if factors is None else discounts * factors


class LaterStep(NamedTuple):
    """A later step of the same episode. Where there is none, the step before it is repeated."""

    exists: jax.Array  # []
    step: Transition


class Branches(NamedTuple):
    """Several actions that were played out from one state. Every array starts with [branches].

    The first is the greedy action. Sums are discounted, and end early if the episode does.
    """

    action: jax.Array
    legal: jax.Array  # false for a branch that only fills the place of an action that is not
    reward: jax.Array  # the sum of the rewards
    discount: jax.Array  # of whatever reward follows the branch; 0 after a termination
    observation: jax.Array  # [branches, *observation_shape], the last one
    mask: jax.Array | None  # [branches, actions], the legal actions there
    features: jax.Array | None  # [branches, features], their sums
    feature_discounts: jax.Array | None  # [branches, features], as `discount`


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """What an agent knows of a feature whose discounted sum (its GVF) it predicts."""

    name: str  # in sentences and tables
    _: dataclasses.KW_ONLY
    head: Literal["linear", "sigmoid", "softmax"] = "linear"  # the last two keep a GVF in [0, 1]
    group: str = ""  # softmax heads of one group sum to one
    discount: float | None = None  # None: the agent's `gvf_discount`
    weight: float | None = None  # the reward that one unit of it is known to be worth
    sign: Literal[-1, 0, 1] = 0  # -1: more of it is never better; 1: never worse


@dataclasses.dataclass(frozen=True)
class Spec:
    """What an agent knows of a task. It is hashable, so it can be static under `jit`."""

    observation_shape: tuple[int, ...]  # of one observation, as one array
    num_actions: int = 0  # 0 for continuous actions
    action_low: tuple[float, ...] = ()  # continuous actions: one bound per dimension
    action_high: tuple[float, ...] = ()  # the upper ones
    num_states: int = 0  # tabular tasks: how many values `state_index` takes
    features: tuple[FeatureSpec, ...] = ()  # whose GVFs an ESP agent predicts
    # Pure functions of one unbatched observation.
    state_index: Callable[[jax.Array], jax.Array] | None = None  # -> []
    legal_actions: Callable[[jax.Array], jax.Array] | None = None  # -> [actions]
    afterstate: Callable[[jax.Array, jax.Array], jax.Array] | None = None  # with an action applied
    first_state: int = 0  # the lowest observation, if an observation is the number of a state

    @property
    def states(self) -> range:
        """The values of an observation that is the number of a state."""
        return range(self.first_state, self.first_state + self.num_states)

    @property
    def discrete(self) -> bool:
        return self.num_actions > 0

    def clip(self, action: jax.Array) -> jax.Array:
        """A continuous action brought within its bounds. A discrete one is unchanged.

        Args:
            action: [..., dimensions].
        """
        if self.discrete:
            return action
        return jnp.clip(action, jnp.array(self.action_low), jnp.array(self.action_high))

    def legal(self, observation: jax.Array, mask: jax.Array | None) -> jax.Array | None:
        """The given mask, or else the one that the observations show, if the task has any.

        Args:
            observation: [batch, *observation_shape].
            mask: [batch, actions], or None.
        """
        if mask is None and self.legal_actions is not None:
            return jnp.asarray(jax.vmap(self.legal_actions)(observation), bool)
        return mask

    def gvf_discounts(self, default: Scalar, steps: Transition | None = None) -> jax.Array:
        """Each feature's own discount, or else `default`: [features].

        Args:
            steps: with transitions [...], their own decay counts too: [..., features].
        """
        has_own = np.array([feature.discount is not None for feature in self.features], bool)
        own = np.array([feature.discount or 0 for feature in self.features], np.float32)
        discounts = jnp.where(has_own, own, jnp.float32(default))
        return discounts if steps is None else steps.feature_signal(discounts)[1]

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)
