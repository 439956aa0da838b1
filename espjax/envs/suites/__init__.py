"""The environments of other suites, named `SUITE/NAME`.

Each suite is an extra of its own name, and is imported only when one of its environments is asked
for. Its module here has four functions:

- `names()` lists its environments.
- `refusal(name)` says why espjax cannot train on one, or is empty if it can.
- `entry(name)` gives the objects that the suite has registered under the name.
- `make(name)` gives a gymnax environment.
"""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from espjax.errors import InputError, match_name

# Each suite, with an environment that PPO's preset learns quickly.
EXAMPLES = {
    "brax": "brax/inverted_pendulum",
    "navix": "navix/Navix-Empty-5x5-v0",
    "jumanji": "jumanji/Game2048-v1",
    "pgx": "pgx/minatar-breakout",
    "gymnasium": "gymnasium/CartPole-v1",
}


def is_installed(suite: str) -> bool:
    """Whether a suite's package is there. This does not import it."""
    return importlib.util.find_spec(suite) is not None


def install_command(suite: str) -> str:
    """The command that installs a suite."""
    return f"pip install 'espjax[{suite}]'"


def names(suite: str) -> list[str]:
    """The full names of a suite's environments on which espjax can train.

    Args:
        suite: `"brax"`, `"navix"`, `"jumanji"`, `"pgx"` or `"gymnasium"`.

    Returns:
        Names such as `"brax/ant"`.
    """
    suite = match_name("suite", suite, EXAMPLES)
    module = _module(suite)
    return [f"{suite}/{name}" for name in module.names() if not module.refusal(name)]


def canonical(name: str) -> str:
    """The suite's own spelling of `SUITE/NAME`."""
    suite = match_name("suite", name.partition("/")[0], EXAMPLES)
    return match_name("environment", name, (f"{suite}/{own}" for own in _module(suite).names()))


def entry(name: str) -> tuple:
    """The objects that are registered under a canonical name now."""
    suite, _, own = name.partition("/")
    return _module(suite).entry(own)


def make(name: str) -> Any:
    """The gymnax environment for a canonical name."""
    suite, _, own = name.partition("/")
    module = _module(suite)
    if reason := module.refusal(own):
        raise InputError(f"{name} {reason}. `espjax list {suite}` shows the ones to choose from.")
    return module.make(own)


def is_simulator(env: Any) -> bool:
    """Whether this is a Gymnasium environment."""
    return _is_gymnasiums(type(env))


def makes_simulators(env: Any) -> bool:
    """Whether this is a class of Gymnasium environments, or a function, which must make one."""
    return (
        _is_gymnasiums(env)
        if isinstance(env, type)
        else inspect.isroutine(env) or isinstance(env, functools.partial)
    )


def hosted(factory: Callable[..., Any]) -> Any:
    """The gymnax environment that steps the Gymnasium environments of a function or a class."""
    return _module("gymnasium").of_factory(factory)


def _is_gymnasiums(kind: type) -> bool:
    return any(base.__module__.startswith("gymnasium.") for base in kind.__mro__)


def _module(suite: str) -> ModuleType:
    if not is_installed(suite):
        raise InputError(f"{suite}'s environments need an extra: {install_command(suite)}")
    try:
        return importlib.import_module(f"{__name__}.{suite}")
    except (ImportError, AttributeError) as error:  # it may use something that JAX has removed
        raise InputError(
            f"{suite} is installed, but importing it failed: {error}. To get versions that work "
            f"together: {install_command(suite)}"
        ) from error
