"""Named features of a step: the words in which an ESP agent explains itself.

A feature set is a sequence of features, so sets compose with `+` or `*` unpacking. Functions of a
state get the one after the step and before any reset, inside any wrappers.

These sets are built in:

- CartPole has `delta`, the change in each variable to either side, and `indicator`, the paper's
  thresholds, which good play keeps at +1.
- Acrobot has `swing`, and MountainCar has `climb`. In both, reaching the goal has a discount of its
  own, 0.99. Acrobot's energy also drifts with the error of its integrator.
- Breakout has `rally`: the bricks broken in each row, the balls returned and lost, and the steps
  behind the bricks.
- Every environment has `generic`: the reward, the ending, and the change in up to 16 parts of the
  observation, or in each channel of an image.

Args:
    name: what sentences call the feature. "0.5 more" should read well before it.
    names: one for each feature.
    **options: any of `Feature`'s, such as `unit`, `weight`, `sign`, `discount`, `decay` and `head`.
"""

import collections
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from espjax.envs.adapter.observations import call_user
from espjax.errors import InputError, unknown
from espjax.settings import Rule
from espjax.types import FeatureSpec, PyTree

_DISCOUNT = Rule(float, low=0, high=1, optional=True)


class Step(NamedTuple):
    """Everything that a feature may read. "Next" means before any reset.

    Observations are as the environment gives them, so a dictionary stays a dictionary. States are
    those inside any wrappers.
    """

    observation: PyTree  # in which the action was chosen
    state: PyTree  # before the step
    action: jax.Array  # [], or with the shape of its Box
    reward: jax.Array  # []
    next_observation: PyTree  # that the action led to
    next_state: PyTree  # after the step
    terminated: jax.Array  # [], false at a time limit
    params: PyTree  # the environment's
    info: Mapping[str, Any] = {}  # what the step returned as its `info`


OfStep = Callable[[Step], Any]  # gives a scalar
OfState = Callable[[Any], Any]  # reads the environment's state, gives a scalar


@dataclasses.dataclass(frozen=True)
class Feature(FeatureSpec):
    """A named scalar function of a step."""

    read: OfStep  # from a `Step` to its value
    decay: OfStep | None = None  # a factor on this feature's discount, for this step
    unit: str = dataclasses.field(default="", kw_only=True)  # for sentences, such as "m/s"

    @property
    def spec(self) -> FeatureSpec:
        return FeatureSpec(**{f.name: vars(self)[f.name] for f in dataclasses.fields(FeatureSpec)})


def reward(name: str = "reward", **options: Any) -> Feature:
    """The environment's reward."""
    return Feature(name, lambda step: step.reward, **options)


def terminal(name: str, when: OfState = lambda _: True, **options: Any) -> Feature:
    """1 on the step that terminates the episode. Its GVF is that ending's discounted chance.

    Args:
        when: takes the final state, and says whether this ending counts. By default, all do.
    """
    return Feature(name, lambda step: step.terminated & when(step.next_state), **options)


def indicator(name: str, holds: OfState, *, otherwise: float = 0.0, **options: Any) -> Feature:
    """1 where something holds. Its GVF counts the steps for which it will.

    Args:
        holds: takes the next state, and gives true or false.
        otherwise: the value where it is false.
    """
    return Feature(name, lambda step: jnp.where(holds(step.next_state), 1.0, otherwise), **options)


def delta(name: str, value: OfState, **options: Any) -> Feature:
    """The change in a quantity across the step. Its GVF is the change still to come.

    Args:
        value: takes a state, and gives the quantity.
    """
    return Feature(name, lambda step: value(step.next_state) - value(step.state), **options)


def regions(
    names: Sequence[str], value: OfState, edges: Sequence[float], **options: Any
) -> tuple[Feature, ...]:
    """One indicator for each interval of a quantity, lowest first.

    Args:
        value: takes a state, and gives the quantity.
        edges: increasing, and one fewer than the names. Each belongs to the interval above it.
    """
    if len(names) != len(edges) + 1 or sorted(set(edges)) != list(edges):
        raise InputError(
            f"regions needs increasing edges and one name more than edges, "
            f"not {len(names)} names and edges {list(edges)}."
        )

    def between(low: float, high: float) -> OfState:
        return lambda state: (low <= value(state)) & (value(state) < high)

    bounds = itertools.pairwise([-jnp.inf, *edges, jnp.inf])
    return tuple(
        indicator(name, between(*pair), **options) for name, pair in zip(names, bounds, strict=True)
    )


@dataclasses.dataclass(frozen=True)
class _Entry:
    """Reads one entry of an array."""

    array: OfStep
    position: int

    def __call__(self, step: Step) -> jax.Array:
        return jnp.ravel(self.array(step))[self.position]


def each(
    names: Iterable[str], values: OfStep, decays: OfStep | None = None, **options: Any
) -> tuple[Feature, ...]:
    """A feature for each entry of an array. Far quicker to compile than one by one.

    Args:
        values: takes a `Step`, and gives the array [features].
        decays: takes a `Step`, and gives factors [features] on their discounts at that step.
    """
    return tuple(
        Feature(name, _Entry(values, index), decays and _Entry(decays, index), **options)
        for index, name in enumerate(names)
    )


def checked(features: Any) -> tuple[Feature, ...]:
    """`features` as a tuple, if they are features with distinct names and valid options."""
    if not isinstance(features, Sequence) or not all(isinstance(f, Feature) for f in features):
        raise InputError(f"env.features={features!r} is not a set's name or a list of features.")
    names = collections.Counter(feature.name for feature in features)
    for feature in features:
        if names[feature.name] > 1:
            raise InputError(f"Two features are named {feature.name!r}; rename one.")
        if feature.head not in (heads := ("linear", "sigmoid", "softmax")):
            raise unknown(f"head of feature {feature.name!r}:", feature.head, heads)
        _DISCOUNT.read(f"The discount of feature {feature.name!r}", feature.discount)
        _check_worth(feature)
    return tuple(features)


def _check_worth(feature: Feature) -> None:
    name, weight, sign = feature.name, feature.weight, feature.sign
    if sign not in (-1, 0, 1):
        raise InputError(f"Feature {name!r} has sign={sign!r}; give -1, 1, or 0 for either.")
    if weight is None:
        return
    if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
        raise InputError(f"Feature {name!r} has weight={weight!r}; give a finite number.")
    if weight * sign < 0:
        raise InputError(f"Feature {name!r} has weight={weight} against sign={sign}; keep one.")


def read(features: Sequence[Feature], step: Step) -> tuple[jax.Array, jax.Array | None]:
    """The features' values [features], and their discount factors if any has a `decay`."""

    def hint(error: Exception) -> str:
        if isinstance(error, KeyError):
            return f"The step's info has {', '.join(map(repr, step.info)) or 'no entries'}."
        if step.next_state is None:
            return "There is no next_state, as the environment's own `step` hides it in a reset."
        return ""

    def value(name: str, reader: OfStep, size: int = 1) -> jax.Array:
        label = f"The feature {name!r}"
        return call_user(label, lambda _: reader(step), step.observation, (size,), hint)

    def entries(array: OfStep, run: list[tuple[str, Any]]) -> jax.Array:
        """Neighbouring features from one call of `each` compute their array only once."""
        positions = np.array([entry.position for _, entry in run])
        size = int(positions.max()) + 1
        return value(run[0][0], lambda step: jnp.ravel(array(step))[:size], size)[positions]

    def stack(named: list[tuple[str, OfStep]]) -> jax.Array:
        parts: list[jax.Array] = []
        runs = itertools.groupby(named, lambda pair: isinstance(pair[1], _Entry) and pair[1].array)
        for array, run in runs:
            parts += [entries(array, list(run))] if array else itertools.starmap(value, run)
        return jnp.concatenate([part.astype(jnp.float32) for part in parts])

    values = stack([(feature.name, feature.read) for feature in features])
    if not any(feature.decay for feature in features):
        return values, None
    return values, stack([(feature.name, feature.decay or (lambda _: 1.0)) for feature in features])


FeatureSets = Mapping[str, Sequence[Feature]]  # by name; the first is the default
