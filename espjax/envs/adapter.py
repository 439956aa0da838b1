"""The one adapter between gymnax and the rest of espjax."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from jax.flatten_util import ravel_pytree

from espjax import settings
from espjax.envs import features as toolkit
from espjax.envs import registry, stepping, sticky
from espjax.envs.features import Feature
from espjax.envs.generic_features import generic_features
from espjax.envs.traits import Traits, traits_of
from espjax.errors import InputError, match_name
from espjax.keys import standard_key
from espjax.types import PyTree, Spec, Transition

_CHANCE = settings.Rule(float, low=0, high=1)


class EnvBatch(NamedTuple):
    """Where a batch of environments stands. Every array starts with [envs]."""

    observation: jax.Array
    state: PyTree
    carry: PyTree = None  # what a recurrent policy remembers of each episode


class Env(flax.struct.PyTreeNode):
    """A gymnax environment, its parameters and its features. It steps a batch of itself.

    Its settings are the fields of `params`, `features`, and for MinAtar `sticky_actions`.
    """

    params: PyTree
    gymnax: Any = flax.struct.field(pytree_node=False)
    name: str = flax.struct.field(pytree_node=False)
    spec: Spec = flax.struct.field(pytree_node=False)
    features: tuple[Feature, ...] = flax.struct.field(pytree_node=False, default=())
    feature_set: str | None = flax.struct.field(pytree_node=False, default="none")  # None: a list
    # For image observations, the fewest steps between two truncations. It sizes their buffer.
    truncation_gap: int = flax.struct.field(pytree_node=False, default=1)
    # Give the reward from before any shaping. Evaluation does.
    unshaped: bool = flax.struct.field(pytree_node=False, default=False)

    @classmethod
    def create(cls, env: Any, params: PyTree = None, name: str | None = None) -> "Env":
        """From a registered name, or from the user's own gymnax environment."""
        if isinstance(env, str):
            name, env = registry.canonical(env), registry.make(env)[0]
        elif not all(hasattr(env, part) for part in ("reset", "step", "action_space")):
            raise InputError(f"{env!r} is neither a name nor a gymnax environment.")
        params = env.default_params if params is None else params
        blank = cls(params, env, name or _own_name(env), Spec(()))
        return blank._with_params(params)

    @property
    def traits(self) -> Traits:
        return traits_of(self.gymnax)

    @property
    def settings(self) -> dict[str, Any]:
        derived = self._derived(self.params)
        given = {k: v for k, v in settings.values(self.params).items() if k not in derived}
        if self.name.endswith("-MinAtar"):
            given["sticky_actions"] = sticky.parted(self.gymnax)[1]
        return given | {"features": self.feature_set or self.features}

    def set(self, changes: Mapping[str, Any]) -> "Env":
        """A copy with checked changes to parameters or features."""
        changes = dict(changes)
        for name in changes.keys() & self._derived(self.params).keys():
            raise InputError(f"env.{name} follows from other parameters; set those instead.")
        chosen = changes.pop("features", self.feature_set or self.features)
        plain, chance = sticky.parted(self.gymnax)
        if self.name.endswith("-MinAtar"):
            chance = _CHANCE.read("env.sticky_actions", changes.pop("sticky_actions", chance))
        params = settings.replace(self.params, "env", changes) if changes else self.params
        changed = self.replace(gymnax=plain)._with_params(params)._with_features(chosen)
        return changed.replace(gymnax=sticky.joined(plain, chance))

    def wrapped(self, wrapper: Any, *arguments: Any, **options: Any) -> "Env":
        """This environment, with its parameters and features, inside a gymnax wrapper."""
        env = wrapper(self.gymnax, *arguments, **options)
        return Env.create(env, self.params)._with_features(self.feature_set or self.features)

    def action_name(self, action: int) -> str:
        names = self.traits.action_names
        return names[action] if len(names) else f"action {action}"

    def inner_state(self, state: PyTree) -> PyTree:
        """The state that features and drawings read: the one inside any wrappers."""
        return stepping.innermost_state(self.gymnax, state)

    @functools.partial(jax.jit, static_argnames="count")
    def reset(self, key: jax.Array, count: int) -> EnvBatch:
        def one(key: jax.Array) -> EnvBatch:
            observation, state = self.gymnax.reset(self._key(key), self.params)
            return EnvBatch(_encode(self.traits, observation), state)

        return _strong(jax.vmap(one)(jax.random.split(key, count)))

    @jax.jit
    def step(
        self, key: jax.Array, position: EnvBatch, action: jax.Array
    ) -> tuple[EnvBatch, Transition]:
        """Step every environment, and reset those whose episode ended."""
        keys = jax.random.split(key, len(action))
        return jax.vmap(self._step_one)(keys, position, action)

    def _step_one(
        self, key: jax.Array, position: EnvBatch, action: jax.Array
    ) -> tuple[EnvBatch, Transition]:
        applied = self.spec.clip(action).reshape(self.gymnax.action_space(self.params).shape)
        observation, state, reward, terminated, truncated, info = stepping.keeping_final_state(
            self.gymnax
        ).step(self._key(key), position.state, applied, self.params)
        terminated, truncated = (jnp.asarray(x, bool).reshape(()) for x in (terminated, truncated))
        if self.traits.finite_horizon:
            terminated |= truncated
        if self.unshaped:
            reward = info.get("true_reward", reward)
        step = toolkit.Step(
            observation=position.observation,
            state=self.inner_state(position.state),
            action=action,
            reward=jnp.asarray(reward, jnp.float32).reshape(()),
            next_observation=_encode(self.traits, info["final_observation"]),
            next_state=info.get("final_state"),
            terminated=terminated,
            params=self.params,
        )
        transition = Transition(
            step.observation,
            action,
            step.reward,
            step.next_observation,
            terminated,
            truncated & ~terminated,
            *(toolkit.read(self.features, step) if self.features else ()),
        )
        moved = EnvBatch(_encode(self.traits, observation), state, position.carry)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, position), transition

    def _key(self, key: jax.Array) -> jax.Array:
        home = type(stepping.innermost(self.gymnax)).__module__
        return key if home.startswith(("gymnax.", "espjax.")) else standard_key(key)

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
        spec = _describe(self.gymnax, params)
        regular = len(spec.observation_shape) > 1 and stepping.keeps_time_limit(self.gymnax)
        return self.replace(params=params, spec=spec, truncation_gap=limit if regular else 1)

    def _with_features(self, chosen: str | Sequence[Feature]) -> "Env":
        name = None
        if isinstance(chosen, str):
            names = tuple(self.traits.observation_names)
            generic = generic_features(self.spec.observation_shape, self.spec.num_states, names)
            sets = {**self.traits.feature_sets, "generic": generic, "none": ()}
            name = match_name("env.features", chosen, [*sets, "default"])
            name = name if name in sets else next(iter(sets))
            chosen = sets[name]
        features = toolkit.checked(chosen)
        spec = dataclasses.replace(self.spec, features=tuple(f.spec for f in features))
        return self.replace(spec=spec, features=features, feature_set=name)


def _own_name(env: Any) -> str:
    """A name that no registered environment has, so that loading cannot mistake it for one."""
    core = stepping.innermost(env)
    if env is core and env.name in registry.names():
        plain = registry.make(env.name)[0]
        same = type(plain) is type(env) and repr(vars(plain)) == repr(vars(env))
        return env.name if same else f"{type(env).__name__}({env.name})"
    if env is core:
        return env.name
    return f"{type(env).__name__}({_own_name(env._env)})"


def _strong(tree: PyTree) -> PyTree:
    """Without weak types, which would change, and so recompile, after the first step."""
    return jax.tree.map(lambda array: array.astype(array.dtype), tree)


def _encode(traits: Traits, observation: PyTree) -> jax.Array:
    if isinstance(observation, Mapping | tuple | list) or dataclasses.is_dataclass(observation):
        observation = ravel_pytree(observation)[0]
    return jnp.asarray(observation, bool if traits.binary_observations else None)


def _describe(env: Any, params: PyTree) -> Spec:
    traits, actions = traits_of(env), env.action_space(params)
    leaves, structure = jax.tree.flatten(params)
    kinds = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    shape = _observation_shape(env, structure, kinds)
    spec = Spec(shape, legal_actions=traits.legal_actions, afterstate=traits.afterstate)
    if traits.num_states and traits.state_index:
        count, index = traits.num_states(params), traits.state_index(params)
        spec = dataclasses.replace(spec, num_states=int(count), state_index=index)
    elif shape == () and isinstance(space := env.observation_space(params), spaces.Discrete):
        spec = dataclasses.replace(spec, num_states=int(space.n), state_index=jnp.int32)
    if isinstance(actions, spaces.Discrete):
        return dataclasses.replace(spec, num_actions=int(actions.n))
    if not isinstance(actions, spaces.Box):
        raise InputError(f"Actions must be Discrete or a Box, not {type(actions).__name__}.")
    low, high = (
        tuple(np.broadcast_to(np.float32(bound), actions.shape).ravel().tolist())
        for bound in (actions.low, actions.high)
    )
    return dataclasses.replace(spec, action_low=low, action_high=high)


@functools.lru_cache(maxsize=256)
def _observation_shape(env: Any, structure: Any, kinds: tuple) -> tuple[int, ...]:
    """Traced from `reset`, because the declared space is not always what it returns."""

    def first(leaves: list[jax.Array]) -> jax.Array:
        params = jax.tree.unflatten(structure, leaves)
        return _encode(traits_of(env), env.reset(jax.random.key(0), params)[0])

    return jax.eval_shape(first, [jax.ShapeDtypeStruct(*kind) for kind in kinds]).shape
