"""Finding out how to step an environment, by tracing one step through all of its wrappers.

Each layer is examined with the arguments that the wrapper around it really passes, as a wrapper
may have states, actions and parameters of its own.
"""

from collections.abc import Mapping
from typing import Any

import jax
from gymnax.environments.environment import Environment

from espjax.envs import wrapping
from espjax.envs.adapter import stepping
from espjax.envs.adapter.stepping import Arguments, Convention, Ending, InnerStep, OwnStep, Stepped
from espjax.envs.adapter.time_limits import TimeLimit, modernized
from espjax.errors import InputError


def find(env: Any, arguments: Arguments) -> Convention:
    """The convention of `env` and of each layer inside it. Call this while tracing."""
    if isinstance(env, Environment) and not wrapping.defines(env, "step"):
        return _of_step_env(env, arguments)
    inner = stepping.inner_env(env)
    find_inner = _of_step_env if inner is env else find
    inner_convention: Convention | None = None

    def inner_step(arguments: Arguments) -> Stepped:
        nonlocal inner_convention
        inner_convention = inner_convention or find_inner(inner, arguments)
        return stepping.step(inner, inner_convention, arguments)

    takes_five, values = _first_call(env, inner_step, arguments)
    if len(values) not in (5, 6) or not isinstance(values[-1], Mapping):
        raise InputError(
            f"{type(env).__name__}.step must return observation, state, reward, terminated, "
            "truncated and a dictionary, or one flag in place of the two."
        )
    if inner is env and not inner_convention:  # a subclass that does not call `super().step`
        inner_convention = _of_step_env(env, arguments)
    passed_on = values[-1].get(stepping.BEFORE_RESET)
    can_replay = (
        inner_convention is not None
        and isinstance(passed_on, Stepped)
        and passed_on.terminated.ndim == 0  # a `scan` would have stacked several
        and _count_inner_steps(env, takes_five, arguments, passed_on) == 1
    )
    return OwnStep(inner_convention, takes_five, len(values) == 5, can_replay)


def _of_step_env(env: Any, arguments: Arguments) -> TimeLimit:
    if not wrapping.is_built_in(env) and (count := len(modernized(env).step_env(*arguments))) != 5:
        raise InputError(
            f"{type(env).__name__}.step_env returns {count} values; return observation, state, "
            "reward, terminated and info."
        )
    return TimeLimit.of(env, *arguments)


def _first_call(env: Any, inner_step: InnerStep, arguments: Arguments) -> tuple[bool, tuple]:
    """Whether a wrapper expects five values from the step inside it, and what it returns.

    Python does not say how many values a function will unpack, so the wrapper is offered today's
    six. One written for gymnax 0.0.9 then fails to unpack them, or mistakes a flag for `info`.
    """
    try:
        values = stepping.rewired(env, inner_step, takes_five=False).step(*arguments)
        if isinstance(values[-1], Mapping):
            return False, values
    except ValueError as error:
        if "too many values to unpack" not in str(error):
            raise
    return True, stepping.rewired(env, inner_step, takes_five=True).step(*arguments)


def _count_inner_steps(env: Any, takes_five: bool, arguments: Arguments, known: Stepped) -> int:
    calls = []

    def inner_step(arguments: Arguments) -> Stepped:
        calls.append(arguments)
        return known.hiding(Ending.HIDDEN)

    with jax.disable_jit():  # so that a `scan` calls its body once for each turn
        stepping.rewired(env, inner_step, takes_five).step(*arguments)
    return len(calls)
