"""A trained run as it is looked into: with its own features, or with ones chosen afterwards."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
import numpy as np

from espjax.agents import Explainable
from espjax.envs import Env
from espjax.envs.features import Feature
from espjax.envs.probes import is_deterministic
from espjax.errors import InputError
from espjax.experiment import Experiment

Features = str | Sequence[Feature] | None  # a set's name, a list, or the run's own
T = TypeVar("T")


@runtime_checkable
class Trained(Protocol):
    """What is read of a `Run`."""

    @property
    def experiment(self) -> Experiment: ...
    @property
    def state(self) -> Any: ...
    @property
    def seed(self) -> int: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    agent: Any
    state: Any
    env: Env  # with the features that are spoken of
    seed: int
    post_hoc: bool  # the agent has no GVFs of these features, so they have to be measured

    @classmethod
    def of(cls, run: Trained, features: Features = None) -> "Subject":
        """Kept on the run, so that what is learned of it serves every later question."""
        check_is_run(run)
        agent, env = run.experiment.agent, run.experiment.env
        if not env.spec.discrete:
            raise InputError(
                f"{env.name} has continuous actions, and explanations compare discrete ones."
            )
        if features is not None or not env.features:
            env = env.set({"features": "default" if features is None else features})
        if not env.features:
            raise InputError("An explanation needs at least one feature; try features='generic'.")
        own = env.features == run.experiment.env.features
        believes = own and isinstance(agent, Explainable) and run.experiment.agent.explains
        subject = cls(agent, run.state, env, run.seed, post_hoc=not believes)
        return vars(run).setdefault("_subjects", {}).setdefault(env.features, subject)

    @functools.cached_property
    def epsilon(self) -> float:
        """The chance of a random action in the policy that follows the one in question."""
        return 0.0 if self.post_hoc else _as_written(self.agent.gvf_epsilon)

    @functools.cached_property
    def reward_discount(self) -> float:
        return _as_written(self.agent.discount)

    @functools.cached_property
    def discounts(self) -> tuple[float, ...]:
        """Of each feature."""
        if self.post_hoc:
            own = [feature.discount for feature in self.env.features]
            return tuple(self.reward_discount if each is None else each for each in own)
        return tuple(map(_as_written, np.asarray(_gvf_discounts(self.agent, self.env))))

    @functools.cached_property
    def exact(self) -> bool:
        """Whether one rollout tells all."""
        return not self.epsilon and is_deterministic(self.env)


def once(fn: Callable[[Subject], T]) -> Callable[[Subject], T]:
    """Compute something dear only once for each subject."""

    @functools.wraps(fn)
    def remembered(subject: Subject) -> T:
        if fn.__name__ not in vars(subject):
            vars(subject)[fn.__name__] = fn(subject)
        return vars(subject)[fn.__name__]

    return remembered


def check_is_run(run: Any) -> None:
    if not isinstance(run, Trained):
        raise InputError(f"{run!r} is not one run; pick one, such as runs[0].")


def _as_written(value: Any) -> float:
    """0.99, and not the 0.9900000095 that float32 makes of it."""
    return float(str(np.float32(value)))


@jax.jit
def _gvf_discounts(agent: Explainable, env: Env) -> jax.Array:
    return agent.gvf_discounts(env.spec)
