"""What an environment really gives, found before training. Its declared spaces may say otherwise.

What cannot be trained on rightly is refused here, by name.
"""

import dataclasses
import functools
import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from espjax.envs import readers, stepping, time_limits
from espjax.envs.observations import Layout
from espjax.envs.stepping import Ending, Layer
from espjax.envs.traits import traits_of
from espjax.envs.wrapping import defines, innermost_state, is_built_in, is_gymnax_like, layers
from espjax.errors import InputError
from espjax.types import PyTree, Spec

_HOOKS = ("step_env", "reset_env", "get_obs", "observe", "is_terminated", "is_truncated")
_READERS = ("legal_actions", "afterstate", "state_index")  # of the observation


@dataclasses.dataclass(frozen=True)
class Form:
    """The shapes and types of an environment's observations and states."""

    layout: Layout
    state_dtypes: tuple[Any, ...]  # of each leaf, if a reset's are too narrow for a step's
    regular: bool  # see `time_limits.is_regular`
    limited: bool  # `max_steps_in_episode` is sure to be enforced
    indexed: bool  # no wrapper has changed the observations that index a table
    rounds_mask: bool  # `legal_actions` reads a part that the agents' array may round


def check_interface(env: Any) -> None:
    """Raise `InputError` unless this is a gymnax environment, whose wrappers all take effect."""
    if any(kind.__module__.partition(".")[0] in ("gym", "gymnasium") for kind in type(env).__mro__):
        raise InputError(
            f"{env} is a Gymnasium environment. It runs in Python, and espjax compiles the "
            "environment together with the agent, so it needs one written in JAX for gymnax; "
            "`espjax list` names those at hand. To train on this one, call the agent's `act` and "
            "`update` from a loop of your own, as scripts/examples/gymnasium_loop.py does."
        )
    if isinstance(env, type) or not is_gymnax_like(env) or not callable(env.action_space):
        hint = f"; did you mean {env.__name__}()?" if isinstance(env, type) else "."
        raise InputError(f"{env!r} is neither a name nor a gymnax environment{hint}")
    for wrapper in layers(env)[:-1]:
        idle = [hook for hook in _HOOKS if defines(wrapper, hook)]
        if idle and not any(name in dir(wrapper) for name in ("step", "reset")):
            raise InputError(
                f"The wrapper {type(wrapper).__name__} overrides {idle[0]}, which gymnax never "
                "calls on a wrapper; override step and reset, or subclass the environment."
            )


def describe(env: Any, params: PyTree) -> tuple[Spec, Form]:
    """What agents are told of the task, and what the adapter needs to know of it."""
    traits, spec = traits_of(env), _actions(env, params)
    try:
        form = _form(env, _Sample(params, env.action_space(params)), jax.enable_x64.value)
    except TypeError as error:
        if not (jax.enable_x64.value and re.search("(int|float)64", str(error))):
            raise
        raise InputError(
            f"{type(env).__name__} mixes 32 and 64 bits in JAX's 64-bit mode; turn jax_enable_x64 "
            f"off, or make its types agree. JAX says: {str(error).splitlines()[0]}"
        ) from error
    layout, count, index = form.layout, 0, None
    if traits.num_states and traits.state_index and form.indexed:
        count = traits.num_states(params)
        index = readers.of_array(layout, "state_index", traits.state_index(params), ())
    elif layout.shape == () and form.indexed:
        space = env.observation_space(params)
        count, index = (space.n, jnp.int32) if isinstance(space, spaces.Discrete) else (0, None)
    mask_shape = (spec.num_actions,)
    return dataclasses.replace(
        spec,
        observation_shape=layout.shape,
        num_states=int(count),
        state_index=index,
        legal_actions=readers.of_array(layout, "legal_actions", traits.legal_actions, mask_shape),
        afterstate=readers.of_array(layout, "afterstate", traits.afterstate, None),
    ), form


def applied(space: Any, action: jax.Array) -> jax.Array:
    """An action [*dimensions] within its bounds, in the type of its space: integers are rounded."""
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    if isinstance(space, spaces.Box) and not jnp.issubdtype(dtype, jnp.floating):
        return jnp.round(action).astype(dtype)
    return action


def _actions(env: Any, params: PyTree) -> Spec:
    space = env.action_space(params)
    if isinstance(space, spaces.Discrete):
        return Spec((), num_actions=int(space.n))
    if not isinstance(space, spaces.Box):
        raise InputError(f"Actions must be gymnax's Discrete or Box, not {type(space).__name__}.")
    low, high = (
        tuple(np.broadcast_to(np.float32(bound), space.shape).ravel().tolist())
        for bound in (space.low, space.high)
    )
    if not np.less_equal(low, high).all():
        raise InputError(f"The actions' low bounds {low} are not all within the high ones {high}.")
    return Spec((), action_low=low, action_high=high)


class _Sample:
    """Parameters and an action to try. Those of the same shapes and types compare equal."""

    def __init__(self, params: PyTree, space: Any) -> None:
        discrete = isinstance(space, spaces.Discrete)
        self.params, self.count = params, int(space.n) if discrete else 0
        self.space, (leaves, structure) = space, jax.tree.flatten(params)
        kinds = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        self._identity = structure, kinds, tuple(space.shape), self.count

    def action(self) -> jax.Array:
        return applied(self.space, jnp.zeros(self.space.shape, "i" if self.count else "f"))

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: Any) -> bool:
        return self._identity == other._identity


@functools.lru_cache(maxsize=256)
def _form(env: Any, sample: _Sample, x64: bool) -> Form:
    traits, params = traits_of(env), sample.params
    kinds = jax.eval_shape(lambda params: tuple(env.reset(jax.random.key(0), params)), params)
    binary, indexed, reset = traits.binary_observations, True, _dtypes(kinds[1])
    built_in = all(map(is_built_in, layers(env)))
    if x64 or not built_in:
        kinds = _settled(env, sample, kinds)
    if not built_in:
        _check_final_observations(env, sample)
        binary = binary and _looks_binary(env, sample)
        indexed = _check_readers(env, sample, kinds[0])
        _check_masks(env, sample, *kinds)
    dtypes = () if _dtypes(kinds[1]) == reset else _dtypes(kinds[1])
    regular = time_limits.is_regular(env, kinds[1])
    limited = built_in and not defines(layers(env)[-1], "is_truncated")
    layout = Layout.of(kinds[0], binary)
    rounds = bool(traits.legal_actions) and _reads_rounded(traits.legal_actions, layout, sample)
    return Form(layout, dtypes, regular, limited, indexed, rounds)


def _reads_rounded(legal_actions: Any, layout: Layout, sample: _Sample) -> bool:
    """Whether a mask reads a part that may be rounded. One of the flat vector never saw more."""

    def mask(these: dict[int, jax.Array]) -> jax.Array:
        parts = (these.get(index, jnp.zeros_like(part)) for index, part in enumerate(layout.parts))
        observation = jax.tree.unflatten(layout.structure, parts)
        try:
            return jnp.asarray(legal_actions(observation)).reshape(sample.count)
        except Exception:
            return jnp.zeros(())

    rounded = {index: layout.parts[index] for index in layout.rounded}
    return bool(rounded) and time_limits.varies(mask, rounded)


def _dtypes(tree: PyTree) -> tuple[Any, ...]:
    return tuple(leaf.dtype for leaf in jax.tree.leaves(tree))


def _settled(env: Any, sample: _Sample, kinds: PyTree) -> PyTree:
    """A field that starts as the integer 0 may become a float, and then make another one."""

    def step(state: PyTree, params: PyTree) -> PyTree:
        return stepping.stepper(env).step(jax.random.key(0), state, sample.action(), params)[:2]

    strong = functools.partial(jax.tree.map, lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype))
    kinds = strong(kinds)
    later = strong(jax.eval_shape(step, kinds[1], sample.params))
    wider = stepping.common_kinds(env, kinds, later)
    return kinds if wider == kinds else _settled(env, sample, wider)


def _check_masks(env: Any, sample: _Sample, observation: PyTree, state: PyTree) -> None:
    def check(name: str, parameters: str, *given: PyTree) -> None:
        if (mask := getattr(traits_of(env), name)) is None:
            return
        call = f"{type(env).__name__}.{name}({parameters})"
        try:
            inspect.signature(mask).bind(*given)
        except TypeError as error:
            raise InputError(
                f"espjax calls {call}, and cannot: {error}. Fix or rename it."
            ) from None
        if name == "legal_actions" and not Layout.of(observation).is_array:
            mask = functools.partial(readers.call, call, mask, (sample.count,))
        shape = jax.eval_shape(lambda *given: jnp.asarray(mask(*given)), *given).shape
        if shape != (sample.count,):
            raise InputError(
                f"{call} has shape {shape}; give a flag for each of {sample.count} actions."
            )

    check("legal_actions", "observation", observation)
    check("action_mask", "state, params", innermost_state(env, state), sample.params)


def _first_step(layer: Any, sample: _Sample, step: Any) -> Any:
    """What `step(key, state, action, params)` gives after a reset of this layer."""

    def first(params: PyTree) -> Any:
        key = jax.random.key(0)
        return step(key, layer.reset(key, params)[1], sample.action(), params)

    return jax.jit(first)(sample.params)


def _looks_binary(env: Any, sample: _Sample) -> bool:
    """A wrapper or a subclass inherits the claim, whatever it makes of the observations."""
    seen = _first_step(env, sample, lambda *given: stepping.stepper(env).step(*given)[0])
    return all(np.isin(part, (0, 1)).all() for part in jax.tree.leaves(seen))


def _own_layers(env: Any, sample: _Sample) -> list[tuple[Layer, _Sample]]:
    """Each `step` that is not gymnax's base class's, with an action that it takes."""
    found, layer = [], stepping.stepper(env)
    while isinstance(layer, Layer):
        found.append((layer, _Sample(sample.params, layer.env.action_space(sample.params))))
        layer = layer.inner  # type: ignore[assignment]
    return found


def _check_final_observations(env: Any, sample: _Sample) -> None:
    """A `step` that cuts episodes short by itself is the only one to know how they ended."""

    def check(layer: Layer, sample: _Sample) -> None:
        def hidden(*given: Any) -> stepping.Stepped:
            return functools.partial(layer.as_written, ending=Ending.HIDDEN)(*given)

        def in_step(*given: Any) -> jax.Array:
            step = hidden(*given)
            told = step.info.get("final_observation")
            return (told is not None) & (step.done | stepping.equal(told, step.observation))

        key = jax.eval_shape(jax.random.key, 0)
        state = jax.eval_shape(layer.env.reset, key, sample.params)[1]
        cuts = time_limits.varies(
            lambda key, state: hidden(key, state, sample.action(), sample.params).truncated,
            key,
            state,
        )
        if cuts and not _first_step(layer.env, sample, in_step):
            raise InputError(
                f"{type(layer.env).__name__}.step truncates episodes, but its "
                'info["final_observation"] is not the observation that it gives; set that to the '
                "observation before any reset, as values are bootstrapped from it."
            )

    for layer, own in _own_layers(env, sample):
        if not is_built_in(layer.env):
            check(layer, own)


def _check_readers(env: Any, sample: _Sample, observation: PyTree) -> bool:
    """Refuse a wrapper that changes what an inner function reads. A table's index is only lost."""
    indexed = True
    fraction = getattr(observation, "shape", None) == () and observation.dtype.kind == "f"
    for layer, own in _own_layers(env, sample):
        if layer.inner is None or layer.inherits:
            continue
        outer, inner = traits_of(layer.env), traits_of(layer.inner.env)
        read = [n for n in _READERS if (fn := getattr(inner, n)) and fn == getattr(outer, n)]
        if fraction and not defines(layer.env, "observation_space"):
            read.append("state_index")  # which a discrete space inside would stand for
        if read and not _keeps_observations(layer, own):
            indexed = False
            if read[0] != "state_index":
                raise InputError(
                    f"The wrapper {type(layer.env).__name__} changes the observations that "
                    f"{read[0]} of the environment inside it reads; give the wrapper its own "
                    f"{read[0]}. A mask can also come from action_mask(state, params)."
                )
    return indexed


def _keeps_observations(layer: Layer, sample: _Sample) -> bool:
    """Whether a marked observation comes out as it went in."""

    def marked(observation: PyTree) -> PyTree:
        def mark(part: jax.Array) -> jax.Array:
            odd = jnp.arange(1, part.size + 1).reshape(part.shape) % 2
            return (1.75 * odd).astype(part.dtype)

        return jax.tree.map(mark, observation)

    class Marking(stepping.View):
        def step(self, *given: Any, **named: Any) -> tuple:
            observation, *rest = super().step(*given, **named)
            return marked(observation), *rest

    def kept(key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> jax.Array:
        assert layer.inner
        wrapper = layer.around(Marking(layer.inner, Ending.HIDDEN, layer.takes_five))
        given = marked(layer.inner.env.reset(key, params)[0])
        return stepping.equal(wrapper.step(key, state, action, params)[0], given)

    return bool(_first_step(layer.env, sample, kept))
