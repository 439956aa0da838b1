"""navix's MiniGrid worlds."""

from typing import Any

import jax
import jax.numpy as jnp
import navix
from gymnax.environments import spaces

from espjax.envs.suites.base import Outcome, SuiteEnvironment, SuiteState
from espjax.settings import setting
from espjax.types import PyTree

_PICTURES = ("rgb", "rgb_first_person")
_SYMBOLS = ("symbolic", "symbolic_first_person", "categorical", "categorical_first_person")


def names() -> list[str]:
    return list(navix.registry())


def entry(name: str) -> tuple:
    return (navix.registry()[name],)


def refusal(name: str) -> str:
    return ""


class Navix(SuiteEnvironment):
    def __init__(self, name: str) -> None:
        doc = "What the agent sees: a function of `navix.observations`."
        own = navix.make(name)
        choices = dict.fromkeys([own.observation_fn.__name__, *_SYMBOLS, *_PICTURES])
        observation = setting(own.observation_fn.__name__, doc, choices=choices)
        super().__init__("navix", name, own.max_steps, {"observation": observation})
        self.action_names = tuple(action.__name__.replace("_", " ") for action in own.action_set)

    def build(self, **options: Any) -> Any:
        chosen, changed = options["observation"], {}
        if chosen != self.default_params.observation:
            changed["observation_fn"] = getattr(navix.observations, chosen)
        return navix.make(self.own_name, **changed)

    def start(self, env: Any, key: jax.Array) -> tuple[PyTree, PyTree]:
        return _parts(env, env.reset(key))

    def advance(
        self, env: Any, key: jax.Array, state: SuiteState, action: jax.Array, limit: Any
    ) -> Outcome:
        zero = jnp.int32(0)
        before = navix.Timestep(state.time, zero, zero, zero, zero, state.native.replace(key=key))
        # navix's `step` would also reset. Reaching its limit only truncates, which we ignore.
        after = env.replace(max_steps=limit)._step(before, action)
        return Outcome(*_parts(env, after), after.reward, after.is_termination(), {})

    def action_space(self, params: PyTree) -> spaces.Discrete:
        return spaces.Discrete(len(self.action_names))


make = Navix


def _parts(env: Any, timestep: Any) -> tuple[jax.Array, PyTree]:
    """The observation and the state. Its large cache of tiles is kept only for pictures."""
    state = timestep.state.replace(key=None)
    if env.observation_fn.__name__ in _PICTURES:
        return timestep.observation, state
    # Symbols come as uint8, which a network would take for pixels and divide by 255.
    return timestep.observation.astype(jnp.float32), state.replace(cache=None)
