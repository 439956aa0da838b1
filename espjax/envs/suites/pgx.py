"""pgx's games for one player: 2048 and the five of MinAtar."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import pgx
from gymnax.environments import spaces

from espjax.envs import minatar
from espjax.envs.suites.base import DEFAULT_LIMIT, Outcome, SuiteEnvironment, SuiteState
from espjax.settings import LARGEST_INT, setting
from espjax.types import PyTree

_FREEWAY_LIMIT = 2501  # pgx counts down from 2,500 to -1


def names() -> list[str]:
    return list(pgx.available_envs())


def entry(name: str) -> tuple:
    return ()  # pgx has no registry, so its names never change


def refusal(name: str) -> str:
    alone = name == "2048" or name.startswith("minatar-")
    return "" if alone else "is a game for several players, and espjax takes pgx's games for one"


def make(name: str) -> SuiteEnvironment:
    return Play2048("pgx", name, DEFAULT_LIMIT, {}) if name == "2048" else MinAtar(name)


class _Game(SuiteEnvironment):
    def build(self, **options: Any) -> Any:
        return type(pgx.make(self.own_name))(**options)

    def start(self, env: Any, key: jax.Array) -> tuple[PyTree, PyTree]:
        state = env.init(key)
        return state.observation, state

    def advance(
        self, env: Any, key: jax.Array, state: SuiteState, action: jax.Array, limit: Any
    ) -> Outcome:
        after = env.step(state.native, action, key)
        return Outcome(after.observation, after, after.rewards[0], after.terminated, {})

    def action_space(self, params: PyTree) -> spaces.Discrete:
        return spaces.Discrete(len(self.action_names))


class Play2048(_Game):
    action_names = ("left", "up", "right", "down")

    def action_mask(self, state: SuiteState, params: PyTree) -> jax.Array:
        return state.native.legal_action_mask


class MinAtar(_Game):
    """Every action is always legal, so there is no mask."""

    def __init__(self, name: str) -> None:
        own = pgx.make(name)
        doc = "The chance that the game repeats its last action, whatever the agent chose."
        sticky = setting(own.sticky_action_prob, doc, static=True, low=0, high=1)
        self.is_freeway = name == "minatar-freeway"
        limit = _FREEWAY_LIMIT if self.is_freeway else DEFAULT_LIMIT
        super().__init__("pgx", name, limit, {"sticky_action_prob": sticky})
        game = name.removeprefix("minatar-").title().replace("_", "")
        in_gymnax = SimpleNamespace(name=f"{game}-MinAtar", action_set=own.minimal_action_set)
        self.__dict__.update(minatar.names(in_gymnax))  # the actions and channels are the same

    def start(self, env: Any, key: jax.Array) -> tuple[PyTree, PyTree]:
        observation, state = super().start(env, key)
        if self.is_freeway:  # its timer is not observed, so our time limit truncates instead
            state = state.replace(_terminate_timer=jnp.int32(LARGEST_INT))
        return observation, state
