"""Environments by name: gymnax's, ours, other suites', and any passed to `gymnax.register`."""

import operator
import pkgutil
from typing import Any

import gymnax

from espjax.envs import suites
from espjax.errors import InputError, match_name

_OURS = {  # each is imported when it is first made
    "GridWorld-v0": "espjax.envs.grid_world:GridWorld",
    "LunarLander-v3": "espjax.envs.lunar_lander:LunarLander",
    "TugOfWar-v0": "espjax.envs.tug_of_war:TugOfWar",
}
# By name, what was registered and the environment made from it. Environments compare by identity,
# so a second instance would compile everything again.
_made: dict[str, tuple[tuple, Any]] = {}


def names() -> list[str]:
    """The names of all environments but those of other suites, which `suites.names` gives.

    Returns:
        gymnax's names, any that you gave to `gymnax.register`, and espjax's own.
    """
    return [*gymnax.registered_envs, *_OURS]


def is_known(name: str) -> bool:
    """Whether a name, in its registered spelling, is one of `names()` or belongs to a suite."""
    return name in names() or name.partition("/")[0] in suites.EXAMPLES


def canonical(name: str) -> str:
    """The registered spelling of a name."""
    if "/" in name and name not in names():
        return suites.canonical(name)
    for suite in suites.EXAMPLES:
        if name.lower().startswith(suite) and name not in names():
            example = suites.EXAMPLES[suite]
            raise InputError(f"Unknown environment {name!r}; {suite}'s are named like {example}.")
    return match_name("environment", name, names())


def make(name: str) -> tuple[Any, Any]:
    """A gymnax environment and its default parameters.

    Args:
        name: One of `names()`, or `SUITE/NAME` for brax, navix, jumanji, pgx and gymnasium.
            Case, hyphens and underscores do not matter.

    Returns:
        The environment and its parameters. The environment is the same object at every call,
        until something else is registered under its name.
    """
    name = canonical(name)
    entry = _entry(name)
    if name not in _made or not all(map(operator.is_, entry, _made[name][0])):
        _made[name] = entry, _construct(name)
    env = _made[name][1]
    return env, env.default_params


def _entry(name: str) -> tuple:
    """The objects that are registered under a name now."""
    if name in _OURS:
        return ()
    return (gymnax.registration._registry[name],) if name in names() else suites.entry(name)


def _construct(name: str) -> Any:
    try:
        if name in _OURS:
            return pkgutil.resolve_name(_OURS[name])()
        return gymnax.make(name)[0] if name in names() else suites.make(name)
    except OSError as error:
        raise InputError(f"{name} could not read or download its data: {error}") from error
