"""Taking actions for real, and summing what follows.

A trial takes each of several actions in one state, and plays all of them out under the same
random numbers, so that luck mostly cancels between them. Rollouts that reach the same state under
the same luck have the same future, which is then played only once.
"""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from espjax import repeatable
from espjax.agents import Explainable
from espjax.envs import Env, EnvBatch
from espjax.explanations import lanes
from espjax.explanations.lanes import FREE, Lanes, Sums, joined, take
from espjax.explanations.subject import Subject
from espjax.settings import LARGEST_INT
from espjax.types import PyTree

Progress = Callable[[str, int, int], None]  # what is being counted, how many are done, and of
_TAIL = 1e-4  # a rollout stops once the discount has fallen to this
_MOST_STEPS = 10_000
_BLOCKS_AT_ONCE = 32
_THREADS = 8  # a block is too small for XLA to share among cores


def silent(what: str, done: int, total: int) -> None:
    """Progress that nobody sees."""


class Outcomes(NamedTuple):
    """Some of the trials that were asked for."""

    row: np.ndarray  # [trials], which state
    rollout: np.ndarray  # [trials], which of its trials
    sums: np.ndarray  # [trials, actions, features + 1], discounted; the return last
    peak: np.ndarray  # [features + 1], the largest size in one step


@dataclasses.dataclass(frozen=True)
class Trials:
    """Actions to take in some states."""

    subject: Subject
    envs: EnvBatch  # [rows, ...]
    actions: np.ndarray  # [rows, actions]
    lots: np.ndarray  # [rows]; rows of one lot meet the same random numbers
    purpose: int  # and trials of two purposes never do
    returns: bool = True  # whether the reward is summed too, which can take far longer
    progress: Progress = silent

    @property
    def discounts(self) -> np.ndarray:
        return np.array([*self.subject.discounts, self.subject.reward_discount * self.returns], "f")

    def play(self, rows: np.ndarray, rollouts: range, levels: bool) -> Iterator[Outcomes]:
        """The trials of these rows, a few thousand at a time.

        Without `levels`, the sums of a trial leave out any future that all its actions share.
        """
        row, rollout = (part.ravel() for part in np.meshgrid(rows, np.array(rollouts)))
        order, count = np.lexsort((rollout, self.lots[row])), self.actions.shape[1]
        size = _BLOCKS_AT_ONCE * lanes.width() // count
        for first in range(0, len(order), size):
            self.progress("rollouts", first, len(order))
            part = order[first : first + size]
            block = self._lanes(row[part], rollout[part])
            yield Outcomes(row[part], rollout[part], *self._follow(block, levels))

    def samples(self, rollouts: int, levels: bool) -> tuple[np.ndarray, np.ndarray]:
        """The sums [rows, rollouts, actions, features + 1], and the peak.

        Where chance plays no part there is one rollout.
        """
        rollouts, rows = 1 if self.subject.exact else rollouts, len(self.actions)
        sums = np.empty((rows, rollouts, self.actions.shape[1], len(self.discounts)))
        peak = np.zeros(len(self.discounts))
        for outcomes in self.play(np.arange(rows), range(rollouts), levels):
            sums[outcomes.row, outcomes.rollout] = outcomes.sums
            peak = np.maximum(peak, outcomes.peak)
        return sums, peak

    def next_beliefs(self, rollouts: int) -> np.ndarray:
        """As `samples`, but after one step the agent's own GVFs stand in for the future."""
        rollouts, rows = 1 if self.subject.exact else rollouts, np.arange(len(self.actions))

        def of_rollout(rollout: int) -> np.ndarray:
            block = self._lanes(rows, np.full_like(rows, rollout))
            found = [_next_beliefs(*self._parts, each, self.discounts) for each in _padded(block)]
            return np.concatenate(found)[: self.actions.size].reshape(*self.actions.shape, -1)

        return np.stack(list(map(of_rollout, range(rollouts))), axis=1)

    @functools.cached_property
    def _parts(self) -> tuple[Any, Any, Env]:
        return self.subject.agent, self.subject.state, _without_time_limit(self.subject.env)

    def _lanes(self, row: np.ndarray, rollout: np.ndarray) -> Lanes:
        """A lane for each action of each trial."""
        forced = self.actions[row].ravel()
        row, rollout = (np.repeat(part, self.actions.shape[1]) for part in (row, rollout))

        def redrawn(key: lanes.KeyData) -> lanes.KeyData:
            """A key in the state is luck too, which the agent cannot know."""
            return key.replace(data=(key.data.T ^ rollout.astype(key.data.dtype) + 1).T)

        envs = lanes.map_keys(redrawn, take(self.envs, row))
        return Lanes.of(envs, (self.purpose, self.lots[row], rollout), self.subject.epsilon, forced)

    def _follow(self, block: Lanes, levels: bool) -> tuple[np.ndarray, np.ndarray]:
        shape = (-1, self.actions.shape[1])
        lane = np.arange(len(block.forced)).reshape(shape)  # in which each rollout now is
        weight = np.ones((*lane.shape, len(self.discounts)))
        total, peak = np.zeros_like(weight), np.zeros(len(self.discounts))
        for time in range(0, _MOST_STEPS, lanes.STEPS):
            lane = first_alike(block)[lane]
            running = np.abs(weight).max(axis=-1) > _TAIL
            if not levels:
                apart = (lane != lane[:, :1]) | (weight != weight[:, :1]).any(axis=-1)
                running &= apart.any(axis=1, keepdims=True)
            if not running.any():
                break
            needed, place = np.unique(lane[running], return_inverse=True)
            block, sums = self._advance(take(block, needed), time)
            lane[running], lane[~running], weight[~running] = place, 0, 0
            total[running] += weight[running] * sums.total[place]
            weight[running] *= sums.weight[place]
            peak = np.maximum(peak, sums.peak)
        return total, peak

    def _advance(self, block: Lanes, time: int) -> tuple[Lanes, Sums]:
        def advance(part: Lanes) -> tuple[EnvBatch, Sums]:
            envs, _, sums = lanes.advance(*self._parts, part, time, self.discounts)
            return jax.device_get((envs, sums))

        first, *others = _padded(block)
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            envs, sums = joined([advance(first), *pool.map(advance, others)])  # the first compiles
        free, peaks = np.full_like(block.forced, FREE), sums.peak.reshape(-1, len(self.discounts))
        moved = block._replace(envs=take(envs, slice(len(free))), forced=free)
        return moved, sums._replace(peak=peaks.max(axis=0))


def _padded(block: Lanes) -> Iterator[Lanes]:
    """In parts of one width, so that they share a program. The last wraps around."""
    count, width = len(block.forced), lanes.width()
    places = np.resize(np.arange(count), (math.ceil(count / width), width))
    return (take(block, rows) for rows in places)


@repeatable.jit
@jax.default_matmul_precision("highest")
def _next_beliefs(
    agent: Explainable, state: Any, env: Env, block: Lanes, discounts: jax.Array
) -> jax.Array:
    steps = lanes.advance(agent, state, env, block, 0, discounts, length=2)[1]
    later = agent.gvfs(state, steps.envs.observation[1], steps.action[1])
    return steps.signals[0, :, :-1] + steps.factors[0, :, :-1] * later


def horizon(discount: float) -> int:
    """The steps that a discount needs to fade."""
    if discount == 1:
        return _MOST_STEPS
    return min(math.ceil(math.log(_TAIL, discount)), _MOST_STEPS) if discount else 1


def first_alike(tree: PyTree) -> np.ndarray:
    """For each row of some arrays, the first row that has the same bits in all of them."""
    leaves = [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(tree) if leaf.size]
    rows = np.hstack([leaf.reshape(len(leaf), -1).view(np.uint8) for leaf in leaves])
    first: dict[bytes, int] = {}
    bits = rows.view(f"V{rows.shape[1]}").ravel().tolist()
    return np.array([first.setdefault(row, index) for index, row in enumerate(bits)])


def _without_time_limit(env: Env) -> Env:
    """GVFs bootstrap through a time limit, unless it is a rule of the task."""
    if env.traits.finite_horizon or "max_steps_in_episode" not in env.settings:
        return env
    return env.replace(params=dataclasses.replace(env.params, max_steps_in_episode=LARGEST_INT))
