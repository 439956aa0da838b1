"""Starting from trained weights in place of random ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from espjax.agents import Agent
from espjax.envs import Env
from espjax.goals.data_file import DataFile, file_setting
from espjax.settings import Holder
from espjax.types import PyTree


@dataclasses.dataclass(frozen=True)
class Policies(DataFile):
    """Trained policies as a run folder remembers them: by name and digest, with nothing to check.

    `espjax.stored_policies` gives the kind that has the weights.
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
