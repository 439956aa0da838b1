"""Live simulators, kept under the names of the episodes that they stand in.

A step takes the simulator of its episode's name, and puts it back under a new name. If there is
none, another one replays the episode. Which simulator serves, and in which process, changes no
result.
"""

import collections
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from espjax import simulators
from espjax._jax.cores import cores
from espjax.simulators.examination import Findings
from espjax.simulators.rack import Past, Rack
from espjax.simulators.simulator import FLAGS
from espjax.simulators.workers import Worker

IDLE = 0  # the name of an episode that is over, and that nothing follows
_HERE = 0  # the rack of this process; the others are workers
# A call to a worker takes some 400 µs and 5 µs for each row. Starting one takes half a second.
_WORTH_A_WORKER, _WORTH_A_CALL, _SECONDS_BEFORE_WORKERS = 30e-6, 1.5e-3, 0.5
_MOST_WORKERS, _MOST_EVICTED = 32, 100_000
Slot = tuple[int, int]  # a rack, and a place in it


class Cache:
    """The simulators of one kind. Every array that its methods take or give starts with [rows]."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self._lock = findings, threading.RLock()
        self._here, self._workers = Rack(findings.blueprint), list[Worker]()
        self._live = collections.OrderedDict[int, Slot]()  # the least recently used first
        self._free = collections.defaultdict[int, list[Slot]](list)  # by rack
        self._places, self._steps = itertools.count(), 0
        # The room for live simulators grows whenever one is asked for after it was evicted.
        self._room, self._evicted = 0, set[int]()

    def restart(
        self, old: np.ndarray, starts: np.ndarray, seeds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """End the episodes with the `old` names, and begin new ones where `starts` is true.

        Returns:
            The new episodes' names, and their first outcomes.
        """
        names, outcomes = self._blank(len(seeds))
        rows = np.flatnonzero(starts)
        if self.findings.unrepeatable:
            names[rows] = np.random.default_rng().integers(1, 2**63, len(rows))
        else:
            names[rows] = seeds[rows] + np.int64(1)
        leaders = _leaders(rows.tolist(), names[rows].tolist())
        with self._lock:
            for name in self._live.keys() & old.tolist():
                self._release(self._live.pop(name))
            slots = {row: self._vacant(row, len(seeds)) for row in dict.fromkeys(leaders)}
        for own, result in self._run("reset", slots, lambda own: (seeds[own].tolist(),)):
            outcomes[own] = result
        self._keep(slots, names.tolist())
        outcomes[rows] = outcomes[leaders]
        return names, outcomes

    def step(
        self, old: np.ndarray, entries: np.ndarray, past: Callable[[int], Past]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take a step in each of the episodes with the `old` names.

        Rows that take the same action in the same episode share one step, unless it turns out to
        draw random numbers, and they have different noise.

        Args:
            entries: [rows, 1 + action's size], the noise and then the action's bits.
            past: gives a row's episode so far.

        Returns:
            The episodes' new names, and the outcomes.
        """
        before, words = old.tolist(), entries.tolist()
        names = [name and hash((name, *entry)) for name, entry in zip(before, words, strict=True)]
        outcomes, everyone = self._blank(len(old))[1], [*range(len(old))]
        rows = [*itertools.compress(everyone, before)]

        def take(rows: Sequence[int], watch: bool) -> set[int]:
            """Step these rows. Gives those that were seen to draw random numbers."""
            slots, pasts, drew = {}, {}, set[int]()
            with self._lock:
                self._steps += len(rows)
                for row in rows:
                    if slot := self._live.pop(before[row], None):
                        slots[row] = slot
                for row in rows if len(slots) < len(rows) else ():
                    if row not in slots and self.findings.unrepeatable:  # as after a resume
                        outcomes[row, 2] = True  # Its episode is lost, so it is truncated.
                        seen = past(row).observation
                        outcomes[row, FLAGS : FLAGS + len(seen)] = seen
                    elif row not in slots:
                        self._room += before[row] in self._evicted
                        self._evicted.discard(before[row])
                        slots[row], pasts[row] = self._vacant(row, len(old)), past(row)

            def arguments(own: list[int]) -> tuple:
                missing = {slots[row][1]: pasts[row] for row in own if row in pasts}
                return entries.take(own, axis=0), missing, watch

            for own, (result, flags) in self._run("step", slots, arguments):
                outcomes[slice(None) if own == everyone else own] = result  # A slice is quicker.
                drew.update(itertools.compress(own, flags))
            self._keep(slots, names)
            return drew

        if len({*before} - {IDLE}) == len(rows):
            take(rows, watch=False)
            return np.array(names, np.int64), outcomes
        leaders = _leaders(rows, [(before[row], *words[row][1:]) for row in rows])
        drew = take(sorted({*leaders}), watch=True)
        by_noise = _leaders(rows, [names[row] for row in rows])
        own = [two if one in drew else one for one, two in zip(leaders, by_noise, strict=True)]
        take(sorted({*own} - {*leaders}), watch=False)
        after = np.array(names, np.int64)
        after[rows], outcomes[rows] = after[own], outcomes[own]
        return after, outcomes

    def close(self) -> None:
        """Close every simulator. Later calls make new ones."""
        with self._lock:
            racks: list[Any] = [self._here, *self._workers]
            self._workers, self._steps = [], 0
            for held in self._live, self._free, self._evicted:
                held.clear()
            simulators.caches.discard(self)
            for rack in racks:
                rack.close()

    def _blank(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(rows, np.int64), np.zeros((rows, self.findings.blueprint.size), np.float32)

    def _run(
        self, method: str, slots: dict[int, Slot], arguments: Callable[[list[int]], tuple]
    ) -> list[tuple[list[int], Any]]:
        """Call a method of the racks of these rows' slots. Gives each one's rows and result."""
        by_rack: dict[int, list[int]] = collections.defaultdict(list)
        for row, (rack, _) in slots.items():
            by_rack[rack].append(row)
        calls = {r: ([slots[row][1] for row in own], *arguments(own)) for r, own in by_rack.items()}
        away = {r: self._workers[r - 1].call(method, *calls[r]) for r in calls if r != _HERE}
        results = []
        if _HERE in calls:
            with self._lock:  # A user's code need not be safe for threads.
                results.append((by_rack[_HERE], getattr(self._here, method)(*calls[_HERE])))
        return results + [(by_rack[rack], future.result()) for rack, future in away.items()]

    def _keep(self, slots: dict[int, Slot], names: list[int]) -> None:
        with self._lock:
            self._room = max(self._room, len(names))
            for row, slot in slots.items():
                if self._live.setdefault(names[row], slot) is not slot:
                    self._release(slot)

    def _release(self, slot: Slot) -> None:
        self._free[slot[0]].append(slot)

    def _vacant(self, row: int, rows: int) -> Slot:
        """A slot for one of a call's rows, whose simulator may stand anywhere."""
        simulators.caches.add(self)
        rack, crowded = self._rack_for(row, rows), not self.findings.unrepeatable
        while crowded and not self._free[rack] and len(self._live) > self._room:
            name, slot = self._live.popitem(last=False)
            if len(self._evicted) > _MOST_EVICTED:
                self._evicted.clear()
            self._evicted.add(name)
            self._release(slot)
        return self._free[rack].pop() if self._free[rack] else (rack, next(self._places))

    def _rack_for(self, row: int, rows: int) -> int:
        """Slow simulators move to workers, once there has been enough work to start those for."""
        seconds = self.findings.seconds
        if seconds < _WORTH_A_WORKER or rows * seconds < _WORTH_A_CALL:
            return _HERE
        may_move = not (self._workers or self.findings.unrepeatable) and cores() > 1
        if may_move and self._steps * seconds > _SECONDS_BEFORE_WORKERS:
            self._workers = [Worker(self.findings) for _ in range(min(cores(), _MOST_WORKERS))]
        if not self._workers:
            return _HERE
        is_fit = self._workers[number := row * len(self._workers) // rows].is_fit
        return 1 + number if is_fit.done() and is_fit.result() else _HERE


def _leaders(rows: list[int], keys: list[Any]) -> list[int]:
    """For each row, the first one that has the same key."""
    first: dict[Any, int] = {}
    return [first.setdefault(key, row) for row, key in zip(rows, keys, strict=True)]
