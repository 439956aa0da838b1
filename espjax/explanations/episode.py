"""Episodes of a trained agent: one recorded whole, or many from which samples are kept."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.errors import InputError
from espjax.explanations import rollouts, table
from espjax.explanations.explainer import Explainer, Trained, check_is_run, once
from espjax.explanations.requests import read_observations
from espjax.explanations.rollouts import Budget, Player, Rollouts, Steps, joined, take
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
            return "one observation" if self.position.state is None else "one state"
        steps = f"{len(self):,} step{'s' * (len(self) > 1)}"
        return f"{'' if self.finished else 'the first '}{steps}, return {self.reward.sum():,.5g}"


class Visits(NamedTuple):
    """Samples of many episodes."""

    envs: EnvBatch  # [episodes, ...], one state drawn evenly from each
    signals: np.ndarray  # [steps, features + 1], the features and reward of every step
    terminates: bool  # whether any episode ended other than by its time limit
    extremes: np.ndarray  # [2, entries], the lowest and highest of each entry of the observations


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
    if epsilon and not player.env.spec.discrete:
        raise InputError(
            f"epsilon={epsilon} needs discrete actions, which {player.env.name} lacks."
        )
    chunks = _episodes(player, (Purpose.RECORD, number), [epsilon], (0, most_steps), width)
    steps, running = joined(list(chunks))
    steps = take(steps, (running[:, 0], 0))
    explored = steps.action != steps.proposed if epsilon else None
    reward, finished = steps.signals[:, -1], bool(steps.done[-1])
    return Episode(steps.envs, steps.action, reward, finished, epsilon, explored)


def play_to_explain(explainer: Explainer, number: int = 0) -> Episode:
    """An episode with a few random actions, from the program that will also measure its steps."""
    return record(explainer.player, EPSILON, number, MOST_STEPS, explainer.budget.episode_width)


def visit(
    explainer: Explainer, seeds: tuple[int, int], epsilon: Any, steps: tuple[int, int]
) -> Visits:
    """Play a block of episodes.

    Args:
        epsilon: the chance of a random action, for all episodes or for each.
        steps: the fewest and the most to take.
    """
    count, random = explainer.budget.width, np.random.default_rng(seeds)
    epsilons, every, lengths = np.full(count, epsilon), np.arange(count), np.zeros(count)
    kept, signals, extremes, terminates = None, [], [], False
    for played, running in _episodes(explainer.player, seeds, epsilons, steps, count):
        # Reservoir sampling: a new step replaces the kept one in proportion to its share.
        new = running.sum(axis=0)
        lengths += new
        drawn = take(played.envs, (random.integers(np.maximum(new, 1)), every))
        replaced = random.random(count) * lengths < new
        kept = drawn if kept is None else take(joined([kept, drawn]), every + count * replaced)
        # NumPy reduces a long axis far faster when it is the last.
        seen = played.envs.observation.reshape(running.size, -1).T.copy()
        extremes += [seen.min(axis=1), seen.max(axis=1)]
        signals.append(played.signals.reshape(running.size, -1))
        terminates |= bool(played.terminated.any())
    assert kept is not None
    ends = np.array([np.min(extremes, axis=0), np.max(extremes, axis=0)], float)
    return Visits(kept, np.concatenate(signals), terminates, ends)


@once
def survey(explainer: Explainer) -> Visits:
    """Episodes that range from the agent's own play to purely random play."""
    epsilons = np.linspace(0, 1, explainer.budget.width) ** 2
    return visit(explainer, (Purpose.SURVEY, 0), epsilons, _SURVEYED_STEPS)


def observed(env: Env, position: EnvBatch) -> dict[str, str]:
    """The entries of one observation by name, as text, if they are few."""
    names, values = env.traits.observation_names, np.ravel(position.observation)
    if len(values) > _MOST_VALUES:
        return {}
    if len(names) != len(values):
        names = [f"observation {index}" for index in range(len(values))]
    return dict(zip(names, map(_as_text, values), strict=True))


def underlying(env: Env, position: EnvBatch) -> dict[str, str]:
    """The scalars of the environment's own state by name, as text, if they are few."""
    leaves = jax.tree.leaves_with_path(env.inner_state(position.state))
    named = {
        jax.tree_util.keystr(path, simple=True, separator="."): _as_text(leaf)
        for path, leaf in leaves
        if np.ndim(leaf) == 0
    }
    return named if len(named) <= _MOST_VALUES else {}


def _as_text(value: np.ndarray) -> str:
    return f"{int(value):,}" if float(value).is_integer() else table.number(value)


def _episodes(
    player: Player, seeds: tuple[int, int], epsilons: Any, limits: tuple[int, int], width: int
) -> Iterator[tuple[Steps, np.ndarray]]:
    """Play an episode for each ε, a few steps at a time.

    With the steps comes a mask [steps, envs], which is false once an episode has ended.
    """
    places, (least_steps, most_steps) = np.arange(len(epsilons)), limits
    envs = take(rollouts.start(player, seeds, Budget.of(player).width), places)
    playing, ended = Rollouts.of(envs, (*seeds, places), epsilons), np.zeros(len(places), bool)
    discounts = np.zeros(len(player.env.features) + 1, np.float32)
    for time in range(0, most_steps, rollouts.STEPS):
        playing, steps, _ = rollouts.advance(player, playing, time, discounts, width)
        assert steps is not None
        over = np.logical_or.accumulate([ended, *steps.done])
        running, ended = ~over[:-1], over[-1]
        running[most_steps - time :] = False
        _check_actions(player.env, steps.proposed[running])
        yield steps, running
        if ended.all() and time + rollouts.STEPS >= least_steps:
            return


def _check_actions(env: Env, actions: np.ndarray) -> None:
    count = env.spec.num_actions
    if count and (outside := actions[(actions < 0) | (actions >= count)]).size:
        raise InputError(
            f"The policy chose action {outside[0]}, but {env.name} has actions 0 to {count - 1}."
        )
