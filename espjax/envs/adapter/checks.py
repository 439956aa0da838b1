"""Checks of a user's environment. Each raises `InputError` for one that would train wrongly."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from espjax.envs import suites, wrapping
from espjax.envs.adapter import actions, stepping, trees
from espjax.envs.adapter.observations import call_user
from espjax.envs.adapter.stepping import Arguments, Convention, Ending, OwnStep, Stepped
from espjax.envs.traits import traits_of
from espjax.errors import InputError
from espjax.types import PyTree

_HOOKS = ("step_env", "reset_env", "get_obs", "observe", "is_terminated", "is_truncated")


def interface(env: Any) -> None:
    """It must be a gymnax environment, and each of its wrappers must have an effect."""
    if suites.is_simulator(env):
        raise InputError(
            f"{env} is one Gymnasium environment, but espjax steps many side by side. Give a "
            'function that makes it, such as lambda: gymnasium.make(...), or "gymnasium/NAME".'
        )
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(env).__mro__):
        raise InputError(f"{env} is written for OpenAI's Gym; move it to Gymnasium.")
    if isinstance(env, type) or not wrapping.is_gymnax_like(env) or not callable(env.action_space):
        hint = f"; did you mean {env.__name__}()?" if isinstance(env, type) else "."
        raise InputError(f"{env!r} is neither a name nor a gymnax environment{hint}")
    for wrapper in wrapping.layers(env)[:-1]:
        idle = [hook for hook in _HOOKS if wrapping.defines(wrapper, hook)]
        if idle and not any(name in dir(wrapper) for name in ("step", "reset")):
            raise InputError(
                f"The wrapper {type(wrapper).__name__} overrides {idle[0]}, which gymnax never "
                "calls on a wrapper; override step and reset, or subclass the environment."
            )


def masks(env: Any, params: PyTree, observation: PyTree, state: PyTree, num_actions: int) -> None:
    """`legal_actions` and `action_mask` must take our arguments, and flag every action."""

    def check(name: str, parameters: str, first: PyTree, *rest: PyTree) -> None:
        if (mask := getattr(traits_of(env), name)) is None:
            return
        call = f"{type(env).__name__}.{name}({parameters})"
        try:
            inspect.signature(mask).bind(first, *rest)
        except TypeError as error:
            raise InputError(
                f"espjax calls {call}, and cannot: {error}. Fix or rename it."
            ) from None
        if name == "legal_actions" and not hasattr(observation, "shape"):
            shape = jax.eval_shape(lambda x: call_user(call, mask, x, (num_actions,)), first).shape
        else:
            shape = jax.eval_shape(lambda *given: jnp.asarray(mask(*given)), first, *rest).shape
        if shape != (num_actions,):
            raise InputError(
                f"{call} has shape {shape}; give a flag for each of {num_actions} actions."
            )

    check("legal_actions", "observation", observation)
    check("action_mask", "state, params", wrapping.innermost_state(env, state), params)


def final_observations(env: Any, convention: Convention, params: PyTree) -> None:
    """A wrapper that truncates episodes must report their last observation, as only it knows."""
    for wrapper, own in _own_steps(env, convention):
        if not wrapping.is_built_in(wrapper) and _truncates_unreported(wrapper, own, params):
            raise InputError(
                f"{type(wrapper).__name__}.step truncates episodes, but its "
                'info["final_observation"] is not the observation that it gives; set that to the '
                "observation before any reset, as values are bootstrapped from it."
            )


def observation_readers(
    env: Any, convention: Convention, params: PyTree, observation: PyTree
) -> bool:
    """No wrapper may change the observations that an inner `legal_actions` or `afterstate` reads.

    Returns:
        Whether a state's index can still be read from the observation. If not, the environment
        only stops being tabular, so that is no reason to refuse it.
    """
    indexed = True
    is_fraction = getattr(observation, "shape", None) == () and observation.dtype.kind == "f"
    for wrapper, own in _own_steps(env, convention):
        if (inner := stepping.inner_env(wrapper)) in (None, wrapper):
            continue
        outside, inside = vars(traits_of(wrapper)), vars(traits_of(inner))
        readers = ("legal_actions", "afterstate", "state_index")
        inherited = [name for name in readers if inside[name] and inside[name] == outside[name]]
        if is_fraction and not wrapping.defines(wrapper, "observation_space"):
            inherited.append("state_index")  # an inherited Discrete space acts as one
        if inherited and not _keeps_observations(wrapper, own, params):
            indexed, name = False, inherited[0]
            if name != "state_index":
                raise InputError(
                    f"The wrapper {type(wrapper).__name__} changes the observations that {name} "
                    f"of the environment inside it reads; give the wrapper its own {name}. A mask "
                    "can also come from action_mask(state, params)."
                )
    return indexed


def try_step(env: Any, params: PyTree, step: Callable[[Arguments], Any]) -> Any:
    """Run `step` once for real, from a reset of `env`."""
    space = env.action_space(params)

    def first(params: PyTree) -> Any:
        key = jax.random.key(0)
        return step(Arguments(key, env.reset(key, params)[1], actions.zero(space), params))

    return jax.jit(first)(params)


def _own_steps(env: Any, convention: Convention | None) -> Iterator[tuple[Any, OwnStep]]:
    """Each layer that has a `step` of its own, from the outside in."""
    while isinstance(convention, OwnStep):
        yield env, convention
        env, convention = stepping.inner_env(env), convention.inner


def _truncates_unreported(wrapper: Any, convention: OwnStep, params: PyTree) -> bool:
    def hidden(arguments: Arguments) -> Stepped:
        return stepping.call_wrapper(wrapper, convention, arguments, Ending.HIDDEN)

    def truncated(key: jax.Array, state: PyTree) -> jax.Array:
        return hidden(Arguments(key, state, actions.zero(space), params)).truncated

    def reports(arguments: Arguments) -> jax.Array:
        result = hidden(arguments)
        return ("final_observation" in result.info) & stepping.reports_final_observation(result)

    space, key = wrapper.action_space(params), jax.eval_shape(jax.random.key, 0)
    state = jax.eval_shape(wrapper.reset, key, params)[1]
    return trees.depends_on(truncated, key, state) and not try_step(wrapper, params, reports)


def _keeps_observations(wrapper: Any, convention: OwnStep, params: PyTree) -> bool:
    """Whether the wrapper returns a made-up observation unchanged."""
    inner = stepping.inner_env(wrapper)

    def made_up(like: jax.Array) -> jax.Array:
        odd = jnp.arange(1, like.size + 1).reshape(like.shape) % 2
        return (1.75 * odd).astype(like.dtype)

    def inner_step(arguments: Arguments) -> Stepped:
        assert convention.inner
        result = stepping.step(inner, convention.inner, arguments, Ending.HIDDEN)
        return result._replace(observation=jax.tree.map(made_up, result.observation))

    def kept(arguments: Arguments) -> jax.Array:
        returned = stepping.rewired(wrapper, inner_step, convention.takes_five).step(*arguments)[0]
        return trees.equal(returned, jax.tree.map(made_up, inner.reset(arguments.key, params)[0]))

    return bool(try_step(wrapper, params, kept))
