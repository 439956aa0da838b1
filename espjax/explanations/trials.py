"""Taking actions for real, and summing the features and rewards that follow.

A trial takes each of several actions in one state, and plays all of them out with common random
numbers, so that most of the noise cancels between them. Rollouts that reach the same state with
the same seeds have the same future, which is then played only once.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from espjax.envs import EnvBatch
from espjax.envs.adapter.hosting import without_restarts
from espjax.explanations.explainer import Explainer
from espjax.explanations.rollouts import (
    STEPS,
    Columns,
    KeyData,
    Player,
    Rollouts,
    Steps,
    advance,
    map_keys,
    take,
)
from espjax.types import PyTree

Progress = Callable[[str, int, int], None]  # what is being counted, how many are done, the total
# Called with the rows of some trials, the time, and the first action's features less the second's
# in the next few steps: [steps, trials, features].
Watcher = Callable[[np.ndarray, int, np.ndarray], None]
_FADED = 1e-4  # a rollout stops once its discount has fallen to this
_MOST_STEPS = 10_000
_BLOCKS_AT_ONCE = 32


def silent(what: str, done: int, total: int) -> None:
    """Report no progress."""


class Outcomes(NamedTuple):
    """The results of some trials."""

    row: np.ndarray  # [trials], which state each began in
    repeat: np.ndarray  # [trials], which of that state's trials it is
    sums: np.ndarray  # [trials, actions, columns], as `Columns` names them
    peak: np.ndarray  # [columns], the largest magnitude in one step
    cut: np.ndarray  # [trials], true if the actions still had different futures when play stopped


@dataclasses.dataclass(frozen=True)
class Trials:
    """Actions to take in some states, one state to a row."""

    explainer: Explainer
    envs: EnvBatch  # [rows, ...]
    actions: np.ndarray  # [rows, actions], or [rows, actions, dimensions]
    seeds: np.ndarray  # [rows]; rows with equal seeds meet the same random numbers
    purpose: int  # trials with different purposes never share random numbers
    returns: bool = True  # whether the reward is summed too, which can take far longer
    progress: Progress = silent

    @property
    def discounts(self) -> np.ndarray:
        reward_discount = self.explainer.reward_discount if self.returns else 0
        return np.array([*self.explainer.discounts, reward_discount], np.float32)

    def play(
        self, rows: np.ndarray, repeats: range, whole: bool, watch: Watcher | None = None
    ) -> Iterator[Outcomes]:
        """Play these repeats of these rows, a few thousand trials at a time.

        Unless the sums must be `whole`, a trial stops once all its actions have led to the same
        state. That leaves the differences between them as they are.
        """
        row, repeat = (part.ravel() for part in np.meshgrid(rows, np.array(repeats)))
        order = np.lexsort((repeat, self.seeds[row]))
        size = _BLOCKS_AT_ONCE * self.explainer.budget.width // self.actions.shape[1]
        for first in range(0, len(order), size):
            self.progress("rollouts", first, len(order))
            part = order[first : first + size]
            yield self._play(row[part], repeat[part], whole, watch)

    def samples(self, repeats: int, whole: bool) -> Outcomes:
        """Play every row. Here the sums are [rows, repeats, actions, columns].

        Where chance plays no part, there is only one repeat.
        """
        repeats, rows = 1 if self.explainer.exact else repeats, np.arange(len(self.actions))
        sums = np.empty((len(rows), repeats, self.actions.shape[1], 2 * len(self.discounts)))
        peak, cut = np.zeros(sums.shape[-1]), np.zeros(sums.shape[:2], bool)
        for part in self.play(rows, range(repeats), whole):
            sums[part.row, part.repeat], cut[part.row, part.repeat] = part.sums, part.cut
            peak = np.maximum(peak, part.peak)
        return Outcomes(rows, np.arange(repeats), sums, peak, cut)

    def rough_sums(self) -> Columns:
        """The mean sums [rows, actions, ...] of a few repeats. Only their differences count."""
        repeats = self.explainer.budget.rough_repeats(len(self.actions) * self.actions.shape[1])
        return Columns.of(self.samples(repeats, whole=False).sums.mean(axis=1))

    def first_steps(self, repeat: int) -> Steps:
        """At least two steps of one trial of every row: [steps, rows * actions, ...]."""
        rows = np.arange(len(self.actions))
        rollouts, width = self._start(rows, np.full_like(rows, repeat)), self.explainer.budget.width
        # Only many repeats pay for compiling a shorter program.
        length = STEPS if self.explainer.exact else 2
        return advance(self._player, rollouts, 0, self.discounts, width, length=length)[1]

    @functools.cached_property
    def _player(self) -> Player:
        explainer = self.explainer
        player = Player(explainer.agent, explainer.player.state, explainer.env)
        return jax.device_put(player.without_time_limit())

    def _start(self, row: np.ndarray, repeat: np.ndarray) -> Rollouts:
        """A rollout for each action of each trial."""
        forced = self.actions[row].reshape(-1, *self.actions.shape[2:])
        row, repeat = (np.repeat(part, self.actions.shape[1]) for part in (row, repeat))

        def reseeded(key: KeyData) -> KeyData:
            """The agent cannot know a key in the state, so each repeat gets another."""
            return key.replace(data=(key.data.T ^ repeat.astype(key.data.dtype) + 1).T)

        envs = without_restarts(map_keys(reseeded, take(self.envs, row)))
        explainer, seeds = self.explainer, (self.purpose, self.seeds[row], repeat)
        behaviour = explainer.later.behaviour._replace(action=forced, first=True)
        left = Player(explainer.agent, explainer.state, explainer.env).steps_left(envs)
        return Rollouts.of(explainer.env.spec, envs, seeds, behaviour, left)

    def _play(
        self, row: np.ndarray, repeat: np.ndarray, whole: bool, watch: Watcher | None
    ) -> Outcomes:
        """Play until every rollout has ended, or its discounts have faded."""
        rollouts, signals = self._start(row, repeat), len(self.discounts)
        # For each trial and action, the row of `rollouts` that plays it. Equal ones share a row.
        where = np.arange(len(rollouts.seeds)).reshape(len(row), -1)
        discount = np.ones((*where.shape, 2 * signals))
        total, peak, cut = np.zeros_like(discount), np.zeros(2 * signals), np.zeros(len(row), bool)
        for time in range(0, _MOST_STEPS + 1, STEPS):
            where = first_alike(rollouts)[where]
            apart = (where != where[:, :1]) | (discount != discount[:, :1]).any(axis=-1)
            apart = apart.any(axis=1, keepdims=True)
            running = (np.abs(discount[..., :signals]).max(axis=-1) > _FADED) & (time < _MOST_STEPS)
            cut |= (apart & ~running & (discount[..., -1] != 0)).any(axis=1)
            running &= apart | whole
            if not running.any():
                break
            needed, place = np.unique(where[running], return_inverse=True)
            keep = ("signals", "done") if watch else ()
            rollouts, steps, sums = advance(
                self._player,
                take(rollouts, needed),
                time,
                self.discounts,
                self.explainer.budget.width,
                keep,
            )
            where[running], where[~running], discount[~running] = place, 0, 0
            total[running] += discount[running] * sums.total[place]
            discount[running] *= sums.discount[place]
            peak = np.maximum(peak, sums.peak.max(axis=0))
            if watch and (live := (running & apart).any(axis=1)).any():
                both = _until_done(steps)[:, where[live]] * running[live, :, None]
                watch(row[live], time, both[:, :, 0] - both[:, :, 1])
        return Outcomes(row, repeat, total, peak, cut)


def _until_done(steps: Steps) -> np.ndarray:
    """The features [steps, envs, features], with zeros after the end of each episode."""
    ended_before = np.cumsum(steps.done, axis=0) > steps.done
    return np.where(ended_before[..., None], 0, steps.signals[..., :-1])


def horizon(discount: float) -> int:
    """The steps that a rollout lasts at most, at this discount."""
    if discount == 1:
        return _MOST_STEPS
    return min(math.ceil(math.log(_FADED, discount)), _MOST_STEPS) if discount else 1


def first_alike(tree: PyTree) -> np.ndarray:
    """For each row of some arrays, the first row that has the same bits in all of them."""
    leaves = [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(tree) if leaf.size]
    rows = np.hstack([leaf.reshape(len(leaf), -1).view(np.uint8) for leaf in leaves])
    first: dict[bytes, int] = {}
    bits = rows.view(f"V{rows.shape[1]}").ravel().tolist()
    return np.array([first.setdefault(row, index) for index, row in enumerate(bits)])
