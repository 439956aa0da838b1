"""The simulators of one process, each in a numbered slot."""

import copy
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from espjax.errors import InputError
from espjax.simulators.simulator import FLAGS, Blueprint, Simulator, native_actions

_MOST_COPIES = 16  # Rollouts start from one state after another, so the latest few are enough.


class Past(NamedTuple):
    """An episode so far."""

    name: int  # equal only for episodes that stand in the same state
    seed: int
    log: np.ndarray  # [steps, 1 + action's size], as `Simulator.follow` takes it
    observation: np.ndarray  # that it has led to


class Rack:
    """A slot gets its simulator when it is first used."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._slots = blueprint, dict[int, Simulator]()
        self._copies: dict[int, Simulator] = {}  # by name, of states that are slow to reach
        self._seconds_to_copy = 0.0

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        """The outcomes [rows, size] of starting new episodes."""
        outcomes = np.zeros((len(slots), self._blueprint.size), np.float32)
        for slot, seed, outcome in zip(slots, seeds, outcomes, strict=True):
            self._simulator(slot).reset(seed, outcome)
        return outcomes

    def step(
        self, slots: Sequence[int], entries: np.ndarray, pasts: Mapping[int, Past], watch: bool
    ) -> tuple[np.ndarray, list[bool]]:
        """The outcomes of one step in each slot, and, if asked to `watch`, whether each was random.

        Args:
            entries: [rows, 1 + action's size], as in a log.
            pasts: for the slots that do not yet stand where their step begins.
        """
        for slot, past in pasts.items():
            self._restore(slot, past)
        simulators = [self._slots[slot] for slot in slots]
        outcomes = np.zeros((len(slots), self._blueprint.size), np.float32)
        actions = native_actions(simulators[0].env.action_space, entries[:, 1:].view(np.float32))
        noises = entries[:, 0].tolist()
        for simulator, noise, action, outcome in zip(
            simulators, noises, actions, outcomes, strict=True
        ):
            simulator.step(noise, action, outcome)
        return outcomes, [simulator.drew() for simulator in simulators if watch]

    def close(self) -> None:
        for held in self._slots, self._copies:
            while held:
                held.popitem()[1].env.close()

    def _simulator(self, slot: int) -> Simulator:
        if slot not in self._slots:
            self._slots[slot] = Simulator(self._blueprint)
        return self._slots[slot]

    def _restore(self, slot: int, past: Past) -> None:
        if past.name in self._copies:
            if slot in self._slots:
                self._slots[slot].env.close()
            self._slots[slot] = self._copied(self._copies[past.name])
            return
        simulator, outcome = self._simulator(slot), np.zeros(self._blueprint.size, np.float32)
        began = time.perf_counter()
        simulator.reset(past.seed, outcome)
        simulator.follow(past.log, outcome)
        seen = outcome[FLAGS : FLAGS + self._blueprint.observation_size]
        if not np.allclose(seen, past.observation, 1e-4, 1e-6, equal_nan=True):
            raise InputError(
                f"Playing {len(past.log)} steps of {simulator} again from their seed did not lead "
                "to the same observation. Draw only from self.np_random, keep nothing from one "
                "episode to the next, and use a state as espjax gave it, on the same machine."
            )
        if self._blueprint.can_copy and time.perf_counter() - began > 2 * self._seconds_to_copy:
            self._copies[past.name] = self._copied(simulator)
            if len(self._copies) > _MOST_COPIES:
                self._copies.pop(next(iter(self._copies))).env.close()

    def _copied(self, simulator: Simulator) -> Simulator:
        began, env = time.perf_counter(), simulator.env
        # These never change, and copying them would take longer than all the rest.
        shared = self._blueprint, env.observation_space, env.unwrapped.spec
        copied = copy.deepcopy(simulator, {id(each): each for each in shared})
        self._seconds_to_copy = time.perf_counter() - began
        return copied
