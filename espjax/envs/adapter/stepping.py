"""One step of a gymnax environment, keeping what gymnax's automatic reset would discard.

At the end of an episode, learning needs the last observation as the outermost wrapper would show
it, and needs to tell a time limit from a real end. Many wrappers report neither: they leave
`info["final_observation"]` unchanged, or return the five values of gymnax 0.0.9. So a user's
wrapper is called a second time with the ending hidden from it, and what it returns then is the
last observation. For most wrappers that second call reuses the result of the step inside.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment

from espjax._jax.batches import across_runs, map_where
from espjax.envs import wrapping
from espjax.envs.adapter import hosting, time_limits, trees
from espjax.envs.adapter.time_limits import TimeLimit
from espjax.types import PyTree

BEFORE_RESET = "before_reset"  # the key in `info` of the whole step as it was before any reset
_RESET_BLOCKS = 4  # more blocks would each cost more to start than they save


@dataclasses.dataclass(frozen=True)
class OwnStep:
    """How to call the `step` of a wrapper, or of an environment that overrides gymnax's."""

    inner: "Convention | None"  # of the step that it calls, or None if we cannot reach one
    takes_five: bool  # it expects one `done` flag from that step, as in gymnax 0.0.9
    gives_five: bool  # it returns one `done` flag itself
    can_replay: bool  # it calls that step exactly once, and passes its `info` on


Convention = TimeLimit | OwnStep  # the first is for an environment that keeps gymnax's `step`


class Ending(enum.Enum):
    """What a wrapper is shown at the end of an episode."""

    RESET = enum.auto()  # as in gymnax: both flags, and the start of the next episode
    HIDDEN = enum.auto()  # the last observation and state, with neither flag set
    TERMINATION_ONLY = enum.auto()  # the same, but with the true `terminated`
    FORCED = enum.auto()  # as `RESET`, but the episode is truncated now even if it would go on

    @property
    def resets(self) -> bool:
        return self in (Ending.RESET, Ending.FORCED)


class Arguments(NamedTuple):
    """What gymnax's `step` takes."""

    key: jax.Array
    state: PyTree
    action: Any
    params: PyTree


class Stepped(NamedTuple):
    """What gymnax's `step` returns. Where it is known, `info` also has the inner `final_state`."""

    observation: PyTree
    state: PyTree
    reward: Any
    terminated: jax.Array
    truncated: jax.Array
    info: dict[str, Any]

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated

    def with_flags(self, terminated: Any, truncated: Any) -> "Stepped":
        flags = {"terminated": _flag(terminated), "truncated": _flag(truncated)}
        return self._replace(**flags, info=self.info | flags)

    def hiding(self, ending: Ending) -> "Stepped":
        """This step, without the flags that `ending` hides."""
        return self.with_flags(ending is Ending.TERMINATION_ONLY and self.terminated, False)


InnerStep = Callable[[Arguments], Stepped]


def step(
    env: Any, convention: Convention, arguments: Arguments, ending: Ending = Ending.RESET
) -> Stepped:
    """One step, with the right flags and `info["final_observation"]`."""
    if isinstance(convention, TimeLimit):
        last = _step_env(time_limits.modernized(env), convention, arguments)
        if ending is Ending.FORCED:
            last = last.with_flags(last.terminated, True)
        return _reset_if_done(env, last, arguments) if ending.resets else last.hiding(ending)
    result = call_wrapper(env, convention, arguments, ending)
    if ending.resets:
        return _corrected(env, convention, arguments, result)
    # If the wrapper ended the episode itself, it has reset, and only its `info` shows the end.
    final = _reported_or_shown(result.done, result, result.observation)
    info = result.info | {"final_observation": final}
    return result._replace(observation=final, info=info).hiding(ending)


def shows_final_state(convention: Convention | None) -> bool:
    """Whether we reach `step_env`, and so see the state from before a reset."""
    if isinstance(convention, OwnStep):
        return shows_final_state(convention.inner)
    return convention is not None


# Environments that keep gymnax's `step`.


def _step_env(env: Any, limit: TimeLimit, arguments: Arguments) -> Stepped:
    """A step without any reset."""
    key, state, action, params = arguments
    advance = functools.partial(env.step_env, jax.random.split(key)[0], state, action)
    observation, state, reward, flag, info = advance(params)
    observation, state = jax.tree.map(jnp.asarray, (observation, state))
    flags = limit.flags(env, _flag(flag), state, params, lambda other: _flag(advance(other)[3]))
    final = {"final_observation": observation, "final_state": wrapping.innermost_state(env, state)}
    return Stepped(observation, state, reward, *flags, {**(info or {}), **final}).with_flags(*flags)


@functools.partial(jax.jit, static_argnums=0)
def _reset_env(env: Any, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
    return tuple(env.reset_env(key, params))


def _reset_if_done(env: Any, last: Stepped, arguments: Arguments) -> Stepped:
    inputs, final = (jax.random.split(arguments.key)[1], arguments.params), last[:2]
    info = last.info | {BEFORE_RESET: last}
    if hosting.is_hosted(env):  # Only the host can start just the episodes that ended.
        observation, state = env.restarted(last.done, last.state, *inputs)
        return last._replace(observation=observation, state=state, info=info)
    drawn = _reset_env(env, *inputs)  # outside any `cond`, so that a rollout can hoist it
    types = trees.common_types(env, drawn, final)

    def reset(key: jax.Array, params: PyTree) -> PyTree:
        return trees.cast(_reset_env(env, key, params), types)

    def restarted(fresh: PyTree) -> PyTree:
        return trees.cast(trees.where(last.done, fresh, final), types)

    def only_if_needed() -> PyTree:
        """Most steps end no episode in the whole batch, and then a CPU skips the reset."""
        unchanged = trees.cast(final, types)
        if getattr(env, "costly_reset", False):
            return only_where_done(reset, last.done, inputs, unchanged)
        needed = across_runs(jnp.any, last.done)
        return jax.lax.cond(needed, lambda: restarted(reset(*inputs)), lambda: unchanged)

    observation, state = jax.lax.platform_dependent(
        cpu=only_if_needed, default=lambda: restarted(drawn)
    )
    return last._replace(observation=observation, state=state, info=info)


def only_where_done(
    reset: Callable[..., PyTree], done: jax.Array, inputs: tuple, final: PyTree
) -> PyTree:
    """`reset(*inputs)` if `done`, else `final`.

    Under `vmap` a plain `cond` would reset the whole batch. This gathers the ended episodes and
    resets a quarter of the batch at a time, which is faster where a reset is costly, as in
    rigid-body physics.
    """

    @jax.custom_batching.custom_vmap
    def one(done: jax.Array, inputs: tuple, final: PyTree) -> PyTree:
        return jax.lax.cond(done, lambda: reset(*inputs), lambda: final)

    @one.def_vmap
    def batch(size: int, batched: Any, done: jax.Array, inputs: tuple, final: PyTree) -> tuple:
        def whole(array: jax.Array, has_rows: bool) -> jax.Array:
            return array if has_rows else jnp.broadcast_to(array, (size, *array.shape))

        def fresh(row: jax.Array) -> PyTree:
            return reset(*jax.tree.map(lambda x, has: x[row] if has else x, inputs, batched[1]))

        done, final = jax.tree.map(whole, (done, final), (batched[0], batched[2]))
        result = map_where(jax.vmap(fresh), done, final, -(-size // _RESET_BLOCKS))
        return result, jax.tree.map(lambda _: True, result)

    return one(done, inputs, final)


# Wrappers, and environments with a `step` of their own.


def call_wrapper(
    env: Any,
    convention: OwnStep,
    arguments: Arguments,
    ending: Ending,
    known: Stepped | None = None,
) -> Stepped:
    """What its `step` returns, uncorrected. A single `done` flag is given as `terminated`.

    If the inner step is `known`, as it was before any reset, it is not computed again.
    """

    def inner_step(arguments: Arguments) -> Stepped:
        assert convention.inner
        if known:
            return known.hiding(ending)
        return step(inner_env(env), convention.inner, arguments, ending)

    values = rewired(env, inner_step, convention.takes_five).step(*arguments)
    truncated, info = False if convention.gives_five else values[4], dict(values[-1])
    if inner_env(env) is env and "final_state" not in info:
        # A subclass has the state and actions of its base, so the base's step can fill this in.
        info = inner_step(arguments).info | info
    return Stepped(values[0], values[1], values[2], _flag(values[3]), _flag(truncated), info)


def _corrected(env: Any, convention: OwnStep, arguments: Arguments, result: Stepped) -> Stepped:
    """A wrapper's `result`, with the flags and the final observation that it failed to report."""
    inner = result.info.pop(BEFORE_RESET, None)
    known = inner if convention.can_replay else None
    if convention.gives_five:
        terminates = call_wrapper(env, convention, arguments, Ending.TERMINATION_ONLY, known).done
        said = [_flag(result.info.get(name, False)) for name in ("truncated", "terminated")]
        cut = ~terminates | (said[0] & ~said[1])
        result = result.with_flags(result.done & ~cut, result.done & cut)
    hidden, info = call_wrapper(env, convention, arguments, Ending.HIDDEN, known), result.info
    if not wrapping.is_built_in(env):
        final = _reported_or_shown(reports_final_observation(hidden), result, hidden.observation)
        info = info | {"final_observation": trees.where(result.done, final, result.observation)}
        if shows_final_state(convention):
            info.setdefault("final_state", wrapping.innermost_state(env, hidden.state))
    last = result._replace(observation=info["final_observation"], state=hidden.state, info=info)
    return result._replace(info=info | {BEFORE_RESET: last})


def reports_final_observation(hidden: Stepped) -> jax.Array:
    """Whether to believe a wrapper's `info["final_observation"]`, judged by a `HIDDEN` step.

    We do if it equals the observation that the wrapper returned. We also have to if the wrapper
    ended the episode itself, as nothing else then shows the end.
    """
    return hidden.done | trees.equal(hidden.info.get("final_observation"), hidden.observation)


def _reported_or_shown(believed: jax.Array, result: Stepped, shown: PyTree) -> PyTree:
    """The final observation in `result.info` if it is `believed`, and otherwise `shown`."""
    reported, shown = result.info.get("final_observation"), jax.tree.map(jnp.asarray, shown)
    if not trees.same_shapes(reported, shown):
        return shown
    return trees.cast(trees.where(believed, reported, shown), shown)


def inner_env(env: Any) -> Any:
    """The environment whose step `env.step` builds on, or None if there is none that we can see.

    For a subclass that overrides `step` it is `env` itself, stepped as its base class would.
    """
    if name := wrapping.inner_name(env):
        return vars(env)[name]
    return env if isinstance(env, Environment) and wrapping.defines(env, "step_env") else None


def rewired(env: Any, inner_step: InnerStep, takes_five: bool) -> Any:
    """A copy of `env` whose `step` calls `inner_step` in place of the step inside it."""
    if (inner := inner_env(env)) is None:
        return env
    stand_in = _StandIn(time_limits.modernized(inner), inner_step, takes_five)
    if name := wrapping.inner_name(env):
        return wrapping.rebuilt(env, **{name: stand_in})
    subclass = type(type(env).__name__, (type(env), _RedirectedStep), {})
    return wrapping.rebuilt(time_limits.modernized(env), subclass, _stand_in=stand_in)


class _StandIn:
    """What a wrapper holds in place of its environment. Only `step` differs."""

    def __init__(self, env: Any, inner_step: InnerStep, five_values: bool) -> None:
        self._original, self._inner_step, self._five_values = env, inner_step, five_values

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def step(self, key: jax.Array, state: PyTree, action: Any, params: PyTree = None) -> tuple:
        params = self.default_params if params is None else params
        result = self._inner_step(Arguments(key, state, action, params))
        return (*result[:3], result.done, result.info) if self._five_values else tuple(result)


class _RedirectedStep(Environment):
    """Placed behind a subclass among its bases, this is what its `super().step` reaches."""

    _stand_in: _StandIn

    def step(self, *arguments: Any, **named: Any) -> Any:
        return self._stand_in.step(*arguments, **named)


def _flag(value: Any) -> jax.Array:
    return jnp.asarray(value, bool).reshape(())
