"""Trained runs: their curves, and their agents."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import pandas as pd

from espjax import repeatable
from espjax._jax.bit_width import in_32_bits
from espjax.agents import Explainable, HasQValues
from espjax.agents.base import over_batch
from espjax.errors import InputError, StoreError
from espjax.experiment import Experiment
from espjax.loops.base import init_agent
from espjax.store import folder
from espjax.store.checkpoints import Arrays
from espjax.store.plan import Plan
from espjax.store.trees import from_arrays
from espjax.store.waves import WaveFolder, WaveRecord
from espjax.training import tracing


@dataclasses.dataclass(frozen=True)
class Run:
    """One seed of one experiment, with its trained agent.

    Its methods take one observation or a batch with any leading axes, and JAX can trace them.
    """

    id: int  # the column `run` of the curves
    seed: int  # from which all its random numbers came
    step: int  # environment steps that this policy has had
    experiment: Experiment = dataclasses.field(repr=False)  # with its swept settings
    state: Any = dataclasses.field(repr=False)  # the agent's

    def act(self, observation: Any, mask: Any = None) -> jax.Array:
        """The greedy action.

        Args:
            observation: as the environment gives it, or as one array [..., *observation_shape].
            mask: [..., actions], true where legal. It is needed where the environment's
                `action_mask` reads the state.

        Returns:
            The action as the environment takes it, with the observation's leading axes.
        """
        env = self.experiment.env
        env.require_mask(mask)
        return env.applied(self._call("greedy", *env.read(observation, mask)))

    def act_and_remember(
        self, observation: Any, memory: Any = None, mask: Any = None
    ) -> tuple[jax.Array, Any]:
        """The greedy action of an agent that remembers its episode.

        Args:
            observation: as for `act`.
            memory: what the last call returned, or None at the start of an episode.
            mask: as for `act`.

        Returns:
            The action, and the next memory. For an agent without one it stays None.
        """
        env = self.experiment.env
        env.require_mask(mask)
        seen = _arrays(*env.read(observation, mask))
        action, memory = _step(self.experiment.agent, self.state, memory, *seen)
        return env.applied(action), memory

    def q_values(self, observation: Any, mask: Any = None) -> jax.Array:
        """The agent's value of each action.

        Args:
            observation: as for `act`.
            mask: [..., actions], true where legal. By default, what the observation shows.

        Returns:
            [..., actions], -inf for an illegal one.
        """
        if not isinstance(self.experiment.agent, HasQValues):
            raise InputError(f"A {self.experiment.name} agent has no q_values; dqn has.")
        return self._call("q_values", *self.experiment.env.read(observation, mask))

    def gvfs(self, observation: Any, action: Any = None) -> jax.Array:
        """An ESP agent's prediction of each feature's discounted sum.

        Args:
            observation: as for `act`.
            action: [...], one for each observation. By default, every action.

        Returns:
            [..., actions, features], or [..., features] for the given actions.
        """
        if not isinstance(self.experiment.agent, Explainable):
            raise InputError(f"A {self.experiment.name} agent has no gvfs; esp_dqn has.")
        return self._call("gvfs", self.experiment.env.read(observation)[0], action)

    def _call(self, method: str, *arrays: Any) -> jax.Array:
        return _call(method, self.experiment.agent, self.state, *_arrays(*arrays))


def _arrays(*given: Any) -> list[jax.Array | None]:
    return [None if each is None else jnp.asarray(each) for each in given]


@functools.partial(repeatable.jit, static_argnums=0)
@in_32_bits
def _call(method: str, agent: Any, state: Any, *arrays: jax.Array | None) -> jax.Array:
    if agent.initial_carry(state) is not None:
        raise InputError(
            f"{type(agent).__name__} remembers its episode, so one observation is not enough; use "
            "`action, memory = run.act_and_remember(observation, memory)`."
        )
    # As in explanations. An accelerator's default rounds enough to change some actions.
    with jax.default_matmul_precision("highest"):
        return getattr(agent, method)(state, *arrays)


@repeatable.jit
@in_32_bits
def _step(agent: Any, state: Any, memory: Any, observation: jax.Array, mask: Any) -> tuple:
    def step(batch: jax.Array, mask: jax.Array | None) -> tuple:
        def for_each(initial: jax.Array, given: jax.Array) -> jax.Array:
            return jnp.broadcast_to(given, (*leading, *initial.shape)).reshape(-1, *initial.shape)

        initial = jax.tree.map(jnp.asarray, agent.initial_carry(state))
        carry = jax.tree.map(for_each, initial, initial if memory is None else memory)
        carry, action = agent.step(state, None, carry, batch, mask)
        return action, carry

    leading = observation.shape[: observation.ndim - len(state.spec.observation_shape)]
    with jax.default_matmul_precision("highest"):
        return over_batch(step, state.spec, observation, mask)


class Runs(Sequence[Run]):
    """The runs of a sweep or a folder. An agent is read only when its run is asked for.

    `espjax.train`, `espjax.sweep` and `espjax.load` make it.

    Args:
        plan: the settings and seed of every run.
        waves: where their curves and policies are kept.
        experiment: gives the experiment of one of the plan's configurations.
        ids: the runs to show. By default, all.
    """

    def __init__(
        self,
        plan: Plan,
        waves: Sequence[WaveRecord],
        experiment: Callable[[int], Experiment],
        ids: Iterable[int] | None = None,
    ) -> None:
        self.plan, self.waves = plan, waves
        self.ids = list(plan.ids if ids is None else ids)
        self._experiment = experiment
        self._places = {run: (wave, row) for wave in waves for row, run in enumerate(wave.runs)}
        self._agents = functools.lru_cache(maxsize=2)(_agents)

    @functools.cached_property
    def curves(self) -> pd.DataFrame:
        """A row per run and evaluation, as in curves.csv."""
        table = folder.curves(self.plan, self.waves)
        return table[table["run"].isin(self.ids)].reset_index(drop=True)

    @property
    def final(self) -> pd.DataFrame:
        """The last row of each run."""
        return self.curves.drop_duplicates("run", keep="last").reset_index(drop=True)

    @property
    def diverged(self) -> list[int]:
        """The ids of the runs whose weights or returns have blown up."""
        final = self.final
        return final.loc[final["diverged"].astype(bool), "run"].tolist()

    @property
    def unfinished(self) -> list[int]:
        """The ids of the runs that have not had all of their steps yet."""
        done = {run for wave in self.waves if wave.finished(self.plan) for run in wave.runs}
        return [run for run in self.ids if run not in done]

    def snapshot_steps(self, index: int) -> list[int]:
        """The steps at which a run's policy was kept; see `loop.snapshots`.

        Args:
            index: of the run, in this sequence.
        """
        wave, _ = self._place(self.ids[index])
        return wave.policy_steps()

    def at(self, index: int, step: int | None = None) -> Run:
        """A run as it was at a snapshot.

        Args:
            index: of the run, in this sequence.
            step: one of `snapshot_steps`. By default, the latest that is stored.
        """
        run = self.ids[index]
        wave, row = self._place(run)
        kept = sorted({*wave.policy_steps(), *wave.checkpoint_steps()})
        if not kept:
            raise StoreError(f"Run {run} has stored no policy yet; let its training go on.")
        if step is not None and step not in kept:
            raise InputError(f"Run {run} has no policy at step {step}; it has {kept}.")
        step = kept[-1] if step is None else step
        config, seed = self.plan.runs[run]
        experiment = self._experiment(config)
        arrays = {name: array[row, ...] for name, array in self._agents(wave, step).items()}
        traces, key = tracing.of(experiment), jax.eval_shape(_any_key)
        with traces.context():
            like = init_agent.eval_shape(traces.inputs.agent, key, experiment.env.spec)
        state = from_arrays(arrays, like)
        return Run(run, seed, step, experiment, jax.device_put(state))

    def _place(self, run: int) -> tuple[WaveRecord, int]:
        if run not in self._places:
            raise StoreError(f"Run {run} has not started; repeat the command that trains it.")
        return self._places[run]

    @overload
    def __getitem__(self, index: int) -> Run: ...

    @overload
    def __getitem__(self, index: slice) -> "Runs": ...

    def __getitem__(self, index: int | slice) -> "Run | Runs":
        if isinstance(index, slice):
            return Runs(self.plan, self.waves, self._experiment, self.ids[index])
        return self.at(index)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        pairs = ", ".join(f"{base.algorithm} on {base.env}" for base in self.plan.bases)
        return f"<{len(self)} runs of {pairs}>"


def _any_key() -> jax.Array:
    return jax.random.key(0, impl="threefry2x32")


def _agents(wave: WaveRecord, step: int) -> Arrays:
    if step in wave.policy_steps() or not isinstance(wave, WaveFolder):
        return wave.policy(step)
    carry = wave.checkpoint(step)
    return {
        name.removeprefix("agent."): a for name, a in carry.items() if name.startswith("agent.")
    }
