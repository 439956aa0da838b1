"""Episodes of a trained agent: one recorded whole, or many of which a sample is kept."""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.envs.adapter import hosting
from espjax.errors import InputError
from espjax.explanations import rollouts, text
from espjax.explanations.explainer import Explainer, Trained, check_is_run, once
from espjax.explanations.requests import read_observations
from espjax.explanations.rollouts import (
    Behaviour,
    Budget,
    Player,
    Rollouts,
    Steps,
    joined,
    put,
    take,
)
from espjax.settings import Rule

EPSILON = 0.1  # as in the paper; a few random actions reach states where the choice matters
MOST_STEPS = 5000  # some episodes never end
_MOST_VALUES = 12  # that are listed by name
_SURVEYED_STEPS = 100, 500  # the fewest and the most that each environment takes


class Purpose(enum.IntEnum):
    """The first of a rollout's seeds, so that no two uses share random numbers."""

    RECORD = 0
    SURVEY = 1
    FIT = 2
    RANK = 3
    CHECK = 4
    VISIT = 5
    AUDIT = 6
    SCREEN = 7
    SCORE = 8
    IMITATE = 9


@dataclasses.dataclass(frozen=True)
class Episode:
    """The states in which an agent chose, and what it did there."""

    position: EnvBatch  # [steps, ...], of NumPy arrays
    action: np.ndarray | None = None  # [steps, ...]; None where nothing was played
    reward: np.ndarray | None = None  # [steps]
    finished: bool = False  # whether it was played to its end
    epsilon: float = 0.0  # the chance of a random action
    explored: np.ndarray | None = None  # [steps], true where a random action was played

    @classmethod
    def of_observation(cls, env: Env, observation: Any) -> "Episode":
        """A lone observation, in its own shape or flat. The state behind it is unknown."""
        with contextlib.suppress(ValueError):  # `read_observations` says what is wrong
            if np.ndim(observation) == 1:
                observation = np.reshape(observation, env.spec.observation_shape)
        rows, leading = read_observations(env, observation)
        if leading:
            raise InputError(f"This is a batch of {len(rows)} observations; give one.")
        env.require_mask(None, ", in Python; or explain a step of an episode")
        return cls(EnvBatch(rows, None))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.position.observation)

    def at(self, time: int | np.ndarray) -> EnvBatch:
        return take(self.position, time)

    def follows_chance(self, time: int) -> bool:
        """Whether a random action led to this step, counted from 0."""
        return self.explored is not None and bool(time > 0 and self.explored[time - 1])

    @property
    def summary(self) -> str:
        if self.reward is None:
            kind = "observation" if self.position.state is None else "state"
            return f"one {kind}" if len(self) == 1 else f"{len(self)} {kind}s"
        steps = f"{len(self):,} step{'s' * (len(self) > 1)}"
        return f"{'' if self.finished else 'the first '}{steps}, return {self.reward.sum():,.5g}"


class Chunk(NamedTuple):
    """A few steps of the episodes that are still being played."""

    episodes: np.ndarray  # [envs], which ones those are
    steps: Steps
    running: np.ndarray  # [steps, envs], false once an episode has ended


class Episodes(NamedTuple):
    """What is kept of many episodes."""

    totals: np.ndarray  # [episodes, features + 1], undiscounted; the last is the return
    lengths: np.ndarray  # [episodes]
    last: Steps  # [episodes], the final step of each
    drawn: EnvBatch  # [episodes], one state drawn evenly from each
    sample: Steps  # [samples], drawn evenly from all steps

    @property
    def returns(self) -> np.ndarray:
        return self.totals[:, -1]


def play(
    run: Trained, epsilon: float = 0.0, number: int = 0, most_steps: int = MOST_STEPS
) -> Episode:
    """Play an episode, greedily or with chance `epsilon` of a random legal action.

    The same `number` gives the same episode, and the same start for every run of a task.

    Args:
        most_steps: where to stop an episode that has not ended.
    """
    check_is_run(run)
    player = Player(run.experiment.agent, run.state, run.experiment.env)
    return record(player, epsilon, number, most_steps, width=1)


def record(player: Player, epsilon: float, number: int, most_steps: int, width: int) -> Episode:
    """The episode of `play`, from a program that steps `width` environments at once."""
    epsilon = Rule(float, low=0, high=1).read("epsilon", epsilon)
    number = Rule(int, low=0).read("episode", number)
    most_steps = Rule(int, low=1).read("most_steps", most_steps)
    chunks = list(
        play_chunks(player, (Purpose.RECORD, number), Behaviour(epsilon), 1, width, most_steps)
    )
    steps, running = joined([chunk[1:] for chunk in chunks])
    steps = take(steps, (running[:, 0], 0))
    explored, spec = None, player.env.spec
    if epsilon and spec.discrete:
        explored = steps.action != steps.proposed
    elif epsilon:
        own = np.clip(steps.proposed, spec.action_low, spec.action_high)
        explored = ~np.isclose(steps.action, own).all(axis=1)
    reward, finished = steps.signals[:, -1], bool(steps.done[-1])
    return Episode(steps.envs, steps.action, reward, finished, epsilon, explored)


def play_to_explain(explainer: Explainer, number: int = 0) -> Episode:
    """An episode with a few random actions, from the program that will also measure its steps."""
    return record(explainer.player, EPSILON, number, MOST_STEPS, explainer.budget.episode_width)


def play_many(
    explainer: Explainer, seeds: tuple[int, int], behaviour: Behaviour, count: int
) -> Episodes:
    """Play episodes to their ends. The same seeds give any policy the same starts and chances."""
    chunks = play_chunks(explainer.player, seeds, behaviour, count, explainer.budget.width)
    return collect(chunks, count, explainer.budget.samples)


@once
def survey(explainer: Explainer) -> Steps:
    """A sample [steps] of what can happen in the agent's own, random and constant play."""
    count, (least, most) = explainer.budget.width, _SURVEYED_STEPS
    spec, random = explainer.env.spec, np.random.default_rng(0)
    actions: np.ndarray
    if spec.discrete:
        actions = random.permutation(max(count, spec.num_actions))[:count] % spec.num_actions
    else:
        low, high = rollouts.action_range(spec)
        actions = random.uniform(low, high, (count, len(low)))
    # Holding one action reaches extremes that neither good play nor random play does.
    holds = np.arange(count) % 4 == 3
    behaviour = Behaviour(np.linspace(0, 1, count) ** 2, action=actions, always=holds)
    seeds = Purpose.SURVEY, 0
    chunks = play_chunks(explainer.player, seeds, behaviour, count, count, most, least_steps=least)
    # Steps after a reset are as good as any. Endings are rare and matter, so they are added.
    episodes = collect(chunks, count, explainer.budget.samples, after_resets=True)
    return joined([episodes.sample, take(episodes.last, episodes.last.done)])


def play_chunks(
    player: Player,
    seeds: tuple[int, int],
    behaviour: Behaviour,
    count: int,
    width: int,
    most_steps: int = MOST_STEPS,
    least_steps: int = 0,
    copies: int = 1,
) -> Iterator[Chunk]:
    """Play episodes a few steps at a time, and drop each once it has ended.

    Args:
        width: how many environments the compiled program steps at once.
        least_steps: until then, an environment whose episode has ended plays on.
        copies: how often each of the `count` episodes is played, with a behaviour of its own.
    """
    if player.env.keeps_statistics:
        raise InputError(
            f"A wrapper in {player.env.name} keeps running statistics, which a stored policy "
            "lacks, so it cannot be played again. Let the agent normalize in place of the wrapper."
        )
    block, places = Budget.of(player).width, np.tile(np.arange(count), copies)
    starts = [rollouts.start(player, (*seeds, first), block) for first in range(0, count, block)]
    envs = take(joined(starts), places)
    envs = envs if least_steps else hosting.without_restarts(envs)
    playing = Rollouts.of(player.env.spec, envs, (*seeds, places), behaviour)
    episodes, ended = np.arange(len(places)), np.zeros(len(places), bool)
    discounts = np.zeros(len(player.env.features) + 1, np.float32)
    for time in range(0, most_steps, rollouts.STEPS):
        playing, steps, _ = rollouts.advance(player, playing, time, discounts, width)
        over = np.logical_or.accumulate([ended, *steps.done])
        running, ended = ~over[:-1], over[-1]
        running[most_steps - time :] = False
        _check_actions(player.env, steps.proposed[running], steps.allowed[running])
        yield Chunk(episodes, steps, running)
        if ended.any() and time + rollouts.STEPS >= least_steps:
            playing, episodes, ended = take((playing, episodes, ended), ~ended)
        if not len(episodes):
            return


def collect(
    chunks: Iterable[Chunk], count: int, samples: int, after_resets: bool = False
) -> Episodes:
    """Sum up `count` episodes, and keep at most `samples` of their steps."""
    random, totals, lengths = np.random.default_rng(0), None, np.zeros(count)
    sample: list[Steps] = []
    share = 1.0  # of all steps, that the sample holds
    for episodes, steps, running in chunks:
        if totals is None:
            totals = np.zeros((count, steps.signals.shape[-1]))
            last, drawn = jax.tree.map(lambda array: array[0].copy(), (steps, steps.envs))
        new, every = running.sum(axis=0), np.arange(len(episodes))
        lengths[episodes] += new
        totals[episodes] += np.where(running[..., None], steps.signals, 0).sum(axis=0, dtype=float)
        put(last, episodes[new > 0], take(steps, (new[new > 0] - 1, every[new > 0])))
        # Reservoir sampling: a new step replaces the drawn one in proportion to its share.
        replace = random.random(len(new)) * lengths[episodes] < new
        put(
            drawn,
            episodes[replace],
            take(steps.envs, (random.integers(new[replace]), every[replace])),
        )
        kept = (running | after_resets) & (random.random(running.shape) < share)
        sample.append(take(steps, np.nonzero(kept)))
        while (size := sum(len(part.done) for part in sample)) > samples:
            sample, share = [take(joined(sample), random.random(size) < 0.5)], share / 2
    assert totals is not None
    return Episodes(totals, lengths, last, drawn, joined(sample))


def entries(observations: Any) -> np.ndarray:
    """A batch of observations as floats [batch, entries]."""
    array = np.asarray(observations, float)
    return array.reshape(len(array), math.prod(array.shape[1:]))


def entry_names(env: Env) -> list[str]:
    """What to call each entry of an observation."""
    names, shape = env.traits.observation_names, env.spec.observation_shape
    if len(names) == math.prod(shape):
        return list(names)
    if len(shape) == 3 and len(names) == shape[-1]:
        return [f"{names[c]} at row {y}, column {x}" for y, x, c in np.ndindex(shape)]
    return [f"observation {index}" for index in range(math.prod(shape))]


def observed(env: Env, position: EnvBatch) -> dict[str, str]:
    """The entries of one observation by name, as text, if they are few."""
    values = np.ravel(position.observation)
    if len(values) > _MOST_VALUES:
        return {}
    return dict(zip(entry_names(env), map(_as_text, values), strict=True))


def underlying(env: Env, position: EnvBatch) -> dict[str, str]:
    """The scalars of the environment's own state by name, as text, if they are few."""
    leaves = jax.tree.leaves_with_path(hosting.visible(env.inner_state(position.state)))
    named = {
        jax.tree_util.keystr(path, simple=True, separator="."): _as_text(leaf)
        for path, leaf in leaves
        if np.ndim(leaf) == 0
    }
    return named if len(named) <= _MOST_VALUES else {}


def _as_text(value: np.ndarray) -> str:
    return f"{int(value):,}" if float(value).is_integer() else text.number(value)


def _check_actions(env: Env, actions: np.ndarray, allowed: np.ndarray) -> None:
    count = env.spec.num_actions
    if count and (outside := actions[(actions < 0) | (actions >= count)]).size:
        raise InputError(
            f"The policy chose action {outside[0]}, but {env.name} has actions 0 to {count - 1}."
        )
    for action in actions[~allowed][:1]:
        raise InputError(
            f"The policy chose action {action} where the mask of {env.name} forbids it."
        )
    if not count and not np.isfinite(actions).all():
        raise InputError(
            "The policy chose an action that is not finite; the run may have diverged."
        )
