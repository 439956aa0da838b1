"""Looking inside gymnax wrappers: what each one holds, and which methods it defines itself."""

from typing import Any

import jax
from gymnax.environments.environment import Environment, EnvState

from espjax.types import PyTree

_LIBRARIES = ("gymnax.", "espjax.")


def is_gymnax_like(env: Any) -> bool:
    return all(hasattr(env, part) for part in ("reset", "step", "action_space"))


def is_built_in(env: Any) -> bool:
    """Whether its class is gymnax's or espjax's, and so follows gymnax's interface."""
    return type(env).__module__.startswith(_LIBRARIES)


def is_all_built_in(env: Any) -> bool:
    """Whether the environment and all of its wrappers are built in."""
    return all(map(is_built_in, layers(env)))


def is_gymnaxs(env: Any) -> bool:
    """Whether the environment and all of its wrappers come with gymnax."""
    return all(type(layer).__module__.startswith("gymnax.") for layer in layers(env))


def defines(env: Any, method: str) -> bool:
    """Whether its class overrides this method of gymnax's base class."""
    return getattr(type(env), method, None) not in (None, getattr(Environment, method))


def inner_name(env: Any) -> str | None:
    """The attribute in which a wrapper holds its environment, or None if it is no wrapper."""
    if "_env" in vars(env):
        return "_env"
    if isinstance(env, Environment) and (defines(env, "step_env") or not defines(env, "step")):
        return None
    held = [name for name, value in vars(env).items() if is_gymnax_like(value)]
    return held[0] if len(held) == 1 else None


def layers(env: Any) -> list[Any]:
    """The wrappers from the outside in, and last the environment itself."""
    name = inner_name(env)
    return [env, *layers(vars(env)[name])] if name else [env]


def innermost(env: Any) -> Any:
    """The environment inside all wrappers that hold it as `_env`, as gymnax's do."""
    return innermost(env._env) if "_env" in vars(env) else env


def innermost_state(env: Any, state: PyTree) -> PyTree:
    """The environment's own state inside its wrappers' states. Most keep it as `env_state`."""
    wrappers = layers(env)[:-1]
    for _ in wrappers:
        state = getattr(state, "env_state", state)
    if not wrappers:
        return state
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, EnvState))
    found = [part for part in parts if isinstance(part, EnvState)]
    return found[0] if len(found) == 1 else state


def rebuilt(env: Any, kind: type | None = None, /, **attributes: Any) -> Any:
    """A copy with other attributes. `copy.copy` recurses for ever in a wrapper's `__getattr__`."""
    made: Any = object.__new__(kind or type(env))
    vars(made).update(vars(env), **attributes)
    return made


def untraced_copy(env: Any) -> Any:
    """A copy of the user's layers, which JAX will trace afresh.

    gymnax compiles `reset` once for each object, and so would miss an edit made in place.
    """
    if is_all_built_in(env):
        return env
    name = inner_name(env)
    return rebuilt(env, **({name: untraced_copy(vars(env)[name])} if name else {}))


class Revision:
    """The attributes and methods that an environment and its wrappers have at this moment.

    Two revisions are equal if nothing was assigned to those objects or their classes in between.
    """

    def __init__(self, env: Any) -> None:
        holders = layers(env)
        classes = [kind for layer in holders for kind in type(layer).__mro__[:-1]]
        holders += [kind for kind in classes if not kind.__module__.startswith(_LIBRARIES)]
        members = [member for holder in holders for member in vars(holder).items()]
        # The values are kept so that no other object can take over their ids.
        self._values = [value for name, value in members if not name.startswith("__")]
        self._ids = tuple(map(id, self._values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Revision) and self._ids == other._ids

    def __hash__(self) -> int:
        return hash(self._ids)

    def __getstate__(self) -> dict[str, Any]:
        return {"_ids": ()}  # ids mean nothing in another process
