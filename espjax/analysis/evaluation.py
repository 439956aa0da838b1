"""Playing trained runs again: in fresh episodes, and under other parameters."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from espjax import api, repeatable, rollout
from espjax.agents.tabular import Tabular
from espjax.errors import InputError, StoreError, unknown
from espjax.experiment import Experiment
from espjax.goals.self_play import stack
from espjax.keys import Stream, stream_key
from espjax.runs import Run, Runs
from espjax.settings import Rule
from espjax.training import programs

_EPISODES = Rule(int, low=1, high=1_000_000)
_EPISODES_AT_ONCE = 128  # of one run
_RUNS_AT_ONCE = {"cpu": 4}  # as a batch lasts as long as its longest episode
_RUNS_ON_AN_ACCELERATOR = 128


def evaluate(
    runs: Runs | Run | Sequence[Run] | api.Location,
    changes: Mapping[str, Any] | None = None,
    episodes: int = 100,
    *,
    progress: Callable[[int, int], object] | None = None,
) -> pd.DataFrame:
    """Score each run's greedy policy on episodes that its training never saw.

    The episodes follow from the run's seed, so a repeated call gives the same numbers, and runs
    with one seed meet the same chances. Rewards are those from before any shaping.

    Args:
        runs: What `train`, `sweep` or `load` gave, one or a list of their runs, or a folder's path.
        changes: Parameters of the environment, such as `{"env.length": 1.0}`. They must leave its
            observations and actions as the policy knows them.
        episodes: Episodes for each run.
        progress: Called with the number of runs that are done, and of all runs.

    Returns:
        A row for every run, with its id, algorithm, environment, seed and the swept values that it
        trained with. `eval_return` and `eval_length` are means over the episodes, and `eval_error`
        is the standard error of the first. They are NaN for a run that has `diverged`. An
        `unfinished` run is scored as it was stored at `step`, or has NaN if it has stored nothing.
    """
    episodes = _EPISODES.read("episodes", episodes)
    changes = _checked(changes)
    table, each = _listed(api.load(runs) if isinstance(runs, str | os.PathLike) else runs)
    steps, scores = np.zeros(len(table), int), np.full((len(table), 3), np.nan)
    played = np.zeros(len(table), bool)
    for rows, batch in _batches(each, changes, len(table)):
        steps[rows] = [run.step for run in batch[: len(rows)]]
        scores[rows], played[rows] = _scores(batch, episodes)[: len(rows)], True
        if progress:
            progress(int(played.sum()), len(table))
    table["diverged"] |= played & np.isnan(scores[:, 0])
    scores[table["diverged"]] = np.nan
    measured = dict(zip(("eval_return", "eval_error", "eval_length"), scores.T, strict=True))
    flags = {name: table.pop(name) for name in ("diverged", "unfinished")}
    return table.assign(step=steps, **measured, **flags)


def _checked(changes: Any) -> Mapping[str, Any]:
    if not isinstance(changes, Mapping | None):
        raise InputError(f'changes={changes!r} is not a dictionary, such as {{"env.length": 1.0}}.')
    for path in changes or ():
        if not str(path).startswith("env.") or path == "env.features":
            raise InputError(
                f"{path} is not a parameter of the environment, and an evaluation changes only "
                "those, such as env.max_steps_in_episode."
            )
    return changes or {}


def _listed(runs: Any) -> tuple[pd.DataFrame, Iterator[tuple[int, Run]]]:
    """A row for each run, and the runs that have a policy, each with its row."""
    if isinstance(runs, Runs):
        table = runs.plan.describe(runs.ids)
        flags = {
            name: table["run"].isin(getattr(runs, name)) for name in ("diverged", "unfinished")
        }
        return table.assign(**flags), _stored(runs, flags["unfinished"].tolist())
    listed = runs if isinstance(runs, list | tuple) else [runs]
    if not (listed and all(isinstance(run, Run) for run in listed)):
        raise InputError(f"{runs!r:.60} is not runs, a run, a list of runs or a folder's path.")
    rows = [(run.id, run.experiment.name, run.experiment.env.name, run.seed) for run in listed]
    table = pd.DataFrame(rows, columns=["run", "algorithm", "env", "seed"])
    early = [0 < r.step <= (loop := r.experiment.loop).steps - loop.iteration_steps for r in listed]
    return table.assign(diverged=False, unfinished=early), enumerate(listed)


def _stored(runs: Runs, unfinished: Sequence[bool]) -> Iterator[tuple[int, Run]]:
    kept = (wave for wave in runs.waves if wave.policy_steps() or wave.checkpoint_steps())
    stored = {run for wave in kept for run in wave.runs}
    rows = [row for row, run in enumerate(runs.ids) if run in stored or not unfinished[row]]
    if not rows:
        raise StoreError("No run has stored a policy yet; let the training go on.")
    return ((row, runs[row]) for row in rows)


def _batches(
    runs: Iterator[tuple[int, Run]], changes: Mapping[str, Any], count: int
) -> Iterator[tuple[list[int], list[Run]]]:
    """Rows, and their changed runs, which one program can play. All batches have one length."""
    width = min(count, _RUNS_AT_ONCE.get(jax.default_backend(), _RUNS_ON_AN_ACCELERATOR))
    waiting: dict[tuple, dict[int, Run]] = collections.defaultdict(dict)
    trained = None
    for row, run in runs:
        if run.experiment is not trained:  # the seeds of a setting are neighbours, and share it
            trained, changed = run.experiment, _changed(run.experiment, changes)
            kind = programs.signature(changed.replace(loop=None)), jax.tree.structure(run.state)
        waiting[kind][row] = dataclasses.replace(run, experiment=changed)
        if len(waiting[kind]) == width:
            yield list(waiting[kind]), list(waiting.pop(kind).values())
    for rest in waiting.values():
        batch = list(rest.values())
        yield list(rest), batch + batch[-1:] * (width - len(batch))


def _changed(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    """Only the environment is checked again, since nothing trains."""
    env, known = experiment.env, [path for path in experiment.settings if path.startswith("env.")]
    for path in (path for path in changes if path not in known):
        if not hasattr(env.params, path.removeprefix("env.")):  # a derived one has its own error
            raise unknown(f"setting of {env.name}:", path, known)
    env = env.set({path[4:]: value for path, value in changes.items()}) if changes else env

    def needs(spec: Any) -> dict[str, Any]:
        indexed = isinstance(experiment.agent, Tabular) or not spec.observation_shape
        return {
            "shape of an observation": spec.observation_shape,
            "number of actions": spec.num_actions or len(spec.action_low),
            "number of states": indexed and spec.num_states,
            "numbering of states": indexed and spec.state_index,
        }

    then, now = needs(experiment.env.spec), needs(env.spec)
    for what in (what for what in then if then[what] != now[what]):
        raise InputError(
            f"{' with '.join(changes)} changes the {what} from {then[what]} to {now[what]}, "
            f"which this {experiment.name} policy cannot take."
        )
    return experiment.replace(env=env.replace(unshaped=True))


def _scores(runs: Sequence[Run], episodes: int) -> np.ndarray:
    """The mean return, its standard error and the mean length: [runs, 3]."""
    inputs = programs.stack([run.experiment for run in runs], [run.seed for run in runs])
    states, turns = stack([run.state for run in runs]), -(-episodes // _EPISODES_AT_ONCE)
    size = -(-episodes // turns)
    played = [np.asarray(_play(inputs, states, turn, size), float) for turn in range(turns)]
    returns, lengths = np.concatenate(played, axis=1)[:, :episodes].T
    errors = pd.DataFrame(returns).sem(skipna=False)
    return np.stack([returns.mean(axis=0), errors, lengths.mean(axis=0)], axis=1)


@functools.partial(repeatable.jit, static_argnums=3)
def _play(inputs: programs.Inputs, states: Any, turn: jax.Array, episodes: int) -> jax.Array:
    """The return and length of new episodes, NaN after a blow-up: [runs, episodes, 2]."""

    def one(inputs: programs.Inputs, state: Any) -> jax.Array:
        agent, env, seed = inputs
        # Training's evaluations are numbered from 0 upwards, and these downwards.
        key = jax.random.fold_in(stream_key(seed, Stream.EVALUATE), -1 - turn)
        scores = rollout.evaluate(env, rollout.greedy(agent, state), key, episodes)
        broken = agent.diverged(state) | ~jnp.isfinite(scores).all()
        return jnp.where(broken, np.nan, scores)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(inputs, states)
