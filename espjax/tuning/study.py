"""The trials and rungs of one tuning."""

import contextlib
import importlib.util
import math
from collections.abc import Iterable, Iterator, Sequence

from espjax.analysis.statistics import FEWEST_SEEDS
from espjax.errors import InputError, StoreError
from espjax.store.folder import Shard
from espjax.store.plan import Base
from espjax.store.settings_data import differences
from espjax.store.tuning import Draw, Record, TuningFolder
from espjax.sweeps.api import Subject, check_known, is_integer
from espjax.sweeps.space import Point
from espjax.training.agreement import completed, with_former_preset
from espjax.training.limits import checked_schedule
from espjax.training.machine import Machine
from espjax.training.request import Request, base_of, check_size, seed_list
from espjax.tuning.search import RUNGS, Search, full_grid, proposals

_TPE_ROUNDS = 3


class Study:
    """A search applied to an experiment. Creating one checks the input, and writes nothing."""

    def __init__(
        self,
        subject: Subject,
        fixed: Point,
        search: Search,
        seeds: Sequence[int],
        variant: str | None = None,
    ) -> None:
        for name in (n for n in ("optuna", "tomli_w") if importlib.util.find_spec(n) is None):
            raise InputError(f"Tuning needs {name}; pip install 'espjax[tune]'.")
        check_known([subject.example], fixed, search.ranges)
        check_size(search.trials, len(seeds))
        self.search, self.fixed, self.seeds, self.variant = search, fixed, list(seeds), variant
        after, count = max(seeds) + 1, search.fresh_seeds or max(len(seeds), FEWEST_SEEDS)
        self.fresh_seeds = seed_list(range(after, after + count))
        self._integers = {path for path in search.ranges if is_integer(subject.example, path)}
        # The fixed settings may be valid only together with the tuned ones.
        self.experiment = subject.build(fixed | {p: d.values[0] for p, d in search.ranges.items()})
        self.experiment.loop.goals.start.check_seeds(self.fresh_seeds)
        for path, drawn in search.ranges.items():
            for value in drawn.values:
                self._request([{path: value}], self.experiment.loop.steps).resolved  # noqa: B018
        grid = full_grid(search, self._integers)
        self.rounds = _TPE_ROUNDS if search.sampler == "tpe" and not grid else 1
        proposed = grid or proposals(search, self._integers, [])
        first = self._new(proposed, [], self._drawn_by(1))
        count = len(first) if self.rounds == 1 else search.trials
        self.record = self._record(self._rungs(first, count), [first])

    def continued(self, stored: Record | None) -> None:
        """Go on as a folder began. Anything else than what it began with is refused."""
        if stored is None:
            return
        began = Base(
            stored.search["algorithm"], stored.search["env"], stored.settings, stored.preset
        )
        self.experiment = with_former_preset(self.experiment, began, self.search.ranges)
        asked = self._record(stored.rungs, stored.rounds)
        added = {key: None for key in asked.search if key.startswith("tune.")}
        lines = differences(added | stored.search, asked.search)
        then = completed(began, began._replace(settings=asked.settings), self.experiment)
        if lines := lines or differences(then.settings, asked.settings):
            raise StoreError(
                f"This folder holds another tuning:\n{lines}\n"
                "Restore what differs, or choose another folder."
            )
        self.record = stored

    def store(self, folder: TuningFolder | None) -> None:
        if folder is not None:
            self.continued(folder.agree_on(self.record))

    def draws(self, rounds: int) -> list[Draw]:
        """The draws of the first `rounds` rounds. A trial's number is its index among them."""
        return [draw for drawn in self.record.rounds[:rounds] for draw in drawn]

    def draw_round(self, ranked: Sequence[int]) -> None:
        """Add a round, given the trials so far from the best to the worst."""
        rounds = self.record.rounds
        earlier = self.draws(len(rounds))
        proposed = proposals(self.search, self._integers, [earlier[i] for i in ranked])
        # It is too late to refuse the ranges, so settings that do not suit each other are skipped.
        valid = (draw for draw in proposed if self._fit([draw], self.record.rungs))
        new = self._new(valid, earlier, self._drawn_by(len(rounds) + 1) - len(earlier))
        self.record = self.record._replace(rounds=[*rounds, new])

    def point(self, draw: Draw) -> Point:
        return self.search.point(draw)

    def request(self, draws: Iterable[Draw], steps: int) -> Request:
        """Complete runs of this many steps, with proportionally fewer evaluations."""
        return self._request(map(self.point, draws), steps)

    def check_memory(self, machine: Machine, progress: bool = True) -> None:
        """If the first trials fit in memory at the full budget, so does every rung."""
        request = self.request(self.draws(1), self.record.rungs[-1])
        checked_schedule(request, None, machine, Shard(), progress=progress)

    def _request(self, points: Iterable[Point], steps: int) -> Request:
        loop = self.experiment.loop
        evaluations = math.ceil(loop.evaluations * steps / loop.steps)
        shorter = self.experiment.set({"loop.steps": steps, "loop.evaluations": evaluations})
        return Request([shorter], [(0, point) for point in points], self.seeds)

    def _drawn_by(self, rounds: int) -> int:
        return math.ceil(self.search.trials * rounds / self.rounds)

    def _new(self, proposed: Iterable[Draw], earlier: list[Draw], count: int) -> list[Draw]:
        """The first `count` proposals that repeat neither each other nor an earlier draw."""

        def identity(draw: Draw) -> str:
            return repr(Request([self.experiment], [(0, self.point(draw))], self.seeds).configs)

        seen, new = set(map(identity, earlier)), list[Draw]()
        for draw in proposed if count > 0 else ():
            if (name := identity(draw)) not in seen:
                seen.add(name)
                new.append(draw)
            if len(new) == count:
                break
        return new

    def _rungs(self, draws: list[Draw], trials: int) -> list[int]:
        shares = self.search.rungs or RUNGS
        steps = sorted({max(1, int(share * self.experiment.loop.steps)) for share in shares})
        if self.search.rungs is None:
            steps = [count for count in steps if self._fit(draws, [count])]
        for count in steps:
            try:
                self.request(draws, count).resolved  # noqa: B018
            except InputError as error:
                raise InputError(f"The rung of {count:,} steps is too short: {error}") from error
        # A rung that would drop no trial is useless. Keep the longest, which say the most.
        return steps[-len(list(self._counts(trials))) :]

    def _counts(self, trials: int) -> Iterator[int]:
        yield trials
        while (fewer := self.search.survivors(trials)) < trials:
            yield (trials := fewer)

    def _fit(self, draws: list[Draw], rungs: list[int]) -> bool:
        with contextlib.suppress(InputError):
            return all(self.request(draws, steps).resolved for steps in rungs)
        return False

    def _record(self, rungs: list[int], rounds: list[list[Draw]]) -> Record:
        algorithm, env, data, preset = base_of(self.experiment)
        subject = {"algorithm": algorithm, "env": env, "seeds": self.seeds}
        untuned = {path: value for path, value in data.items() if path not in self.search.ranges}
        return Record(subject | self.search.as_data(), untuned, rungs, rounds, preset)
