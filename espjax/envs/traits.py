"""What espjax knows of an environment beyond gymnax's interface.

Any environment may declare these traits as attributes. Those of gymnax's own are listed here.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.wrappers.purerl import GymnaxWrapper

from espjax.envs import classic_control, minatar
from espjax.envs.features import FeatureSets
from espjax.envs.wrapping import innermost


@dataclasses.dataclass(frozen=True)
class Traits:
    """The optional attributes of an environment. Functions get observations as it gives them."""

    feature_sets: FeatureSets = dataclasses.field(default_factory=dict)
    action_names: Sequence[str] = ()
    observation_names: Sequence[str] = ()  # of its entries, or of an image's channels
    finite_horizon: bool = False  # the time limit is part of the task, so it terminates
    binary_observations: bool = False  # all 0 or 1, so they are stored as booleans
    legal_actions: Callable[[Any], jax.Array] | None = None  # observation -> [actions]
    # (state, params) -> [actions], for a mask that the observation does not show. As for
    # features, the state is the one inside any wrappers. See also `_is_separate_rule`.
    action_mask: Callable[[Any, Any], jax.Array] | None = None
    afterstate: Callable[[Any, jax.Array], Any] | None = None  # observation, action -> input of Q
    # Functions of the parameters.
    num_states: Callable[[Any], int] | None = None
    state_index: Callable[[Any], Callable[[jax.Array], jax.Array]] | None = None
    check_params: Callable[[Any], None] | None = None
    derived_params: Callable[[Any], dict[str, Any]] | None = None


def _four_rooms_index(observation: jax.Array) -> jax.Array:
    return jnp.ravel_multi_index(tuple(observation.astype(int)), (13, 13, 13, 13), mode="clip")


def _catch_index(observation: jax.Array) -> jax.Array:
    columns = observation.shape[1]
    paddle = jnp.argmax(observation[-1])
    return jnp.argmax(observation.at[-1, paddle].set(0)) * columns + paddle


@functools.cache  # so that the functions of equal tables compare equal
def _tabular(count: int, index: Callable[[jax.Array], jax.Array]) -> dict[str, Any]:
    return {"num_states": lambda _: count, "state_index": lambda _: index}


def _of_gymnax(env: Any) -> dict[str, Any]:
    name = env.name
    if name.endswith("-MinAtar"):
        sets = minatar.FEATURE_SETS.get(name, {})
        return {"binary_observations": True, "feature_sets": sets, **minatar.names(env)}
    if name in ("Pong-misc", "Snake-misc"):
        return {"binary_observations": True}
    if name == "Catch-bsuite":
        return _tabular(env.rows * env.columns**2, _catch_index)
    if name == "DeepSea-bsuite":
        return {"finite_horizon": True, **_tabular(env.size**2, jnp.argmax)}
    if name == "FourRooms-misc" and not env.use_visual_obs:
        return _tabular(13**4, _four_rooms_index)
    # In these the agent sees the clock, or the rules fix the length of an episode.
    if "Bandit" in name or "Chain" in name or name in ("MetaMaze-misc", "PointRobot-misc"):
        return {"finite_horizon": True}
    return classic_control.TRAITS.get(name, {})


def traits_of(env: Any) -> Traits:
    """The traits that an environment or its wrappers declare, and those listed for it here."""
    declared = {name: getattr(env, name) for name in _NAMES if hasattr(env, name)}
    if not _is_separate_rule(declared.get("action_mask"), declared.get("legal_actions")):
        declared.pop("action_mask", None)
    return Traits(**_listed(env) | declared)


class KeepsTraits(GymnaxWrapper):
    """A wrapper that leaves the observations alone, and so keeps the listed traits about them."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        for name, trait in _listed(env).items():
            if not hasattr(env, name):  # a wrapper forwards the declared ones
                setattr(self, name, trait)


_NAMES = tuple(field.name for field in dataclasses.fields(Traits))
_ABOUT_OBSERVATIONS = {"binary_observations", "num_states", "state_index", "observation_names"}


def _listed(env: Any) -> dict[str, Any]:
    """The traits of the gymnax environment inside `env` that still hold for `env`."""
    core = innermost(env)
    listed = _of_gymnax(core) if _from_gymnax(core) else {}
    if listed and (env is not core or _observes_anew(core)):  # the observations may have changed
        return {name: listed[name] for name in listed.keys() - _ABOUT_OBSERVATIONS}
    return listed


def _is_separate_rule(action_mask: Any, legal_actions: Any) -> bool:
    """Whether `action_mask` counts.

    If one class defines both, `action_mask` is taken for a helper that fills in the observation.
    """
    classes = (
        getattr(fn, "__qualname__", "").rpartition(".")[0] for fn in (action_mask, legal_actions)
    )
    return callable(action_mask) and (legal_actions is None or len(set(classes)) == 2)


def _observes_anew(env: Any) -> bool:
    """Whether a subclass has overridden how gymnax's environment is observed."""
    hooks = (getattr(type(env), name, None) for name in ("get_obs", "observe"))
    return any(hook and not hook.__module__.startswith("gymnax.") for hook in hooks)


def _from_gymnax(env: Any) -> bool:
    """Whether it is one of gymnax's tasks or a subclass of one. The base class does not count."""
    homes = (cls.__module__ for cls in type(env).__mro__)
    return any(home.startswith("gymnax.environments.") and home.count(".") > 2 for home in homes)
