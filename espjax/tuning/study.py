"""The trials and rungs of one tuning."""

import importlib.util
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from espjax import settings
from espjax.analysis.statistics import FEWEST_SEEDS
from espjax.errors import InputError, StoreError
from espjax.experiment import Experiment
from espjax.inputs import with_files_read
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
from espjax.tuning.search import RUNGS, Search, proposals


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
        after = max(seeds) + 1
        self.fresh_seeds = seed_list(range(after, after + self._fresh_count(search.fresh_seeds)))
        self.skipped: dict[str, str] = {}  # why each invalid combination was left out
        self._integers = {path for path in search.ranges if is_integer(subject.example, path)}
        for path, drawn in search.ranges.items():
            for value in drawn.values:
                _check_value(subject.example, path, value)
        self.experiment = self._first_valid(subject)
        self.experiment.loop.goals.start.check_seeds(self.fresh_seeds)
        # Default rungs give way to the trials, but the trials must fit the rungs of the user.
        required = self._steps(search.rungs or [1])
        totals = search.rounds(self._integers)
        first = self._new(proposals(search, self._integers), [], totals[0], required)
        if not first:
            raise InputError(next(iter(self.skipped.values())))
        count = len(first) if len(totals) == 1 else search.trials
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

    def resume(self, stored: Record | None) -> None:
        """Like `continued`, but the numbers of trials and of fresh seeds may have been raised."""
        if stored is None:
            return
        raised: dict[str, int | None] = {}
        if self.search.trials > stored.search["trials"]:
            raised["trials"] = self.search.trials
        if len(self.fresh_seeds) >= self._fresh_count(stored.search["fresh_seeds"]):
            raised["fresh_seeds"] = self.search.fresh_seeds
        self.continued(stored._replace(search=stored.search | raised))

    def store(self, folder: TuningFolder | None) -> None:
        """Store the draws. If another process has drawn as many rounds, take over its own."""
        if folder is None:
            return
        with folder.locks.exclusive():
            drawn, stored = self.record.rounds, folder.record()
            self.resume(stored)
            if len(drawn) > len(self.record.rounds):
                self.record = self.record._replace(rounds=drawn)
            if self.record != stored:
                folder.save_record(self.record)

    @property
    def draws(self) -> list[Draw]:
        """All trials so far. A trial's number is its index here."""
        return [draw for drawn in self.record.rounds for draw in drawn]

    def draw_round(self, places: Mapping[int, int]) -> bool:
        """Draw more trials, given the place of each so far. Returns whether there were any."""
        earlier = self.draws
        totals = (total for total in self.search.rounds(self._integers) if total > len(earlier))
        count = next(totals, len(earlier)) - len(earlier)
        results = [(draw, places[trial]) for trial, draw in enumerate(earlier)]
        proposed = proposals(self.search, self._integers, results)
        if new := self._new(proposed, earlier, count, self.record.rungs):
            self.record = self.record._replace(rounds=[*self.record.rounds, new])
        return bool(new)

    def point(self, draw: Draw) -> Point:
        return self.search.point(draw)

    def request(self, draws: Iterable[Draw], steps: int) -> Request:
        """Complete runs of this many steps, with proportionally fewer evaluations."""
        loop = self.experiment.loop
        evaluations = math.ceil(loop.evaluations * steps / loop.steps)
        shorter = self.experiment.set({"loop.steps": steps, "loop.evaluations": evaluations})
        return Request([shorter], [(0, self.point(draw)) for draw in draws], self.seeds)

    def check_memory(self, machine: Machine, progress: bool = True) -> None:
        """If the first trials fit in memory at the full budget, so does every rung."""
        request = self.request(self.record.rounds[0], self.record.rungs[-1])
        checked_schedule(request, None, machine, Shard(), progress=progress)

    def _fresh_count(self, asked: int | None) -> int:
        return asked or max(len(self.seeds), FEWEST_SEEDS)

    def _first_valid(self, subject: Subject) -> Experiment:
        """The subject at any point of the ranges that is valid with the fixed settings."""
        lowest = {path: drawn.values[0] for path, drawn in self.search.ranges.items()}
        errors = []
        others = map(self.point, proposals(self.search, self._integers))
        for point in itertools.chain([lowest], others):
            try:
                return subject.build(self.fixed | point)
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _new(
        self, proposed: Iterable[Draw], earlier: list[Draw], count: int, rungs: list[int]
    ) -> list[Draw]:
        """The first `count` proposals that are valid on these rungs, and repeat no other draw."""

        def identity(draw: Draw) -> str:
            return repr(Request([self.experiment], [(0, self.point(draw))], self.seeds).configs)

        seen, new = set(map(identity, earlier)), list[Draw]()
        for draw in proposed if count > 0 else ():
            if problem := self._problem([draw], rungs):
                self.skipped[repr(draw)] = problem
            elif (name := identity(draw)) not in seen:
                seen.add(name)
                new.append(draw)
            if len(new) == count:
                break
        return new

    def _steps(self, shares: Iterable[float]) -> list[int]:
        return sorted({max(1, int(share * self.experiment.loop.steps)) for share in shares})

    def _rungs(self, draws: list[Draw], trials: int) -> list[int]:
        steps = self._steps(self.search.rungs or RUNGS)
        steps = [count for count in steps if not self._problem(draws, [count])]
        # A rung that would drop no trial is useless. Keep the longest, which say the most.
        return steps[-len(list(self._counts(trials))) :]

    def _counts(self, trials: int) -> Iterator[int]:
        yield trials
        while (fewer := self.search.survivors(trials)) < trials:
            yield (trials := fewer)

    def _problem(self, draws: list[Draw], rungs: list[int]) -> str:
        """Why these draws cannot all train on these rungs. Empty if they can."""
        for steps in reversed(rungs):
            try:
                self.request(draws, steps).resolved  # noqa: B018
            except InputError as error:
                is_short = steps < self.experiment.loop.steps
                return f"The rung of {steps:,} steps is too short: " * is_short + str(error)
        return ""

    def _record(self, rungs: list[int], rounds: list[list[Draw]]) -> Record:
        algorithm, env, data, preset = base_of(self.experiment)
        subject = {"algorithm": algorithm, "env": env, "seeds": self.seeds}
        untuned = {path: value for path, value in data.items() if path not in self.search.ranges}
        return Record(subject | self.search.as_data(), untuned, rungs, rounds, preset)


def _check_value(example: Experiment, path: str, value: object) -> None:
    """Refuse a value that is wrong whatever the other settings are."""
    part, _, name = path.partition(".")
    change = {name: with_files_read({path: value})[path]}
    if part == "env":
        example.env.set(change)
    else:
        settings.replace(getattr(example, part), part, change)
