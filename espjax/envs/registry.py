"""Environments by name: gymnax's, ours, other suites', and any passed to `gymnax.register`."""

import functools
from typing import Any

import gymnax

from espjax.envs import suites
from espjax.envs.grid_world import GridWorld
from espjax.envs.lunar_lander import LunarLander
from espjax.envs.tug_of_war import TugOfWar
from espjax.errors import InputError, match_name

_OURS = {"GridWorld-v0": GridWorld, "LunarLander-v3": LunarLander, "TugOfWar-v0": TugOfWar}


def names() -> list[str]:
    """The names of all environments but those of other suites, which `suites.names` gives.

    Returns:
        gymnax's names, any that you gave to `gymnax.register`, and espjax's own.
    """
    return [*gymnax.registered_envs, *_OURS]


def is_known(name: str) -> bool:
    """Whether a name is enough to make an environment, given the extra that it needs.

    Args:
        name: in its registered spelling.
    """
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
        name: One of `names()`, or `SUITE/NAME` for brax, navix, jumanji and pgx. Case, hyphens
            and underscores do not matter.

    Returns:
        The environment, which is the same object at every call, and its parameters.
    """
    env = _instance(canonical(name))
    return env, env.default_params


@functools.cache
def _instance(name: str) -> Any:
    # Environments compare by identity, so a second instance would compile everything again.
    try:
        if name not in names():
            return suites.make(name)
        return _OURS[name]() if name in _OURS else gymnax.make(name)[0]
    except OSError as error:
        raise InputError(f"{name} could not read or download its data: {error}") from error
