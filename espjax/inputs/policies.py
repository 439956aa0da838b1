"""Reading trained runs' weights, for other runs to start from."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax.agents import Agent
from espjax.agents.tabular import Tabular
from espjax.envs import Env
from espjax.errors import InputError, StoreError
from espjax.goals.start import Policies, misfit
from espjax.settings import values
from espjax.store.checkpoints import Arrays
from espjax.store.plan import Base, Plan
from espjax.store.settings_data import differences, same
from espjax.store.trees import from_arrays, to_arrays
from espjax.store.tuning import runs_in
from espjax.store.upgrade.arrays import WEIGHTS
from espjax.store.values import to_data
from espjax.store.warm_start import WarmStart, with_steps
from espjax.store.waves import WaveRecord
from espjax.types import PyTree

# What the weights mean. Some, such as the activation, change no shape.
_NETWORK = (
    *("hidden", "activation", "channels", "strides", "layer_norm", "network", "action_input"),
    *("dueling", "standardize", "normalize_observations", "memory_size", "head_hidden"),
    *("combiner", "combiner_hidden", "baseline_hidden", "center_gvfs", "resolution", "levels"),
    "estimate",
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Weights(Policies):
    """`arrays` have a row for each of `seeds`. Without seeds, the one row serves every seed."""

    origin: Base = dataclasses.field(kw_only=True, repr=False)
    diverged: Sequence[int] = dataclasses.field(default=(), repr=False)  # seeds that have no row

    @property
    def name(self) -> str:
        return WarmStart.parse(self.label).name

    def check(self, agent: Agent, env: Env) -> None:
        if env.name != self.origin.env:
            raise self._refusal(f"was trained on {self.origin.env}, not on {env.name}.")
        own = {f"agent.{name}": value for name, value in values(agent).items() if name in _NETWORK}
        if agent.uses_features:
            own["env.features"] = env.settings["features"]
        stored = {path: data for path, data in self.origin.settings.items() if path in own}
        if lines := differences(stored, {path: to_data(value) for path, value in own.items()}):
            raise self._refusal(f"holds {self.origin.algorithm} with another network:\n{lines}")
        if isinstance(agent, Tabular) and (change := misfit(agent, self._trained_in(env), env)):
            raise self._refusal(f"was trained with other env. settings, which changes {change}.")

    def _trained_in(self, env: Env) -> Env:
        """`env` with the source's parameters, as far as a folder holds their values."""
        now = {name: to_data(value) for name, value in env.settings.items() if name != "features"}
        then = {name: self.origin.settings.get(f"env.{name}", now[name]) for name in now}
        held = (name for name in now if not isinstance(then[name], Mapping))
        return env.set({name: then[name] for name in held if not same(then[name], now[name])})

    def check_seeds(self, seeds: Sequence[int]) -> None:
        held = set(self.needed().get("seeds", seeds))
        for seed in (seed for seed in seeds if seed not in held):
            lack = "diverged with" if seed in self.diverged else "has no run with"
            raise self._refusal(
                f"{lack} seed {seed}. Each seed starts from the stored run with that seed; train "
                "other seeds, or start all from one run, as DIR:RUN."
            )

    def params(self, like: PyTree, seed: jax.Array) -> PyTree:
        arrays = dict(self.needed())
        seeds = arrays.pop("seeds", np.zeros(1))
        rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(seeds), *x.shape), x.dtype), like)
        problem = f"holds {self.origin.algorithm}, whose weights do not fit this agent and task."
        try:
            stored = from_arrays(arrays, {"params": rows})["params"]
        except StoreError as error:
            raise self._refusal(f"{problem} {error}") from error
        if len(arrays) > len(jax.tree.leaves(stored)):
            raise self._refusal(f"{problem} It has parts that this agent lacks.")
        row = jnp.argmax(seeds == seed)
        return jax.tree.map(lambda each, new: jnp.asarray(each, new.dtype)[row], stored, like)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"loop.start_from={self.name} {problem}")


def stored_policies(source: Any) -> Policies:
    """Read trained policies as a value for the setting `loop.start_from`.

    A run that starts from them takes the final weights and running statistics. Its optimiser,
    replay buffer, warm-up and schedules begin afresh. The environment and the network must be the
    source's, but parameters of the environment and settings of the training may differ.

    One stored run starts every seed. Of several, each seed starts from the run with the same seed.
    The new folder keeps the source's name and a digest of these weights, not the weights. So a
    resume needs the source again: it may have moved, but must hold the same policies.

    Args:
        source: A `Run`, `Runs`, or the path of a run folder. `DIR:3` is run 3 of a folder, and
            `DIR:8-15` those runs. They must be finished, and all of one setting.

    Returns:
        The setting's value, for `Experiment.set`.
    """
    if isinstance(source, str | os.PathLike):
        return _of_folder(os.fspath(source))
    if hasattr(source, "plan"):
        return _of_runs("runs", source.plan, source.waves, source.ids)
    if not hasattr(source, "experiment"):
        raise InputError(f"{source!r:.60} is not a run, runs or the path of a run folder.")
    experiment, name = source.experiment, f"run {source.id}"
    if experiment.agent.diverged(source.state):
        raise InputError(f"loop.start_from={name} has diverged; start from another.")
    settings = {path: to_data(value) for path, value in experiment.settings.items()}
    arrays = {k: a[None] for k, a in to_arrays({"params": source.state.params}).items()}
    name = with_steps(name, source.step, settings.get("loop.start_from"))
    return _Weights.named(name, arrays, origin=Base(experiment.name, experiment.env.name, settings))


def _of_folder(text: str) -> Policies:
    chosen = None if Path(text).exists() else re.fullmatch(r"(.+):(\d{1,9})(?:-(\d{1,9}))?", text)
    path = chosen[1] if chosen else text
    try:
        folder = runs_in(path)
        plan = folder.plan()
    except StoreError as error:
        raise StoreError(
            f"Cannot read loop.start_from: {error} A resume needs it too, since the new folder "
            "keeps only a digest of the weights that it started from."
        ) from error
    ids = range(int(chosen[2]), int(chosen[3] or chosen[2]) + 1) if chosen else None
    if ids is not None and not (ids and ids[-1] < len(plan.runs)):
        raise InputError(f"loop.start_from={text}: {path} has runs 0 to {len(plan.runs) - 1}.")
    name = Path(path).expanduser().resolve().name + text.removeprefix(path)
    return _of_runs(name, plan, folder.waves(), ids or plan.ids)


def _of_runs(name: str, plan: Plan, waves: Sequence[WaveRecord], ids: Sequence[int]) -> Policies:
    configs = {plan.runs[run][0] for run in ids}
    if len(configs) != 1:
        raise InputError(
            f"loop.start_from={name} holds {len(configs)} settings; choose the runs of one, as "
            "DIR:RUN or DIR:FIRST-LAST, by the column `run` of curves.csv."
        )
    (config,), wanted = configs, set(ids)
    rows: dict[int, Mapping[str, np.ndarray]] = {}  # by seed
    diverged, steps = [], 0
    for wave in (w for w in waves if not wanted.isdisjoint(w.runs) and w.finished(plan)):
        curves, weights = wave.curves(), _final_weights(wave)
        steps = max(steps, wave.policy_steps()[-1])
        broken = set(curves.loc[curves["diverged"], "run"])
        for row, run in enumerate(wave.runs):
            if run in wanted and run in broken:
                diverged.append(plan.runs[run][1])
            elif run in wanted:
                rows[plan.runs[run][1]] = {k: array[row] for k, array in weights.items()}
    if left := len(wanted) - len(rows) - len(diverged):
        raise InputError(f"loop.start_from={name} has {left:,} unfinished runs; finish them first.")
    if not rows:
        raise InputError(f"loop.start_from={name} has diverged; start from another.")
    seeds = sorted(rows)
    arrays = {k: np.stack([rows[seed][k] for seed in seeds]) for k in rows[seeds[0]]}
    arrays |= {"seeds": np.array(seeds, np.int32)} if len(wanted) > 1 else {}
    origin = plan.bases[plan.configs[config].base]._replace(settings=plan.settings(config))
    name = with_steps(name, steps, origin.settings.get("loop.start_from"))
    return _Weights.named(name, arrays, origin=origin, diverged=diverged)


def _final_weights(wave: WaveRecord) -> Arrays:
    if not (steps := wave.policy_steps()):
        raise StoreError(f"loop.start_from is damaged: run {wave.runs[0]} has lost its policy.")
    return {k: array for k, array in wave.policy(steps[-1]).items() if k.startswith(WEIGHTS)}
