"""brax's robots.

Every episode starts from a newly drawn state. brax's own `AutoResetWrapper` would instead go back
to the first state that it drew.
"""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments import spaces

from espjax.envs.suites.base import Outcome, SuiteEnvironment, SuiteState, constructor_options
from espjax.settings import setting
from espjax.types import PyTree

with contextlib.redirect_stdout(io.StringIO()):  # MuJoCo prints which optional backends it lacks
    import brax.envs
    import mujoco

if not hasattr(mujoco.MjModel, "geom_solmix"):  # as after a plain `pip install brax`
    raise ImportError(f"it does not work with MuJoCo {mujoco.__version__}")

_LIMIT = 1000  # the default of `brax.envs.create`
_BACKENDS = ("generalized", "spring", "positional", "mjx")


def names() -> list[str]:
    return list(brax.envs._envs)


def entry(name: str) -> tuple:
    return (brax.envs._envs[name],)


def refusal(name: str) -> str:
    broken = "fails in brax itself, whose fluid forces use an argument that JAX has removed"
    return broken if name == "swimmer" else ""


class Brax(SuiteEnvironment):
    costly_reset = True

    def __init__(self, name: str) -> None:
        options = constructor_options(brax.envs._envs[name], {}, but=())
        if "backend" in options:
            doc = "The physics engine. spring and positional are quicker and less exact."
            options["backend"] = setting(options["backend"].default, doc, choices=_BACKENDS)
        super().__init__("brax", name, _LIMIT, options)

    def build(self, **options: Any) -> Any:
        with _without_notices():
            return brax.envs.get_environment(self.own_name, **options)

    def start(self, env: Any, key: jax.Array) -> tuple[PyTree, PyTree]:
        state = env.reset(key)
        return state.obs, state

    def advance(
        self, env: Any, key: jax.Array, state: SuiteState, action: jax.Array, limit: Any
    ) -> Outcome:
        # brax updates the metrics in place, so it gets a copy.
        after = env.step(state.native.replace(metrics=dict(state.native.metrics)), action)
        return Outcome(after.obs, after, jnp.asarray(after.reward), after.done > 0, after.metrics)

    def action_space(self, params: PyTree) -> spaces.Box:
        # Robots whose motors have another range rescale these actions themselves.
        return spaces.Box(-1.0, 1.0, (self.native(params).action_size,))


make = Brax


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """Silence the deprecation warnings of brax's models, which MuJoCo would also log to a file."""
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Brax System")
            yield
    finally:
        mujoco.set_mju_user_warning(before)
