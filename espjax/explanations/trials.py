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
from espjax.explanations.explainer import Explainer
from espjax.explanations.rollouts import (
    STEPS,
    KeyData,
    Player,
    Rollouts,
    Steps,
    Sums,
    advance,
    map_keys,
    take,
)
from espjax.types import PyTree

Progress = Callable[[str, int, int], None]  # what is being counted, how many are done, the total
_FADED = 1e-4  # a rollout stops once its discount has fallen to this
_MOST_STEPS = 10_000
_BLOCKS_AT_ONCE = 32


def silent(what: str, done: int, total: int) -> None:
    """Report no progress."""


class Outcomes(NamedTuple):
    """The results of some trials."""

    row: np.ndarray  # [trials], which state each began in
    repeat: np.ndarray  # [trials], which of that state's trials it is
    sums: np.ndarray  # [trials, actions, features + 1], discounted; the last is the return
    peak: np.ndarray  # [features + 1], the largest magnitude in one step


@dataclasses.dataclass(frozen=True)
class Trials:
    """Actions to take in some states, one state to a row."""

    explainer: Explainer
    envs: EnvBatch  # [rows, ...]
    actions: np.ndarray  # [rows, actions]
    seeds: np.ndarray  # [rows]; rows with equal seeds meet the same random numbers
    purpose: int  # trials with different purposes never share random numbers
    returns: bool = True  # whether the reward is summed too, which can take far longer
    progress: Progress = silent

    @property
    def discounts(self) -> np.ndarray:
        reward_discount = self.explainer.reward_discount if self.returns else 0
        return np.array([*self.explainer.discounts, reward_discount], np.float32)

    def play(self, rows: np.ndarray, repeats: range, whole: bool) -> Iterator[Outcomes]:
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
            rollouts = self._start(row[part], repeat[part])
            yield Outcomes(row[part], repeat[part], *self._finish(rollouts, whole))

    def samples(self, repeats: int, whole: bool) -> tuple[np.ndarray, np.ndarray]:
        """The sums [rows, repeats, actions, features + 1], and the largest step of each signal.

        Where chance plays no part, there is only one repeat.
        """
        repeats, rows = 1 if self.explainer.exact else repeats, len(self.actions)
        sums = np.empty((rows, repeats, self.actions.shape[1], len(self.discounts)))
        peak = np.zeros(len(self.discounts))
        for outcomes in self.play(np.arange(rows), range(repeats), whole):
            sums[outcomes.row, outcomes.repeat] = outcomes.sums
            peak = np.maximum(peak, outcomes.peak)
        return sums, peak

    def first_steps(self, repeat: int) -> Steps:
        """The first few steps of one trial of every row: [steps, rows * actions, ...]."""
        rows = np.arange(len(self.actions))
        steps = self._advance(self._start(rows, np.full_like(rows, repeat)), 0, record=True)[1]
        assert steps is not None
        return steps

    @functools.cached_property
    def _player(self) -> Player:
        explainer = self.explainer
        player = Player(explainer.agent, explainer.player.state, explainer.env)
        return jax.device_put(player.without_time_limit())

    def _start(self, row: np.ndarray, repeat: np.ndarray) -> Rollouts:
        """A rollout for each action of each trial."""
        forced = self.actions[row].ravel()
        row, repeat = (np.repeat(part, self.actions.shape[1]) for part in (row, repeat))

        def reseeded(key: KeyData) -> KeyData:
            """The agent cannot know a key in the state, so each repeat gets another."""
            return key.replace(data=(key.data.T ^ repeat.astype(key.data.dtype) + 1).T)

        envs = map_keys(reseeded, take(self.envs, row))
        seeds = self.purpose, self.seeds[row], repeat
        return Rollouts.of(envs, seeds, self.explainer.epsilon, forced)

    def _finish(self, rollouts: Rollouts, whole: bool) -> tuple[np.ndarray, np.ndarray]:
        """Play until every rollout has ended or faded. Gives the sums and peaks of `Outcomes`."""
        # For each trial and action, the row of `rollouts` that plays it. Equal ones share a row.
        where = np.arange(len(rollouts.seeds)).reshape(-1, self.actions.shape[1])
        discount = np.ones((*where.shape, len(self.discounts)))
        total, peak = np.zeros_like(discount), np.zeros(len(self.discounts))
        for time in range(0, _MOST_STEPS, STEPS):
            where = first_alike(rollouts)[where]
            running = np.abs(discount).max(axis=-1) > _FADED
            if not whole:
                apart = (where != where[:, :1]) | (discount != discount[:, :1]).any(axis=-1)
                running &= apart.any(axis=1, keepdims=True)
            if not running.any():
                break
            needed, place = np.unique(where[running], return_inverse=True)
            rollouts, _, sums = self._advance(take(rollouts, needed), time, record=False)
            where[running], where[~running], discount[~running] = place, 0, 0
            total[running] += discount[running] * sums.total[place]
            discount[running] *= sums.discount[place]
            peak = np.maximum(peak, sums.peak.max(axis=0))
        return total, peak

    def _advance(
        self, rollouts: Rollouts, time: int, record: bool
    ) -> tuple[Rollouts, Steps | None, Sums]:
        width = self.explainer.budget.width
        return advance(self._player, rollouts, time, self.discounts, width, record)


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
