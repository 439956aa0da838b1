"""`Env`, through which the rest of espjax uses any gymnax environment."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from espjax import settings
from espjax._jax.keys import is_key, standard_key
from espjax.envs import features as toolkit
from espjax.envs import registry, sticky, suites, wrapping
from espjax.envs.adapter import (
    actions,
    checks,
    hosting,
    inspection,
    stepping,
    time_limits,
    trees,
    trials,
)
from espjax.envs.adapter.generic_features import generic_features
from espjax.envs.adapter.inspection import InspectedForm
from espjax.envs.adapter.observations import ObservationLayout, call_user
from espjax.envs.features import Feature
from espjax.envs.traits import Traits, traits_of
from espjax.errors import InputError, match_name
from espjax.types import Info, PyTree, Spec, Transition

if TYPE_CHECKING:
    from espjax.simulators.examination import Findings

_PRIVATE = ("final_state", stepping.BEFORE_RESET)  # what `stepping` adds to `info` for itself
# What gymnax and the wrappers put in `info`. The curves already have other columns for these.
_BOOKKEEPING = {
    *("discount", "terminated", "truncated", "final_observation", "true_reward"),
    *_PRIVATE,
    *(f"returned_episode{end}" for end in ("", "_returns", "_lengths", "_valid")),
}
_CHANCE = settings.Rule(float, low=0, high=1)


class EnvBatch(NamedTuple):
    """Where a batch of environments stands. Every array starts with [envs]."""

    observation: jax.Array  # as agents read it
    state: PyTree  # gymnax's, with that of any wrappers
    carry: PyTree = None  # what a recurrent policy remembers of each episode
    mask: jax.Array | None = None  # [envs, actions], legal ones, if the observation does not tell

    @property
    def seen(self) -> tuple[jax.Array, ...]:
        """What a policy is given: the observations, and then the masks if there are any."""
        return (self.observation,) if self.mask is None else (self.observation, self.mask)


class Env(flax.struct.PyTreeNode):
    """A gymnax environment, its parameters and its features. It steps a batch of itself.

    Its settings are the fields of `params`, `features`, and for MinAtar `sticky_actions`.
    """

    params: PyTree  # gymnax's; a sweep may vary them without compiling again
    gymnax: Any = flax.struct.field(pytree_node=False)  # the environment, in its wrappers
    name: str = flax.struct.field(pytree_node=False)  # in results
    spec: Spec = flax.struct.field(pytree_node=False)  # what agents are told
    form: InspectedForm = flax.struct.field(pytree_node=False, repr=False)  # what inspection found
    features: tuple[Feature, ...] = flax.struct.field(pytree_node=False, default=())  # of a step
    # The name of the feature set, or None if the features were given as a list.
    feature_set: str | None = flax.struct.field(pytree_node=False, default="none")
    # For image observations, the fewest steps between two truncations. It sizes their buffer.
    truncation_gap: int = flax.struct.field(pytree_node=False, default=1)
    # Whether a wrapper keeps running statistics across episodes, as one that normalizes does.
    keeps_statistics: bool = flax.struct.field(pytree_node=False, default=False)
    # Whether steps give the reward from before any shaping, as they do in evaluations.
    unshaped: bool = flax.struct.field(pytree_node=False, default=False)
    # Whether transitions carry the scalars of the environment's `info`, as they do in evaluations.
    reporting: bool = flax.struct.field(pytree_node=False, default=False)

    @classmethod
    def create(cls, env: Any, params: PyTree = None, name: str | None = None) -> "Env":
        """Inspect an environment and adapt it. Raises `InputError` if it cannot be trained on.

        Args:
            env: a registered name, a gymnax environment, wrapped or not, or a function or class
                that makes a Gymnasium environment.
            params: its parameters. By default, its `default_params`.
            name: for results. By default, that of its class and its wrappers.
        """
        if isinstance(env, str):
            name, env = registry.canonical(env), registry.make(env)[0]
        elif suites.makes_simulators(env):
            env = suites.hosted(env)
        checks.interface(env)
        if not wrapping.is_all_built_in(env):
            inspection.forget()
        params = env.default_params if params is None else params
        blank = cls(params, env, name or _own_name(env), Spec(()), None)  # type: ignore[arg-type]
        return blank._with_params(params)._tried()

    @property
    def traits(self) -> Traits:
        return traits_of(self.gymnax)

    @property
    def layout(self) -> ObservationLayout:
        """How its observations become the one array that agents read."""
        return self.form.layout

    @property
    def action_space(self) -> Any:
        return self.gymnax.action_space(self.params)

    @property
    def first_action(self) -> int:
        """The environment's own number for the action that agents call 0."""
        return actions.first(self.action_space)

    @property
    def simulator(self) -> "Findings | None":
        """What is known of the Python simulator that it steps, or None if it is written in JAX."""
        core = wrapping.innermost(self.gymnax)
        return core.native(self.params).findings if hosting.is_hosted(core) else None

    def require_replay(self, purpose: str) -> None:
        """Raise `InputError` unless it can be stepped from one state more than once.

        Args:
            purpose: what needs that, as the subject of a sentence.
        """
        if (found := self.simulator) and found.unrepeatable:
            raise InputError(
                f"{purpose} needs to play episodes again, but {self.name} does not repeat from "
                f"its seed: {found.unrepeatable}."
            )

    @property
    def time_limit(self) -> Any:
        """`max_steps_in_episode`, or the largest integer if the parameters declare none."""
        return time_limits.declared(self.params)

    @property
    def gives_masks(self) -> bool:
        """Whether its batches and transitions carry masks, since the agents' array lacks them."""
        return bool(self.traits.action_mask or self.form.rounds_mask)

    @property
    def settings(self) -> dict[str, Any]:
        derived = self._derived(self.params)
        given = {k: v for k, v in settings.values(self.params).items() if k not in derived}
        if self.name.endswith("-MinAtar"):
            given["sticky_actions"] = sticky.parted(self.gymnax)[1]
        return given | {"features": self.feature_set or self.features}

    def set(self, changes: Mapping[str, Any]) -> "Env":
        """A copy with these settings changed and checked.

        Args:
            changes: values by their names in `settings`, without the prefix `env.`.
        """
        changes = dict(changes)
        for name in changes.keys() & self._derived(self.params).keys():
            raise InputError(f"env.{name} follows from other parameters; set those instead.")
        chosen = changes.pop("features", self.feature_set or self.features)
        env = self.gymnax
        if self.name.endswith("-MinAtar") and "sticky_actions" in changes:
            chance = _CHANCE.read("env.sticky_actions", changes.pop("sticky_actions"))
            env = sticky.joined(sticky.parted(env)[0], chance)
        params = settings.replace(self.params, "env", changes) if changes else self.params
        return self.replace(gymnax=env)._with_params(params)._with_features(chosen)

    def refreshed(self) -> "Env":
        """This environment, inspected again if an attribute or a method of it was replaced."""
        unchanged = self.form.revision == wrapping.Revision(self.gymnax)
        return self if unchanged else self.set({})._tried()

    def check_observations(self) -> None:
        """Raise `InputError` if a few random steps give an observation that it does not declare."""
        trials.check_observations(self)

    def wrapped(self, wrapper: Any, *arguments: Any, **options: Any) -> "Env":
        """This environment, with its parameters and features, inside a gymnax wrapper.

        Args:
            wrapper: a class that takes the environment first.
            *arguments: passed on to the wrapper.
            **options: passed on to the wrapper.
        """
        env = wrapper(self.gymnax, *arguments, **options)
        return Env.create(env, self.params)._with_features(self.feature_set or self.features)

    def action_name(self, action: int) -> str:
        """What explanations call the action with this number."""
        names = self.traits.action_names
        return names[action] if len(names) else actions.name(self.action_space, action)

    def inner_state(self, state: PyTree) -> PyTree:
        """The state that features and drawings read: the one inside any wrappers.

        Args:
            state: the outermost one, as in an `EnvBatch`.
        """
        return wrapping.innermost_state(self.gymnax, state)

    def read(self, observation: Any, mask: Any = None) -> tuple[Any, Any]:
        """A user's observation and mask, as agents take them.

        Args:
            observation: one, or a batch with any leading axes. It may be as the environment gives
                it, or already the agents' array.
            mask: [..., actions], true where legal, or None.

        Returns:
            The array [..., *observation_shape], in the type that training saw, and the mask.
        """
        array = self.layout.typed(self.layout.joined(observation))
        if mask is None and self.gives_masks and not self.traits.action_mask:
            # The array may be rounded, so the mask is read from the observation as it was given.
            masks: Any = jax.vmap(self.mask_of)(self.layout.rows(observation), None)
            mask = masks.reshape(*array.shape[: array.ndim - len(self.layout.shape)], -1)
        return array, mask

    def require_mask(self, mask: Any, advice: str = "") -> None:
        """Raise `InputError` if there is no mask, and only the state could give one.

        Args:
            mask: what the user gave.
            advice: a further remedy to add to the message.
        """
        if mask is None and self.traits.action_mask:
            raise InputError(
                f"The legal actions of {self.name} depend on its state, so an observation is not "
                f"enough; give mask=env.action_mask(state, params) too{advice}."
            )

    def applied(self, action: jax.Array) -> PyTree:
        """Actions as the environment takes them: with the shape, bounds and type of its space.

        Args:
            action: [...], or [..., dimensions] if continuous.
        """
        return actions.native(self.action_space, self.spec.clip(action))

    def mask_of(self, observation: PyTree, inner_state: PyTree) -> jax.Array | None:
        """The legal actions in one state, or None unless the environment `gives_masks`.

        Args:
            observation: as the environment gave it.
            inner_state: the state inside any wrappers.

        Returns:
            [actions]. Where none is legal, as in many final states, all count as legal.
        """
        if not self.gives_masks:
            return None
        traits, mask = self.traits, jnp.ones(self.spec.num_actions, bool)
        if traits.action_mask:
            mask &= jnp.asarray(traits.action_mask(inner_state, self.params), bool)
        if traits.legal_actions:
            legal = call_user("legal_actions", traits.legal_actions, observation, mask.shape)
            mask &= legal.astype(bool)
        return mask | ~mask.any()

    @functools.partial(jax.jit, static_argnames="count")
    def reset(self, key: jax.Array, count: int) -> EnvBatch:
        """Start a batch of `count` episodes."""

        def one(key: jax.Array) -> EnvBatch:
            observation, state = self.gymnax.reset(self._key(key), self.params)
            leaves, structure = jax.tree.flatten(state)
            # A weakly typed leaf would change its type in the first step, and so recompile.
            leaves = [leaf.astype(leaf.dtype) for leaf in map(jnp.asarray, leaves)]
            for index, dtype in enumerate(self.form.state_dtypes):
                if not is_key(leaves[index]):
                    leaves[index] = leaves[index].astype(dtype)
            return self._batch(observation, jax.tree.unflatten(structure, leaves))

        return jax.vmap(one)(jax.random.split(key, count))

    @functools.partial(jax.jit, static_argnames="count")
    def restart(self, key: jax.Array, position: EnvBatch, count: int) -> EnvBatch:
        """Start `count` episodes in which wrappers keep their statistics from `position`.

        Only a wrapper knows which parts of its state outlast an episode. So the episodes of
        `position` are truncated with one more step, and the wrappers restart as they always do.
        """
        fresh = self.reset(key, count)
        if not self.keeps_statistics:
            return fresh
        afresh = self.form.episode_leaves or ()

        def merged(state: PyTree, fresh: PyTree) -> PyTree:
            (leaves, structure), new = jax.tree.flatten(state), jax.tree.leaves(fresh)
            chosen = (new[index] if index in afresh else leaf for index, leaf in enumerate(leaves))
            return jax.tree.unflatten(structure, chosen)

        def one(key: jax.Array, state: PyTree, fresh: PyTree) -> EnvBatch:
            action = actions.zero(self.action_space)
            given = stepping.Arguments(self._key(key), merged(state, fresh), action, self.params)
            ended = stepping.step(self.gymnax, self.form.convention, given, stepping.Ending.FORCED)
            return self._batch(ended.observation, merged(trees.cast(ended.state, state), fresh))

        rows = jnp.arange(count) % len(position.observation)
        states = jax.tree.map(lambda leaf: leaf[rows], position.state)
        return jax.vmap(one)(jax.random.split(key, count), states, fresh.state)

    @jax.jit
    def step(
        self, key: jax.Array, position: EnvBatch, action: jax.Array
    ) -> tuple[EnvBatch, Transition]:
        """Step every environment, and reset those whose episode ended.

        Args:
            position: from `reset`, or from the last step.
            action: [envs]. If continuous, [envs, dimensions] or [envs, *the Box's shape].

        Returns:
            The new position, and the transitions [envs].
        """
        return self.step_each(jax.random.split(key, len(action)), position, action)

    def step_each(
        self, keys: jax.Array, position: EnvBatch, action: jax.Array
    ) -> tuple[EnvBatch, Transition]:
        """As `step`, with a key for each environment. Equal keys give equal random numbers."""
        return jax.vmap(self._step_one)(keys, position, action)

    def _step_one(
        self, key: jax.Array, position: EnvBatch, action: jax.Array
    ) -> tuple[EnvBatch, Transition]:
        action = action.reshape(() if self.spec.discrete else -1)
        applied = self.applied(action)
        arguments = stepping.Arguments(self._key(key), position.state, applied, self.params)
        result = stepping.step(self.gymnax, self.form.convention, arguments)
        observation, state, reward, terminated, truncated, info = result
        if self.traits.finite_horizon:
            terminated |= truncated
        if self.unshaped:
            reward = info.get("true_reward", reward)
        final, final_state = info["final_observation"], info.get("final_state")
        seen = self.layout.decode(position.observation)
        if trials.relies_on_declaration(self):
            # Compiled code cannot raise. A reward of NaN gets the run flagged as diverged.
            broken = trials.breaks_declaration(self, seen)
            broken |= ~terminated & trials.breaks_declaration(self, final)
            reward = jnp.where(broken, jnp.nan, reward)
        transition = Transition(
            position.observation,
            action,
            jnp.asarray(reward, jnp.float32).reshape(()),
            self.layout.encode(final),
            terminated,
            truncated & ~terminated,
            mask=position.mask,
            next_mask=self.mask_of(final, info.get("final_state", self.inner_state(state))),
            info=self._scalars(info) if self.reporting else None,
        )
        if self.features:
            step = toolkit.Step(
                seen,
                self.inner_state(position.state),
                action.reshape(applied.shape) if actions.is_plain(self.action_space) else applied,
                transition.reward,
                final,
                final_state,
                terminated,
                self.params,
                {name: value for name, value in info.items() if name not in _PRIVATE},
            )
            features, discounts = toolkit.read(self.features, step)
            transition = transition.replace(features=features, feature_discounts=discounts)
        moved = self._batch(observation, trees.cast(state, position.state))
        return moved._replace(carry=position.carry), transition

    def _batch(self, observation: PyTree, state: PyTree) -> EnvBatch:
        mask = self.mask_of(observation, self.inner_state(state))
        return EnvBatch(self.layout.encode(observation), state, mask=mask)

    def _scalars(self, info: Mapping[str, Any]) -> Info:
        """The numbers in `info` that are the user's own. Nested names are joined by `_`."""
        if wrapping.is_gymnaxs(self.gymnax):
            return {}
        own = {str(name): value for name, value in info.items() if name not in _BOOKKEEPING}
        return {
            jax.tree_util.keystr(path, simple=True, separator="_"): jnp.float32(value).reshape(())
            for path, value in jax.tree.leaves_with_path(own)
            if isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
            and np.size(value) == 1
            and not is_key(value)
        }

    def _key(self, key: jax.Array) -> jax.Array:
        """The user's environments get a standard key, as some samplers accept no other."""
        return key if wrapping.is_built_in(wrapping.innermost(self.gymnax)) else standard_key(key)

    def _derived(self, params: PyTree) -> dict[str, Any]:
        return self.traits.derived_params(params) if self.traits.derived_params else {}

    def _with_params(self, params: PyTree) -> "Env":
        if derived := self._derived(params):
            params = dataclasses.replace(params, **derived)
        limit = settings.Rule(int, low=1).read(
            "env.max_steps_in_episode", getattr(params, "max_steps_in_episode", 1)
        )
        if self.traits.check_params:
            self.traits.check_params(params)
        spec, form = inspection.describe(self.gymnax, params)
        gap = limit if len(spec.observation_shape) > 1 and form.regular else 1
        return self.replace(params=params, spec=spec, form=form, truncation_gap=gap)

    def _tried(self) -> "Env":
        return self.replace(keeps_statistics=trials.keeps_statistics(self))

    def _with_features(self, chosen: str | Sequence[Feature]) -> "Env":
        name = None
        if isinstance(chosen, str):
            names = tuple(self.traits.observation_names)
            generic = generic_features(self.spec.observation_shape, self.spec.states, names)
            sets = {**self.traits.feature_sets, "generic": generic, "none": ()}
            name = match_name("env.features", chosen, [*sets, "default"])
            name = name if name in sets else next(iter(sets))
            chosen = sets[name]
        features = toolkit.checked(chosen)
        spec = dataclasses.replace(self.spec, features=tuple(f.spec for f in features))
        return self.replace(spec=spec, features=features, feature_set=name)


def _own_name(env: Any) -> str:
    """A name that no registered environment has, so that loading cannot mistake it for one."""
    kind = type(env).__name__
    if env is not wrapping.innermost(env):
        return f"{kind}({_own_name(env._env)})"
    if (name := getattr(env, "name", kind)) not in registry.names():
        return name
    plain = registry.make(name)[0]
    same = type(plain) is type(env) and repr(vars(plain)) == repr(vars(env))
    return name if same else f"{kind}({name})"
