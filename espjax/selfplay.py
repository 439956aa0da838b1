"""Trained agents as opponents in Tug-of-War: frozen ones, and a pool of the learner's past."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from espjax import rollout
from espjax._jax.keys import Stream, stream_key
from espjax.agents import Agent
from espjax.envs import Env
from espjax.envs.tug_of_war import opponents
from espjax.errors import InputError
from espjax.experiment import Experiment, classes
from espjax.goals.self_play import SUFFIX, as_member, check_game, stack, with_pool
from espjax.runs import Run
from espjax.settings import Rule

Opponent = str | Run | Sequence[Run]

_GAMES_AT_ONCE = 50


def against_itself(experiment: Experiment) -> Experiment:
    """Turn an experiment on Tug-of-War into self-play, against the learner's earlier policies.

    This adds the settings `loop.pool_size` and `loop.promote_at`.
    """
    loop = experiment.loop.with_self_play()
    name, made_of = experiment.name + SUFFIX, classes(experiment.agent, loop)
    return experiment.replace(loop=loop, algorithm=name, made_of=made_of).checked()


def against(experiment: Experiment, opponent: Opponent) -> Experiment:
    """Give an experiment on Tug-of-War another opponent.

    Args:
        opponent: A built-in player's name, a frozen run, or a pool of runs of one kind. A run
            folder keeps a digest of the frozen runs, and refuses to go on against others.
    """
    env = experiment.env
    check_game(env)
    if isinstance(opponent, str):
        return experiment.set({"env.opponent": opponent})
    runs: list[Any] = list(opponent) if isinstance(opponent, Sequence) else [opponent]
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise InputError(f"The opponent {opponent!r} is not a name, a run or a list of runs.")
    for run in runs:
        check_game(run.experiment.env)
    members = [as_member(run.experiment.agent, run.state) for run in runs]
    if len({jax.tree.structure(member) for member in members}) > 1:
        raise InputError("These opponents differ in algorithm or network; give runs of one kind.")
    return experiment.replace(env=with_pool(env, stack(members)))


def match(run: Run, opponent: Opponent, games: int = 500) -> pd.DataFrame:
    """Play a trained run greedily against opponents.

    Args:
        opponent: As for `against`.
        games: How many to play against each opponent.

    Returns:
        A row per opponent, with the shares of `wins`, `draws` and `losses`.
    """
    games = Rule(int, low=1).read("games", games)
    env = against(run.experiment, opponent).env
    members = np.arange(env.params.members).repeat(games)
    # The last block wraps around, so that all have one shape and one program.
    blocks = np.resize(members, (-(-len(members) // _GAMES_AT_ONCE), _GAMES_AT_ONCE))
    play = functools.partial(_play, run.experiment.agent, run.state, env, run.seed)
    scores = np.concatenate([play(*turn) for turn in enumerate(blocks)])
    scores = scores[: len(members)].reshape(-1, games)
    results = {"wins": 1.0, "draws": 0.5, "losses": 0.0}
    named = {"mixed": list(opponents.PLAYERS), "pool": range(len(scores))}
    return pd.DataFrame(
        {name: np.mean(scores == score, axis=1) for name, score in results.items()},
        pd.Index(named.get(env.params.opponent, [opponent]), name="opponent"),
    )


@jax.jit
def _play(
    agent: Agent, state: Any, env: Env, seed: jax.Array, turn: jax.Array, members: jax.Array
) -> jax.Array:
    """The score of one game against each of `members`."""
    policy = rollout.greedy(agent, state)
    reset_key, key = jax.random.split(jax.random.fold_in(stream_key(seed, Stream.INSPECT), turn))
    position = rollout.start(env, policy, reset_key, len(members))
    position = position._replace(state=position.state.replace(member=members))
    scores = rollout.accumulate(env, policy, key, position, lambda s: (s.reward[:, None], 1.0))
    return scores[:, 0]
