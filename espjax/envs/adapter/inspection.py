"""What an environment really gives, found before training. Its declared spaces may differ."""

import dataclasses
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax._jax.keys import is_key
from espjax.envs import sticky, wrapping
from espjax.envs.adapter import actions, checks, conventions, hosting, stepping, time_limits, trees
from espjax.envs.adapter.observations import ObservationLayout, call_user
from espjax.envs.adapter.stepping import Arguments, Convention
from espjax.envs.traits import traits_of
from espjax.errors import InputError
from espjax.simulators import spaces
from espjax.types import PyTree, Spec

_MOST_STATES = 10**6  # of several choices, for which a table is still of use


@dataclasses.dataclass(frozen=True)
class InspectedForm:
    """All that the adapter needs to know of an environment's observations, states and `step`."""

    layout: ObservationLayout
    convention: Convention
    state_dtypes: tuple[Any, ...]  # of each leaf, or empty if those of a reset are wide enough
    regular: bool  # episodes are truncated at `max_steps_in_episode` and at no other time
    limited: bool  # no episode can outlast `max_steps_in_episode`
    indexed: bool  # no wrapper has changed the observations that index a table
    rounds_mask: bool  # `legal_actions` reads a part that the agents' array may round
    # The leaves of the wrappers' states that must start afresh in `Env.restart`. It is None if
    # there are no others, and so no wrapper can keep statistics.
    episode_leaves: tuple[int, ...] | None
    revision: wrapping.Revision = dataclasses.field(compare=False)  # of the inspected object


def describe(env: Any, params: PyTree) -> tuple[Spec, InspectedForm]:
    """What agents are told of the task, and what the adapter needs to know of it."""
    traits, space = traits_of(env), env.action_space(params)
    spec = actions.spec_of(space)
    try:
        form = _inspect(_Subject.of(env, params, space, spec.num_actions))
    except TypeError as error:
        if not (jax.enable_x64.value and re.search("(int|float)64", str(error))):
            raise
        raise InputError(
            f"{type(env).__name__} mixes 32 and 64 bits in JAX's 64-bit mode; turn jax_enable_x64 "
            f"off, or make its types agree. JAX says: {str(error).splitlines()[0]}"
        ) from error
    layout, count, index, first = form.layout, 0, None, 0
    if traits.num_states and traits.state_index and form.indexed:
        count = traits.num_states(params)
        index = layout.reader("state_index", traits.state_index(params), ())
    elif form.indexed and (layout.shape == () or hosting.is_hosted(env)):
        count, index, first = _table(env.observation_space(params), layout)
    return dataclasses.replace(
        spec,
        observation_shape=layout.shape,
        num_states=int(count),
        state_index=index,
        first_state=first,
        legal_actions=layout.reader("legal_actions", traits.legal_actions, (spec.num_actions,)),
        afterstate=layout.reader("afterstate", traits.afterstate, None),
    ), form


def _table(space: Any, layout: ObservationLayout) -> tuple[int, Any, int]:
    """The count, `state_index` and `first_state` of observations that are all choices."""
    try:
        is_choice = all(part.is_choice for part in spaces.parts(space))
    except InputError:  # A JAX environment may declare a space of its own making.
        is_choice = False
    if not is_choice:
        return 0, None, 0
    low, high = spaces.bounds(space).astype(int).tolist()
    index = _CellNumber(tuple(low), tuple((np.array(high) - low + 1).tolist()))
    count = math.prod(index.counts)
    if layout.shape == ():
        return count, index if low[0] else jnp.int32, low[0]
    return (count, index, 0) if count <= _MOST_STATES else (0, None, 0)


@dataclasses.dataclass(frozen=True)
class _CellNumber:
    """Numbers the combinations of some choices from 0. Any other observation gets -1."""

    low: tuple[int, ...]
    counts: tuple[int, ...]

    def __call__(self, observation: jax.Array) -> jax.Array:
        places = observation.ravel().astype(jnp.int32) - np.array(self.low, np.int32)
        is_known = ((places >= 0) & (places < np.array(self.counts))).all()
        return jnp.where(is_known, jnp.ravel_multi_index(tuple(places), self.counts, "clip"), -1)


def forget() -> None:
    """Drop all earlier findings, as the user may have changed a global that they depend on."""
    _inspect.cache_clear()


@dataclasses.dataclass(frozen=True)
class _Subject:
    """What is inspected. Parameters that differ only in traced values give equal subjects."""

    env: Any
    params: PyTree = dataclasses.field(compare=False)
    num_actions: int
    revision: wrapping.Revision
    shapes: tuple

    @classmethod
    def of(cls, env: Any, params: PyTree, space: Any, num_actions: int) -> "_Subject":
        leaves, structure = jax.tree.flatten(params)
        types = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        shapes = (
            structure,
            types,
            repr(jax.eval_shape(lambda: actions.zero(space))),
            jax.enable_x64.value,
        )
        return cls(env, params, num_actions, wrapping.Revision(env), shapes)


@functools.lru_cache(maxsize=256)  # a sweep asks again for each of its settings
def _inspect(subject: _Subject) -> InspectedForm:
    env, params = wrapping.untraced_copy(subject.env), subject.params
    traits, built_in = traits_of(env), wrapping.is_all_built_in(env)
    binary, indexed = traits.binary_observations, True

    convention, at_reset = _trace_first_step(env, params)
    observation, state = at_reset
    if jax.enable_x64.value or not built_in:
        observation, state = _widened(env, convention, params, at_reset)
    if not built_in:
        checks.final_observations(env, convention, params)
        checks.masks(env, params, observation, state, subject.num_actions)
        indexed = checks.observation_readers(env, convention, params, observation)
        binary = binary and _looks_binary(env, convention, params)

    layout, game = ObservationLayout.of(observation, binary), sticky.parted(env)[0]
    return InspectedForm(
        layout,
        convention,
        state_dtypes=() if _dtypes(state) == _dtypes(at_reset[1]) else _dtypes(state),
        regular=time_limits.is_regular(game, state if game is env else state.env_state),
        limited=built_in and not wrapping.defines(wrapping.layers(env)[-1], "is_truncated"),
        indexed=indexed,
        rounds_mask=_reads_rounded(traits.legal_actions, layout, subject.num_actions),
        episode_leaves=None if built_in else _episode_leaves(env, convention, params, state),
        revision=subject.revision,
    )


def _trace_first_step(env: Any, params: PyTree) -> tuple[Convention, PyTree]:
    """How to step the environment, and the shapes of the observation and state after a reset."""
    space, found = env.action_space(params), []

    def start(params: PyTree) -> PyTree:
        key = jax.random.key(0)
        observation, state = jax.tree.map(jnp.asarray, tuple(env.reset(key, params)))
        found.append(conventions.find(env, Arguments(key, state, actions.zero(space), params)))
        return observation, state

    shapes = jax.eval_shape(start, params)
    return found[0], _plain_types(shapes)


def _widened(env: Any, convention: Convention, params: PyTree, types: PyTree) -> PyTree:
    """The types of an observation and a state, widened until a step changes them no more.

    A field that a reset gives as the integer 0 may become a float in the first step, and may turn
    another field into a float in the second.
    """
    space = env.action_space(params)

    def step(state: PyTree, params: PyTree) -> PyTree:
        arguments = Arguments(jax.random.key(0), state, actions.zero(space), params)
        return stepping.step(env, convention, arguments)[:2]

    wider = trees.common_types(env, types, _plain_types(jax.eval_shape(step, types[1], params)))
    # Only the leaves are compared, since a state's class may have an equality of its own.
    settled = jax.tree.leaves(wider) == jax.tree.leaves(types)
    return types if settled else _widened(env, convention, params, wider)


def _looks_binary(env: Any, convention: Convention, params: PyTree) -> bool:
    """A wrapper or a subclass inherits `binary_observations`, even if it rescales them."""
    first = checks.try_step(env, params, lambda given: stepping.step(env, convention, given)[0])
    return all(np.isin(part, (0, 1)).all() for part in jax.tree.leaves(first))


def _reads_rounded(legal_actions: Any, layout: ObservationLayout, num_actions: int) -> bool:
    """Whether `legal_actions` reads a part of the observation that the agents' array may round."""

    def mask(chosen: dict[int, jax.Array]) -> jax.Array:
        parts = (chosen.get(index, jnp.zeros_like(part)) for index, part in enumerate(layout.parts))
        observation = jax.tree.unflatten(layout.structure, parts)
        return call_user("legal_actions", legal_actions, observation, (num_actions,))

    rounded = {index: layout.parts[index] for index in layout.rounded}
    return bool(legal_actions and rounded) and trees.depends_on(mask, rounded)


def _episode_leaves(
    env: Any, convention: Convention, params: PyTree, state: PyTree
) -> tuple[int, ...] | None:
    """The wrappers' random keys, and whatever they use to end an episode, such as a counter."""
    (leaves, structure), space = jax.tree.flatten(state), env.action_space(params)
    inner = set(map(id, jax.tree.leaves(wrapping.innermost_state(env, state))))
    own = [index for index, leaf in enumerate(leaves) if id(leaf) not in inner]
    by_user = not all(map(wrapping.is_built_in, wrapping.layers(env)[:-1]))
    if not (own and by_user and stepping.shows_final_state(convention)):
        return None

    def done(chosen: dict[int, jax.Array]) -> jax.Array:
        parts = (chosen.get(index, jnp.zeros_like(leaf)) for index, leaf in enumerate(leaves))
        state = jax.tree.unflatten(structure, parts)
        arguments = Arguments(jax.random.key(0), state, actions.zero(space), params)
        return stepping.step(env, convention, arguments).done

    def end_episodes(*indices: int) -> bool:
        return trees.depends_on(done, {index: leaves[index] for index in indices})

    def is_random_key(leaf: jax.ShapeDtypeStruct) -> bool:
        return is_key(leaf) or (leaf.shape, leaf.dtype) == ((2,), jnp.uint32)

    any_ends = end_episodes(*own)  # seldom, and asking for all leaves at once takes one trace
    found = [i for i in own if is_random_key(leaves[i]) or (any_ends and end_episodes(i))]
    return None if found == own else tuple(found)


def _plain_types(shapes: PyTree) -> PyTree:
    """Without JAX's note of which types are weak."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)


def _dtypes(tree: PyTree) -> tuple[Any, ...]:
    return tuple(leaf.dtype for leaf in jax.tree.leaves(tree))
