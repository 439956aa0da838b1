"""Finding one's way through gymnax wrappers: what each holds, and what it defines itself."""

from typing import Any

import jax
from gymnax.environments.environment import Environment, EnvState

from espjax.types import PyTree


def is_gymnax_like(env: Any) -> bool:
    return all(hasattr(env, part) for part in ("reset", "step", "action_space"))


def is_built_in(env: Any) -> bool:
    """Whether its class is gymnax's or espjax's, and so keeps to gymnax's interface."""
    return type(env).__module__.startswith(("gymnax.", "espjax."))


def is_gymnaxs(env: Any) -> bool:
    """Whether it is one of gymnax's own environments, in none but gymnax's own wrappers."""
    return all(type(layer).__module__.startswith("gymnax.") for layer in layers(env))


def defines(env: Any, method: str) -> bool:
    """Whether its class has this method, other than from gymnax's base class."""
    return getattr(type(env), method, None) not in (None, getattr(Environment, method))


def inner_name(env: Any) -> str | None:
    """The attribute in which a wrapper holds its environment. None if it is no wrapper."""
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
    """The environment inside any wrappers of gymnax's own form."""
    return innermost(env._env) if "_env" in vars(env) else env


def innermost_state(env: Any, state: PyTree) -> PyTree:
    """The state inside those of any wrappers, most of which keep it as `env_state`."""
    wrappers = layers(env)[:-1]
    for _ in wrappers:
        state = getattr(state, "env_state", state)
    if not wrappers:
        return state
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, EnvState))
    found = [part for part in parts if isinstance(part, EnvState)]
    return found[0] if len(found) == 1 else state


def rebuilt(env: Any, kind: type | None = None, /, **attributes: Any) -> Any:
    """A copy with other attributes. `copy.copy` would trip over a wrapper's `__getattr__`."""
    made: Any = object.__new__(kind or type(env))
    vars(made).update(vars(env), **attributes)
    return made
