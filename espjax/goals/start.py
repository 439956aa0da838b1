"""Warm starts: training from stored weights in place of random ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from espjax.agents import Agent
from espjax.agents.tabular import Tabular
from espjax.envs import Env
from espjax.goals.data_file import DataFile, file_setting
from espjax.settings import Holder
from espjax.types import PyTree, Spec


@dataclasses.dataclass(frozen=True)
class Policies(DataFile):
    """Stored policies to start from.

    A value that was restored from a run folder has only their name and digest, so its checks pass.
    `espjax.stored_policies` returns a subclass that has the weights and makes the checks.
    """

    reader: ClassVar[str] = "espjax.stored_policies"

    def check(self, agent: Agent, env: Env) -> None:
        """Raise `InputError` unless they are for this network and environment."""

    def check_seeds(self, seeds: Sequence[int]) -> None:
        """Raise `InputError` unless each seed has a policy to start from."""

    def params(self, like: PyTree, seed: jax.Array) -> PyTree:
        """This seed's parameters, in the structure of `like`."""
        return self.needed()


class Start(Holder):
    start_from: Policies | None = file_setting(
        Policies,
        "A run folder whose final weights replace the random first ones, seed for seed; or DIR:RUN "
        "to start every seed from one run.",
    )

    def check(self, agent: Agent, env: Env) -> None:
        if self.start_from:
            self.start_from.check(agent, env)

    def check_seeds(self, seeds: Sequence[int]) -> None:
        if self.start_from:
            self.start_from.check_seeds(seeds)

    def state(self, agent: Agent, state: Any, seed: jax.Array) -> Any:
        """A new agent's state, with the stored parameters if there are any."""
        if not self.start_from:
            return state
        return agent.with_params(state, self.start_from.params(state.params, seed))


def misfit(agent: Agent, trained: Env, env: Env) -> str:
    """The change that keeps a policy for `trained` from acting in `env`, or an empty string."""
    indexed = isinstance(agent, Tabular) or not trained.spec.observation_shape

    def needs(spec: Spec) -> dict[str, Any]:
        return {
            "shape of an observation": spec.observation_shape,
            "number of actions": spec.num_actions or len(spec.action_low),
            "number of states": indexed and spec.num_states,
        }

    then, now = needs(trained.spec), needs(env.spec)
    for what in (what for what in then if then[what] != now[what]):
        return f"the {what} from {then[what]} to {now[what]}"
    renumbered = now["number of states"] and _numbering(trained) != _numbering(env)
    return "the numbering of states" if renumbered else ""


def _numbering(env: Env) -> tuple[str, list]:
    """The traced program of `state_index`. Unlike the function itself, it can be compared."""
    assert env.spec.state_index
    like = jax.ShapeDtypeStruct(env.layout.shape, env.layout.dtype)
    traced = jax.make_jaxpr(env.spec.state_index)(like)
    return str(traced), [np.asarray(constant).tolist() for constant in traced.consts]
