"""One step of a gymnax environment, with all that gymnax's own reset discards.

Learning needs the last observation of an episode as the outermost wrapper would show it, and needs
to tell a time limit from a real end. Many wrappers report neither: they leave
`info["final_observation"]` as it was, or have the five values of gymnax 0.0.9. So a user's wrapper
is called again, to see what it would have returned had the episode gone on. The step inside it is
then replayed from `info`. It is computed again only if the wrapper drops that, or takes several.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment

from espjax._jax.batches import across_runs
from espjax.envs import time_limits
from espjax.envs.resets import only_where_done
from espjax.envs.wrapping import defines, inner_name, innermost_state, is_built_in, rebuilt
from espjax.errors import InputError
from espjax.types import PyTree

LAST = "before_reset"  # the key in `info` of the whole step, as it was before any reset


class Ending(enum.Enum):
    """What a wrapper is shown where an episode ends."""

    RESET = enum.auto()  # the truth: both flags, and the start of the next episode
    HIDDEN = enum.auto()  # no flag, and the last observation and state
    NATURAL = enum.auto()  # the same, but a termination is flagged


class Stepped(NamedTuple):
    """What gymnax's `step` returns. `info` also has the innermost `final_state`, where known."""

    observation: PyTree
    state: PyTree
    reward: Any
    terminated: jax.Array
    truncated: jax.Array
    info: dict[str, Any]

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated

    def flagged(self, terminated: Any, truncated: Any) -> "Stepped":
        flags = {"terminated": _flag(terminated), "truncated": _flag(truncated)}
        return self._replace(**flags, info=self.info | flags)

    def shown(self, ending: Ending) -> "Stepped":
        return self.flagged(self.terminated if ending is Ending.NATURAL else False, False)


@functools.lru_cache(maxsize=64)
def stepper(env: Any) -> "Core | Layer":
    """What steps `env`, with its wrappers as they are."""
    if isinstance(env, Environment) and not defines(env, "step"):
        return Core(env)
    if name := inner_name(env):
        return Layer(env, stepper(vars(env)[name]), lambda view: rebuilt(env, **{name: view}))
    if not (isinstance(env, Environment) and defines(env, "step_env")):
        return Layer(env, None, lambda _: env)
    # A subclass that overrides `step` is a wrapper around `super().step`.
    core, kind = Core(env), type(type(env).__name__, (type(env), _Inherited), {})
    return Layer(env, core, lambda view: rebuilt(core.env, kind, _inherited=view), inherits=True)


class Core:
    """Steps by `step_env` and `reset_env`."""

    def __init__(self, env: Any) -> None:
        self.env = time_limits.modernized(env)
        self.fresh = jax.jit(lambda key, params: tuple(self.env.reset_env(key, params)))

    def step(
        self,
        key: jax.Array,
        state: PyTree,
        action: Any,
        params: PyTree,
        ending: Ending = Ending.RESET,
    ) -> Stepped:
        step_key, reset_key = jax.random.split(key)
        values = self.env.step_env(step_key, state, action, params)
        if len(values) != 5:
            raise InputError(
                f"{type(self.env).__name__}.step_env returns {len(values)} values; return "
                "observation, state, reward, terminated and info."
            )
        final, (reward, flag, info) = jax.tree.map(jnp.asarray, tuple(values[:2])), values[2:]

        def flag_under(other: PyTree) -> jax.Array:
            return _flag(self.env.step_env(step_key, state, action, other)[3])

        flags = time_limits.flags(self.env, _flag(flag), final[1], action, params, flag_under)
        kept = {"final_observation": final[0], "final_state": innermost_state(self.env, final[1])}
        last = Stepped(final[0], final[1], reward, *flags, {**(info or {}), **kept}).flagged(*flags)
        if ending is not Ending.RESET:
            return last.shown(ending)

        def restarted(fresh: PyTree) -> PyTree:
            return cast(where(last.done, fresh, final), kinds)

        def if_needed() -> PyTree:
            """Most steps end no episode in the whole batch, and then a CPU resets nothing."""
            if getattr(self.env, "costly_reset", False):
                given, last_seen = (reset_key, params), cast(final, kinds)
                return only_where_done(
                    lambda *given: cast(self.fresh(*given), kinds), last.done, given, last_seen
                )
            needed = across_runs(jnp.any, last.done)
            return jax.lax.cond(needed, lambda: restarted(draw()), lambda: cast(final, kinds))

        draw = functools.partial(self.fresh, reset_key, params)
        drawn = draw()  # out here, where it can be hoisted
        kinds = common_kinds(self.env, drawn, final)
        observation, state = jax.lax.platform_dependent(
            cpu=if_needed, default=lambda: restarted(drawn)
        )
        return last._replace(observation=observation, state=state, info=last.info | {LAST: last})


class Layer:
    """Steps by a `step` of its own, around an `inner` one unless that cannot be reached."""

    def __init__(
        self,
        env: Any,
        inner: "Core | Layer | None",
        around: Callable[[Any], Any],  # a copy of `env` that holds the given environment
        inherits: bool = False,  # it has the state and actions of `inner`
    ) -> None:
        self.env, self.inner, self.around, self.inherits = env, inner, around, inherits
        self.takes_five = self.gives_five = False  # found out by the first step

    def step(
        self,
        key: jax.Array,
        state: PyTree,
        action: Any,
        params: PyTree,
        ending: Ending = Ending.RESET,
    ) -> Stepped:
        asked = functools.partial(self.as_written, key, state, action, params)
        real = asked(ending)
        if ending is not Ending.RESET:
            final = _where_told(real.done, real, real)
            info = real.info | {"final_observation": final}
            return real._replace(observation=final, info=info).shown(ending)
        inner = real.info.pop(LAST, None)
        if self.inner and isinstance(inner, Stepped) and not jnp.ndim(inner.terminated):
            replay = _Replay(self.inner.env, inner)
            if is_built_in(self.env) or replay.count(asked) == 1:
                asked = functools.partial(asked, inner=replay)
        if self.gives_five:
            said = [real.info.get(name, False) for name in ("truncated", "terminated")]
            cut = ~asked(Ending.NATURAL).done | (_flag(said[0]) & ~_flag(said[1]))
            real = real.flagged(real.done & ~cut, real.done & cut)
        later, info = asked(Ending.HIDDEN), real.info
        if not is_built_in(self.env):
            # Its own report counts if it ended the episode itself, or keeps the report in step.
            trusted = later.done | equal(later.info.get("final_observation"), later.observation)
            final = where(real.done, _where_told(trusted, real, later), real.observation)
            known = {"final_state": innermost_state(self.env, later.state)} if self.inner else {}
            info = known | info | {"final_observation": final}
        last = real._replace(observation=info["final_observation"], state=later.state, info=info)
        return real._replace(info=info | {LAST: last})

    def as_written(
        self,
        key: jax.Array,
        state: PyTree,
        action: Any,
        params: PyTree,
        ending: Ending,
        inner: "_Replay | None" = None,
    ) -> Stepped:
        """Its own `step`. Of five values, the one flag stands as `terminated`."""
        values = self._values(inner or self.inner, ending, key, state, action, params)
        if len(values) not in (5, 6) or not isinstance(values[-1], Mapping):
            raise InputError(
                f"{type(self.env).__name__}.step must return observation, state, reward, "
                "terminated, truncated and a dictionary, or one flag in place of the two."
            )
        self.gives_five, info = len(values) == 5, dict(values[-1])
        if self.inner and self.inherits and "final_state" not in info:
            info = self.inner.step(key, state, action, params, ending).info | info
        flags = _flag(values[3]), _flag(False if self.gives_five else values[4])
        return Stepped(values[0], values[1], values[2], *flags, info)

    def _values(self, inner: Any, ending: Ending, *arguments: Any) -> tuple:
        """Only calling it shows how many values it expects of the environment inside."""
        if not self.takes_five:
            try:
                values = self.around(View(inner, ending, False)).step(*arguments)
                if isinstance(values[-1], Mapping):
                    return values
            except ValueError as error:
                if "too many values to unpack" not in str(error):
                    raise
        values, self.takes_five = self.around(View(inner, ending, True)).step(*arguments), True
        return values


@dataclasses.dataclass
class _Replay:
    """Stands in for an environment whose step is known already."""

    env: Any
    last: Stepped
    calls: int = 0

    def step(self, *arguments: Any) -> Stepped:
        self.calls += 1
        return self.last.shown(ending=arguments[-1])

    def count(self, step: Callable[..., Stepped]) -> int:
        """How often a wrapper's step asks. Only the last of several inner steps is known."""
        with jax.disable_jit():  # so that a `scan` takes each of its turns
            jax.eval_shape(lambda: step(Ending.HIDDEN, inner=self).reward)
        return self.calls


class View:
    """What a wrapper holds in place of its environment."""

    def __init__(self, inner: Any, ending: Ending, five: bool) -> None:
        self._inner, self._ending, self._five = inner, ending, five

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner.env, name)

    def step(self, key: jax.Array, state: PyTree, action: Any, params: PyTree = None) -> tuple:
        params = self.default_params if params is None else params
        step = self._inner.step(key, state, action, params, self._ending)
        return (*step[:3], step.done, step.info) if self._five else tuple(step)


class _Inherited(Environment):
    _inherited: View

    def step(self, *arguments: Any, **named: Any) -> Any:
        return self._inherited.step(*arguments, **named)


def common_kinds(env: Any, first: PyTree, later: PyTree) -> PyTree:
    """The shapes of an observation and a state, with types that hold a reset's and a step's."""
    name = type(env).__name__
    structure: Any = jax.tree.structure(first)
    if structure != jax.tree.structure(later):
        raise InputError(
            f"{name} resets to the observation and state {structure}, but steps to "
            f"{jax.tree.structure(later)}; give both the same parts."
        )

    def common(path: Any, one: Any, other: Any) -> jax.ShapeDtypeStruct:
        if one.shape != other.shape:
            part = ("observation", "state")[path[0].idx] + jax.tree_util.keystr(path[1:])
            raise InputError(
                f"{name}'s {part} has shape {one.shape} after a reset, but {other.shape} after a "
                "step; give both the same."
            )
        same = one.dtype == other.dtype
        return jax.ShapeDtypeStruct(one.shape, one.dtype if same else jnp.result_type(one, other))

    return jax.tree.map_with_path(common, first, later)


def cast(tree: PyTree, like: PyTree) -> PyTree:
    """With the types of `like`, none of them weak: those would change, and so recompile."""
    return jax.tree.map(lambda array, model: jnp.asarray(array).astype(model.dtype), tree, like)


def where(condition: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def equal(one: PyTree, other: PyTree) -> jax.Array:
    if not _alike(one, other):
        return _flag(False)
    return jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, one, other))).all()


def _alike(one: PyTree, other: PyTree) -> bool:
    def form(tree: PyTree) -> tuple:
        return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

    return form(one) == form(other)


def _where_told(trusted: jax.Array, telling: Stepped, showing: Stepped) -> PyTree:
    """The final observation that one step reports if `trusted`, else what the other shows."""
    told, shown = telling.info.get("final_observation"), jax.tree.map(jnp.asarray, showing[0])
    return cast(where(trusted, told, shown), shown) if _alike(told, shown) else shown


def _flag(value: Any) -> jax.Array:
    return jnp.asarray(value, bool).reshape(())
