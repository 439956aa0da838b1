"""Evaluating trained runs on fresh episodes, also in a changed environment."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from espjax import api, repeatable, rollout, simulators
from espjax._jax.bit_width import narrowed
from espjax._jax.keys import Stream, stream_key
from espjax.envs import Env, EnvBatch
from espjax.errors import InputError, StoreError, unknown
from espjax.experiment import Experiment
from espjax.goals.self_play import stack
from espjax.goals.start import misfit
from espjax.loops import Loop
from espjax.runs import Run, Runs
from espjax.settings import Rule
from espjax.training import programs, tracing
from espjax.types import Transition

_EPISODES = Rule(int, low=1, high=100_000)  # those of a run are played side by side
# Episodes at a time, over all runs. A CPU takes few, as a batch waits for its longest one.
_EPISODES_ON_CPU, _EPISODES_ON_ACCELERATOR = 512, 16_384
_MOST_RUNS_AT_ONCE = 128
_UNKNOWN, _FORBIDDEN = "unknown action", "forbidden action"  # added to the steps' `info`
_AFTER_TRAINING = np.uint32(2**31)  # no iteration has this number, so these episodes are new


class _Refereed(Env):
    """An environment that also reports the actions that it should not have been given."""

    def step(  # type: ignore[override]
        self, key: jax.Array, position: EnvBatch, action: jax.Array
    ) -> tuple[EnvBatch, Transition]:
        moved, step = super().step(key, position, action)
        unknown = forbidden = jnp.zeros(len(action), bool)
        if self.spec.discrete:
            unknown = (action < 0) | (action >= self.spec.num_actions)
            if (legal := self.spec.legal(position.observation, position.mask)) is not None:
                allowed = legal[jnp.arange(len(action)), action] | ~legal.any(axis=1)
                forbidden = ~unknown & ~allowed
        fouls = {_UNKNOWN: jnp.float32(unknown), _FORBIDDEN: jnp.float32(forbidden)}
        return moved, step.replace(info=(step.info or {}) | fouls)


def evaluate(
    runs: Runs | Run | Sequence[Run] | api.Location,
    changes: Mapping[str, Any] | None = None,
    episodes: int = 100,
    *,
    eval_steps: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> pd.DataFrame:
    """Score each run's greedy policy on episodes that its training never saw.

    The episodes follow from the run's seed, so a repeated call gives the same numbers, and runs
    with the same seed get the same random numbers. Returns do not include any shaping.

    Args:
        runs: What `train`, `sweep` or `load` gave, one or a list of their runs, or a folder's path.
        changes: Parameters of the environment, such as `{"env.length": 1.0}`. They must leave its
            observations and actions as the policy knows them.
        episodes: Episodes for each run, up to 100,000.
        eval_steps: Steps after which an episode is cut short. By default as in the run's training.
        progress: Called with the number of runs that are done, and of all runs.

    Returns:
        A row for every run, with its id, algorithm, environment, seed and the swept values that it
        trained with. `eval_return` and `eval_length` are means over the episodes, and `eval_error`
        is the standard error of the first. `eval_cut` is the share of episodes that were cut short,
        and scalars of the environment's `info` have columns as in the curves. All are NaN for a run
        that has `diverged`. An `unfinished` run is scored as it was stored at `step`, or has NaN if
        it has stored nothing.

    Raises:
        InputError: A policy chose an action that does not exist, or that a mask forbids.
    """
    episodes, changes = _EPISODES.read("episodes", episodes), _checked_changes(changes)
    eval_steps = Rule(int, low=1, optional=True).read("eval_steps", eval_steps)
    table, each = _listed(api.load(runs) if isinstance(runs, str | os.PathLike) else runs)
    room = _EPISODES_ON_CPU if jax.default_backend() == "cpu" else _EPISODES_ON_ACCELERATOR
    width = max(1, min(room // episodes, len(table), _MOST_RUNS_AT_ONCE))
    found: dict[int, dict[str, Any]] = {}
    with contextlib.closing(simulators):
        for batch in _batches(each, changes, eval_steps, width):
            found |= zip(batch, _scores([*batch.values()], width, episodes), strict=False)
            if progress:
                progress(len(found), len(table))
    scores = pd.DataFrame.from_dict(found, orient="index").reindex(table.index)
    steps = scores.pop("step").fillna(0).astype(int)
    flags = {"diverged": table.pop("diverged") | scores.pop("broken").eq(True)}
    first = ["eval_return", "eval_error", "eval_length", "eval_cut"]
    scores = scores[first + sorted(scores.columns.drop(first))].mask(flags["diverged"], axis=0)
    flags["unfinished"] = table.pop("unfinished")
    return table.assign(step=steps).join(scores).assign(**flags)


def _checked_changes(changes: Any) -> Mapping[str, Any]:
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
    runs: Iterator[tuple[int, Run]], changes: Mapping[str, Any], eval_steps: int | None, width: int
) -> Iterator[dict[int, Run]]:
    """The runs in the changed environment, by row, in batches that one program can play."""
    waiting: dict[tuple, dict[int, Run]] = collections.defaultdict(dict)
    trained = None
    for row, run in runs:
        if run.experiment is not trained:  # the seeds of a setting come together and share it
            trained = run.experiment
            loop = Loop(eval_steps=eval_steps or trained.loop.eval_steps)
            changed = trained.replace(env=_changed(trained, changes), loop=loop)
            kind = tracing.signature(changed), jax.tree.structure(run.state)
        waiting[kind][row] = dataclasses.replace(run, experiment=changed)
        if len(waiting[kind]) == width:
            yield waiting.pop(kind)
    yield from waiting.values()


def _changed(experiment: Experiment, changes: Mapping[str, Any]) -> Env:
    """The changed environment. Nothing trains, so the agent and loop need no new check."""
    env, known = experiment.env, [path for path in experiment.settings if path.startswith("env.")]
    if env.keeps_statistics:
        raise InputError(
            f"A wrapper in {env.name} keeps running statistics, which a stored policy lacks. "
            "Use the scores in the curves, or let the agent normalize in place of the wrapper."
        )
    for path in (path for path in changes if path not in known):
        if not hasattr(env.params, path.removeprefix("env.")):  # a derived one has its own error
            raise unknown(f"setting of {env.name}:", path, known)
    env = env.set({path[4:]: value for path, value in changes.items()}) if changes else env
    if change := misfit(experiment.agent, experiment.env, env):
        raise InputError(
            f"{' with '.join(changes)} changes {change}, which this {experiment.name} policy "
            "cannot take."
        )
    return env


def _scores(runs: list[Run], width: int, episodes: int) -> list[dict[str, Any]]:
    """A row for each run. The last run is repeated up to `width`, so that one program serves."""
    runs = runs + runs[-1:] * (width - len(runs))
    experiments = [run.experiment for run in runs]
    inputs = programs.stack(experiments, [run.seed for run in runs])
    limits = jax.tree.map(lambda *n: np.array(n, "i"), *(e.loop.eval_steps for e in experiments))
    with jax.default_matmul_precision("highest"):
        played, broken = _play(inputs, stack([run.state for run in runs]), limits, episodes)
    scores, cut, info = jax.tree.map(lambda array: np.asarray(array, float), played)
    returns, lengths = map(pd.DataFrame, scores.T)  # each [episodes, runs]
    means = {"eval_return": returns.mean(), "eval_length": lengths.mean(), "eval_cut": cut.mean(1)}
    for foul in (_UNKNOWN, _FORBIDDEN):
        shares, _ = info.pop(f"info_{foul}_per_step"), info.pop(f"info_{foul}")
        for row in np.flatnonzero((shares > 0) & ~np.asarray(broken)):
            raise _foul(runs[row], foul, shares[row])
    table = pd.DataFrame({**means, "eval_error": returns.sem(), **info})
    broken = np.asarray(broken) | ~np.isfinite(returns).all()
    return table.assign(step=[run.step for run in runs], broken=broken).to_dict("records")


def _foul(run: Run, foul: str, share: float) -> InputError:
    env = run.experiment.env
    wanted = f"one of the actions 0 to {env.spec.num_actions - 1}"
    problem = f"that {env.name} does not have"
    if foul == _FORBIDDEN:
        problem, wanted = f"that the mask of {env.name} forbids", "a legal action"
    return InputError(
        f"Run {run.id} chose an action {problem}, in {100 * share:.3g}% of its steps, so it has no "
        f"score. Make the policy return {wanted}."
    )


@functools.partial(repeatable.jit, static_argnums=3)
def _play(inputs: tracing.Inputs, states: Any, limits: Any, episodes: int) -> tuple:
    """Each run's episodes, and whether its agent has blown up."""

    def one(inputs: tracing.Inputs, state: Any, limit: jax.Array | None) -> tuple:
        agent, env = narrowed(inputs.agent), _Refereed(**vars(inputs.env.replace(unshaped=True)))
        key = jax.random.fold_in(stream_key(inputs.seed, Stream.EVALUATE), _AFTER_TRAINING)
        played = rollout.assess(env, rollout.greedy(agent, state), key, episodes, limit)
        return played, agent.diverged(state)

    return jax.vmap(one)(inputs, states, limits)
