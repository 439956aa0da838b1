"""Gymnasium's environments, which run in Python, as pure functions that JAX can compile around.

A state records its episode: the seed, and each step's action and noise. The noise comes from the
step's key, and sets the simulator's generator. `espjax.simulators` keeps live simulators as a cache
of such records, so a step from any state is right, and one from the latest state is also quick.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.registration import load_env_creator

from espjax import settings
from espjax._jax import digest, host
from espjax._jax.batches import across_runs
from espjax.envs import classic_control
from espjax.envs.adapter import trees
from espjax.envs.adapter.hosting import HostedState, Recording
from espjax.envs.lunar_lander import LunarLander
from espjax.envs.suites.base import DEFAULT_LIMIT, SuiteEnvironment, constructor_options
from espjax.errors import InputError
from espjax.simulators import spaces
from espjax.simulators.cache import IDLE, Cache
from espjax.simulators.examination import examine
from espjax.simulators.rack import Past
from espjax.simulators.simulator import FLAGS
from espjax.simulators.viewer import Viewer
from espjax.types import PyTree

_PAST_THE_LIMIT = 1000  # steps that an explanation's rollouts may go on after the time limit
_LONGEST_LIMIT = 100_000
_FOR_PICTURES = ("render_mode", "width", "height", "camera_id", "camera_name", "max_geom")
_NAMED_AS = {  # Gymnasium's classes whose actions and observations are those of a JAX task
    "CartPoleEnv": classic_control.TRAITS["CartPole-v1"],
    "AcrobotEnv": classic_control.TRAITS["Acrobot-v1"],
    "MountainCarEnv": classic_control.TRAITS["MountainCar-v0"],
    "LunarLander": vars(LunarLander),
}


def names() -> list[str]:
    return list(gymnasium.registry)


def entry(name: str) -> tuple:
    return (gymnasium.registry[name],)


def refusal(name: str) -> str:
    spec = gymnasium.registry[name]
    is_stub = getattr(spec.entry_point, "__module__", "") == "gymnasium.envs"
    return "is no longer part of Gymnasium" if is_stub else ""


def make(name: str) -> "Hosted":
    spec = gymnasium.registry[name]
    try:
        entry_point: Any = spec.entry_point
        creator = entry_point if callable(entry_point) else load_env_creator(entry_point)
        factory = functools.partial(gymnasium.make, spec, disable_env_checker=True)
        return Hosted(
            f"gymnasium/{name}", factory, constructor_options(creator, spec.kwargs, _FOR_PICTURES)
        )
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"gymnasium/{name} needs another package: {error}") from error


def of_factory(factory: Callable[..., Any]) -> "Hosted":
    return Hosted(None, factory, constructor_options(factory, {}, _FOR_PICTURES))


class Hosted(SuiteEnvironment):
    """The simulators that `factory` makes. Its `options` are settings."""

    is_hosted = True

    def __init__(
        self, name: str | None, factory: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        self._factory, self._plain = factory, Cache(found := examine(factory))
        limit = found.limit or DEFAULT_LIMIT
        doc = "The steps of an episode that a state can record."
        capacity = settings.setting(_capacity(limit), doc, static=True)
        super().__init__(
            "gymnasium", name or found.kind.__name__, limit, {**options, "capacity": capacity}
        )
        self._options = tuple(options)
        is_plain = found.kind.__module__.startswith("gymnasium.") and name is not None
        known = _NAMED_AS.get(found.kind.__name__, {}) if is_plain else {}
        if "observation_names" in known:
            self.observation_names = known["observation_names"]
        elif isinstance(found.observation_space, gymnasium.spaces.Dict):
            self.observation_names = tuple(spaces.names(found.observation_space))
        if "action_names" in known and spaces.is_single(found.action_space):
            self.action_names = known["action_names"]
        for attribute, value in found.declared.items():
            setattr(self, attribute, value)

    @property
    def name(self) -> str:
        return self.own_name

    def derived_params(self, params: PyTree) -> dict[str, int]:
        limit = params.max_steps_in_episode
        return {"capacity": _capacity(limit) if type(limit) is int else params.capacity}

    def check_params(self, params: PyTree) -> None:
        if params.max_steps_in_episode > _LONGEST_LIMIT:
            raise InputError(
                f"A state of {self.name} records every step of its episode, so "
                f"env.max_steps_in_episode can be at most {_LONGEST_LIMIT:,}; wrap it in a "
                "shorter TimeLimit."
            )

    def build(self, **options: Any) -> Cache:
        changed = {k: v for k, v in options.items() if v != getattr(self.default_params, k)}
        return (
            Cache(examine(functools.partial(self._factory, **changed))) if changed else self._plain
        )

    def action_space(self, params: PyTree) -> Any:
        return self.native(params).findings.action_space

    def observation_space(self, params: PyTree) -> Any:
        return self.native(params).findings.observation_space

    def is_truncated(self, state: HostedState, params: PyTree) -> jax.Array:
        return state.truncated | (
            state.time >= jnp.minimum(params.max_steps_in_episode, params.capacity)
        )

    def reset_env(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        width = 1 + spaces.size(self.action_space(params))
        name, seed, observation = self._restart(
            jnp.zeros(2, jnp.uint32), jnp.bool_(True), key, params
        )
        recording = Recording(
            name, seed, jnp.zeros((params.capacity, width), jnp.uint32), jnp.bool_(True)
        )
        return observation, HostedState(observation, jnp.int32(0), jnp.bool_(False), recording)

    def restarted(
        self, done: jax.Array, state: HostedState, key: jax.Array, params: PyTree
    ) -> tuple[PyTree, HostedState]:
        """A new episode if this one is `done`. Its log keeps old steps until it overwrites them."""
        recording = state.recording
        old, starts = (recording.name, recording.seed, state.observation), done & recording.restarts

        def renewed() -> tuple:
            name, *rest = self._restart(jnp.where(done, recording.name, IDLE), starts, key, params)
            return jnp.where(done, name, recording.name), *trees.where(starts, tuple(rest), old[1:])

        name, seed, observation = jax.lax.cond(across_runs(jnp.any, done), renewed, lambda: old)
        time, recording = jnp.where(done, 0, state.time), recording._replace(name=name, seed=seed)
        return observation, HostedState(observation, time, state.truncated & ~done, recording)

    def step_env(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> tuple:
        cache, (name, seed, log, restarts) = self.native(params), state.recording
        bits = jax.lax.bitcast_convert_type(_flat(action), jnp.uint32)
        entry = jnp.append(jax.random.bits(key, (1,), jnp.uint32), bits)
        log = log.at[state.time].set(entry)

        def step(
            names: Any, entries: Any, seeds: Any, times: Any, logs: Any, seen: Any, _: Any
        ) -> Any:
            def past(row: int) -> Past:
                return Past(
                    int(old[row]), int(seeds[row]), logs[row, : times[row]].copy(), seen[row].copy()
                )

            old = names.view(np.int64)[:, 0]
            new, outcomes = cache.step(old, entries, past)
            return new.view(np.uint32), outcomes

        given = name, entry, seed, state.time, log, _flat(state.observation)
        name, outcome = _on_host(cache, step, *given)
        observation, info = _read(cache, outcome)
        # An idle simulator gives zeros, which need not be an observation at all.
        observation = trees.where(name.any(), observation, state.observation)
        moved = HostedState(
            observation, state.time + 1, outcome[2] > 0, Recording(name, seed, log, restarts)
        )
        return observation, moved, outcome[0], outcome[1] > 0, info

    def picture(self, state: HostedState, params: PyTree) -> np.ndarray | None:
        """What the simulator's own `render` shows in a state, or None if it cannot."""
        log = np.asarray(state.recording.log)[: state.time]
        return _viewer(self.native(params)).picture(int(state.recording.seed), log)

    def _restart(self, old: jax.Array, starts: jax.Array, key: jax.Array, params: PyTree) -> tuple:
        """End an episode, and start another if asked to. Gives its name, seed and observation."""
        cache, seed = self.native(params), jax.random.bits(key, (), jnp.uint32)

        def restart(names: Any, starts: Any, seeds: Any, _: Any) -> Any:
            new, outcomes = cache.restart(names.view(np.int64)[:, 0], starts, seeds)
            return new.view(np.uint32), outcomes

        name, outcome = _on_host(cache, restart, old, starts, seed)
        return name, seed, _read(cache, outcome)[0]


_viewer = functools.lru_cache(maxsize=1)(lambda cache: Viewer(cache.findings))


def _capacity(limit: int) -> int:
    return min(limit, _LONGEST_LIMIT) + _PAST_THE_LIMIT


def _on_host(cache: Cache, fn: Callable, *arrays: jax.Array) -> list[jax.Array]:
    """The name and the outcome that `fn` gives.

    A digest of the traced program cannot see into `fn`. So that it still tells one simulator from
    another, `fn` gets a constant that describes the simulator as its last argument.
    """
    found = cache.findings
    like = (
        jax.ShapeDtypeStruct((2,), jnp.uint32),
        jax.ShapeDtypeStruct((found.blueprint.size,), "f"),
    )
    return host.call(fn, like, *arrays, jnp.uint32(int(digest.of(found.description)[:8], 16)))


def _read(cache: Cache, outcome: jax.Array) -> tuple[PyTree, dict[str, jax.Array]]:
    """The observation and the info in an outcome."""
    blueprint = cache.findings.blueprint
    sizes = FLAGS, blueprint.observation_size, *map(math.prod, blueprint.info.values())
    _, seen, *numbers, _ = jnp.split(outcome, [*itertools.accumulate(sizes)])
    info = {
        name: x.reshape(shape)
        for (name, shape), x in zip(blueprint.info.items(), numbers, strict=True)
    }
    return spaces.unflattened(cache.findings.observation_space, seen, _in_32_bits), info


def _in_32_bits(array: jax.Array, dtype: np.dtype) -> jax.Array:
    return array.astype(
        dtype if dtype.itemsize < 4 else jnp.float32 if dtype.kind == "f" else jnp.int32
    )


def _flat(tree: PyTree) -> jax.Array:
    return jnp.concatenate([jnp.float32(leaf).ravel() for leaf in jax.tree.leaves(tree)])
