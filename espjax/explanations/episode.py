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
from espjax.explanations import lanes
from espjax.explanations.lanes import Lanes, Steps, joined, take
from espjax.explanations.requests import read_observations
from espjax.explanations.subject import Subject, Trained, check_is_run, once
from espjax.settings import Rule

EPSILON = 0.1  # the paper's: it reaches states in which the choice matters
MOST_STEPS = 5000  # some episodes never end
_SURVEYED_STEPS = 100, 500  # of each lane, at least and at most


class Purpose(enum.IntEnum):
    """The first word of a lane's luck. No two uses share random numbers."""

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
    explored: np.ndarray | None = None  # [steps], true where chance overruled the agent

    @classmethod
    def of_observation(cls, env: Env, observation: Any) -> "Episode":
        """A lone observation, in its own shape or flat. The state behind it is unknown.

        Args:
            env: the task.
            observation: [*observation_shape], or flat.
        """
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
        """Whether a random action led to a step.

        Args:
            time: the step, counted from 0.
        """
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
    signals: np.ndarray  # [steps, features + 1], of every step played; the reward last
    terminates: bool  # whether any episode did
    extremes: np.ndarray  # [2, entries], the lowest and highest of each entry of the observations


def play(
    run: Trained, epsilon: float = 0.0, number: int = 0, most_steps: int = MOST_STEPS
) -> Episode:
    """Play an episode, greedily or with chance `epsilon` of a random legal action.

    The same `number` gives the same episode, and the same start for every run of a task.

    Args:
        run: any run.
        epsilon: the chance of a random action.
        number: which episode.
        most_steps: where to stop one that has not ended.
    """
    check_is_run(run)
    epsilon = Rule(float, low=0, high=1).read("epsilon", epsilon)
    number = Rule(int, low=0).read("episode", number)
    most_steps = Rule(int, low=1).read("most_steps", most_steps)
    agent, env = run.experiment.agent, run.experiment.env
    if epsilon and not env.spec.discrete:
        raise InputError(f"epsilon={epsilon} needs discrete actions, which {env.name} lacks.")
    chunks = _episodes(agent, run.state, env, (Purpose.RECORD, number), [epsilon], (0, most_steps))
    steps, running = joined(list(chunks))
    steps = take(steps, (running[:, 0], 0))
    explored = steps.action != steps.proposed if epsilon else None
    reward, finished = steps.signals[:, -1], bool(steps.done[-1])
    return Episode(steps.envs, steps.action, reward, finished, epsilon, explored)


def visit(subject: Subject, luck: tuple[int, int], epsilon: Any, steps: tuple[int, int]) -> Visits:
    """Play a block of episodes, for so many steps at least and at most.

    `epsilon` is one number, or one for each.
    """
    count, random = lanes.width(), np.random.default_rng(luck)
    epsilons, every, lengths = np.full(count, epsilon), np.arange(count), np.zeros(count)
    kept, signals, extremes, terminates = None, [], [], False
    parts = subject.agent, subject.state, subject.env
    for played, running in _episodes(*parts, luck, epsilons, steps):
        new = running.sum(axis=0)
        lengths += new
        drawn = take(played.envs, (random.integers(np.maximum(new, 1)), every))
        replaced = random.random(count) * lengths < new
        kept = drawn if kept is None else take(joined([kept, drawn]), every + count * replaced)
        seen = played.envs.observation.reshape(running.size, -1)
        extremes += [seen.min(axis=0), seen.max(axis=0)]
        signals.append(played.signals.reshape(running.size, -1))
        terminates |= bool(played.terminated.any())
    assert kept is not None
    ends = np.array([np.min(extremes, axis=0), np.max(extremes, axis=0)], float)
    return Visits(kept, np.concatenate(signals), terminates, ends)


@once
def survey(subject: Subject) -> Visits:
    """Episodes that range from the agent's own play to pure chance."""
    epsilons = np.linspace(0, 1, lanes.width()) ** 2
    return visit(subject, (Purpose.SURVEY, 0), epsilons, _SURVEYED_STEPS)


@once
def batch_like(subject: Subject) -> EnvBatch:
    """The shapes and types of a batch of this task's states."""
    parts = subject.agent, subject.state, subject.env
    return jax.eval_shape(lanes.start, *parts, np.zeros(3, np.uint32))


def _episodes(
    agent: Any, state: Any, env: Env, luck: tuple[int, int], epsilons: Any, limits: tuple[int, int]
) -> Iterator[tuple[Steps, np.ndarray]]:
    """An episode for each ε, a few steps at a time, and which steps belong: [steps, lanes]."""
    places, (least_steps, most_steps) = np.arange(len(epsilons)), limits
    envs = take(lanes.start(agent, state, env, np.array([*luck, 0], np.uint32)), places)
    ended, discounts = np.zeros(len(places), bool), np.zeros(len(env.features) + 1, np.float32)
    for time in range(0, most_steps, lanes.STEPS):
        block = Lanes.of(envs, (*luck, places), epsilons)
        envs, steps, _ = jax.device_get(lanes.advance(agent, state, env, block, time, discounts))
        over = np.logical_or.accumulate([ended, *steps.done])
        running, ended = ~over[:-1], over[-1]
        running[most_steps - time :] = False
        _check_actions(env, steps.proposed[running])
        yield steps, running
        if ended.all() and time + lanes.STEPS >= least_steps:
            return


def _check_actions(env: Env, actions: np.ndarray) -> None:
    count = env.spec.num_actions
    if count and (outside := actions[(actions < 0) | (actions >= count)]).size:
        raise InputError(
            f"The policy chose action {outside[0]}, but {env.name} has actions 0 to {count - 1}."
        )
