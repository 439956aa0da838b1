"""What the suites share: another library's environment behind gymnax's interface."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.environment import Environment

from espjax import settings
from espjax.errors import InputError
from espjax.types import Info, PyTree

# For games with no time limit of their own. In some, a policy that does nothing never loses.
DEFAULT_LIMIT = 10_000


class SuiteState(NamedTuple):
    """The state that features read as `step.state`."""

    native: PyTree  # the suite's own
    time: jax.Array  # [], steps since the episode began


class Outcome(NamedTuple):
    """A step of the suite's own environment, which neither resets nor applies a time limit."""

    observation: PyTree
    native: PyTree
    reward: jax.Array  # []
    terminated: jax.Array  # []
    info: Info


class SuiteEnvironment(Environment):
    """An environment of another suite. A subclass defines `build`, `start` and `advance`.

    Its parameters are `max_steps_in_episode`, which is traced, and the options of the suite's
    constructor, which are static. gymnax's `step` applies the limit and resets, so the suite's
    own wrappers, which lose the final observation, are not used.

    All randomness comes from the key of each step, never from a key kept in the state. Otherwise
    the rollouts that an explanation starts from one state would all draw the same numbers.
    """

    def __init__(self, suite: str, own_name: str, limit: int, options: Mapping[str, Any]) -> None:
        self.suite, self.own_name = suite, own_name
        doc = "Steps after which an episode is cut off."
        fields = {"max_steps_in_episode": settings.setting(limit, doc, low=1), **options}
        declared = {"__annotations__": dict.fromkeys(fields, Any), "__module__": __name__, **fields}
        self._defaults = type("Params", (flax.struct.PyTreeNode,), declared)()
        self._options = tuple(options)
        self._built: dict[tuple, Any] = {}

    def build(self, **options: Any) -> Any:
        """The suite's own environment."""
        raise NotImplementedError

    def start(self, env: Any, key: jax.Array) -> tuple[PyTree, PyTree]:
        """The first observation, and the suite's own state."""
        raise NotImplementedError

    def advance(
        self, env: Any, key: jax.Array, state: SuiteState, action: jax.Array, limit: Any
    ) -> Outcome:
        """One step. The time `limit` must end no episode, but rewards may depend on it."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.own_name}"

    @property
    def default_params(self) -> PyTree:
        return self._defaults

    def native(self, params: PyTree) -> Any:
        """The suite's own environment with these options, built once."""
        options = tuple((name, self._option(params, name)) for name in self._options)
        if options not in self._built:
            try:
                with jax.ensure_compile_time_eval():  # it is kept, so it must hold no tracers
                    self._built[options] = self.build(**dict(options))
            except (ValueError, NotImplementedError) as error:
                changed = (f"env.{k}={v}" for k, v in options if v != getattr(self._defaults, k))
                given = ", ".join(changed) or "its defaults"
                raise InputError(f"{self.name} cannot be built with {given}: {error}") from error
        return self._built[options]

    def _option(self, params: PyTree, name: str) -> Any:
        """A whole number is passed as an integer if the default is one, as it may be a size."""
        value, default = getattr(params, name), getattr(self._defaults, name)
        return int(value) if type(default) is int and value == int(value) else value

    def reset_env(self, key: jax.Array, params: PyTree) -> tuple[PyTree, SuiteState]:
        observation, native = self.start(self.native(params), key)
        return observation, SuiteState(native, jnp.int32(0))

    def step_env(
        self, key: jax.Array, state: SuiteState, action: jax.Array, params: PyTree
    ) -> tuple:
        env, limit = self.native(params), params.max_steps_in_episode
        observation, native, *rest = self.advance(env, key, state, action, limit)
        return observation, SuiteState(native, state.time + 1), *rest

    def observation_space(self, params: PyTree) -> spaces.Space:
        first = jax.eval_shape(lambda: self.reset_env(jax.random.key(0), params)[0])
        boxes = [spaces.Box(-np.inf, np.inf, x.shape, x.dtype) for x in jax.tree.leaves(first)]
        return boxes[0] if len(boxes) == 1 else spaces.Tuple(boxes)


def constructor_options(
    constructor: Any, given: Mapping[str, Any], but: Collection[str]
) -> dict[str, Any]:
    """A static setting for each argument whose `given` or default value is a number or a string."""
    is_suites_own = constructor.__module__.startswith(("brax.", "jumanji."))
    options, owner = {}, getattr(constructor, "__name__", "the function")
    for name, argument in inspect.signature(constructor).parameters.items():
        value = given.get(name, argument.default)
        if name in but or not isinstance(value, bool | int | float | str):
            continue
        rule: dict[str, Any] = {}
        if type(value) is int and argument.annotation not in (int, "int"):
            rule = {"kind": float}  # a weight may have a default such as 1
        elif type(value) is int and is_suites_own:
            rule = {"low": 1}  # the suites' own integers are all sizes or counts
        doc = f"The argument `{name}` of {owner}; see its own manual."
        options[name] = settings.setting(value, doc, static=True, **rule)
    return options
