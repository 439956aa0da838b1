"""Placing a request in a plan: which waves there are, and which are left for this shard."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from espjax.errors import InputError, StoreError
from espjax.experiment import Experiment
from espjax.store import rewind
from espjax.store.folder import Busy, Folder, Shard, begun
from espjax.store.plan import Plan, Wave
from espjax.store.settings_data import RETIRED
from espjax.training import identity, memory, packing
from espjax.training.continuation import continued
from espjax.training.machine import Machine, versions
from espjax.training.request import Request, restore


class Schedule:
    """A request as waves. Making one writes nothing, and raises any error in the request.

    Shards that run together agree in N, so one may change any wave but those of its peers.
    In a preview, all runs of an algorithm on an environment may count as large as a `stand_ins`.
    """

    def __init__(
        self,
        request: Request,
        folder: Folder | None,
        machine: Machine,
        shard: Shard,
        stand_ins: Mapping[tuple[str, str], Experiment] | None = None,
    ) -> None:
        self._stand_ins, self._capacities = stand_ins or {}, dict[int, int]()
        self._since = since = continued(folder, request)
        self.plan, self.ids, self.notes = since.plan, since.ids, list(since.notes)
        afresh = {record.runs[0] for record in since.rewound if not record.had()}
        self.records = {r.runs[0]: r for r in since.records if r.runs[0] not in afresh}
        request, stored = since.request, since.stored
        self.versions = versions(experiment.env.name for experiment in request.experiments)
        self.plan = dataclasses.replace(
            self.plan,
            versions=self.versions | stored.versions,
            device=stored.device or str(machine),
        )
        self.machine, self._shard, self._total = machine, str(shard), shard.total
        self._bases = {(e.name, e.env.name): e for e in request.experiments}
        configs = (self.plan.runs[runs[0]][0] for runs in self.ids)
        self._experiments = dict(zip(configs, request.resolved, strict=True))
        self._check_code(thoroughly=shard.total == 1 and not stand_ins)
        pairs = zip(self.ids, request.groups, strict=True)
        self.group_of = {run: group for runs, group in pairs for run in runs}  # the wanted runs
        self._sizes = collections.Counter(self.group_of.values())
        self._done = {first for first, record in self.records.items() if record.finished(self.plan)}
        self.plan = dataclasses.replace(self.plan, waves=self._waves())
        self.plan = self._without_unwanted(stored)
        self.unfinished = [wave for wave in self.plan.waves if self._is_left(wave)]
        self._check_retired()
        self.own = [wave for wave in self.unfinished if wave.shard == self._shard]
        others = {wave.runs[0] for wave in self.plan.waves if self._is_a_peers(wave)}
        self.finished = [self.records[first] for first in self._done - others]

    @property
    def is_met(self) -> bool:
        """Whether the folder holds all that is asked for, under the names that are asked for."""

        def outline(plan: Plan) -> tuple:
            # The name of a warm start has its earlier steps, which an older folder lacks.
            starts = [plan.settings(n).get("loop.start_from") for n in range(len(plan.configs))]
            return [base[:2] for base in plan.bases], plan.ids, starts

        changes = self._since.replaces or outline(self.plan) != outline(self._since.stored)
        return not (self.unfinished or changes)

    def store(self, folder: Folder) -> None:
        """Make this the folder's plan. Call it in an exclusive turn, with the shard claimed."""
        since = self._since
        if since.replaces and len(folder.held_shards()) > 1:
            raise Busy(
                f"Another shard is training in {folder.path} with other settings or steps. "
                "Wait for it or stop it."
            )
        for record in since.rewound:
            rewind.set_aside(folder, record, since.stored.budget(record.runs[0]))
        if not self.is_met:
            folder.save_plan(self.plan)
        for first in self.records.keys() & {wave.runs[0] for wave in self.own}:
            rewind.bring_back(self.records[first], self.plan.budget(first))

    def experiment(self, config: int) -> Experiment:
        # It was not asked for, but shares a wave with one that was.
        if config not in self._experiments:
            base = self._bases[self.plan.bases[self.plan.configs[config].base][:2]]
            self._experiments[config] = restore(base, self.plan.settings(config))
        return self._experiments[config]

    def experiment_of(self, run: int) -> Experiment:
        return self.experiment(self.plan.runs[run][0])

    def sized_as(self, run: int) -> Experiment:
        """The experiment by whose memory a run is planned."""
        experiment = self.experiment_of(run)
        return self._stand_ins.get((experiment.name, experiment.env.name), experiment)

    def with_code(self, plan: Plan, wave: Wave, stored: bool) -> Plan:
        """A plan with a record of the code of this wave, and of all that share its programs."""
        group = next(self.group_of[run] for run in wave.runs if run in self.group_of)
        runs = [*wave.runs, *(own[0] for own in self.ids if self.group_of[own[0]] == group)]
        configs = list(dict.fromkeys(self.plan.runs[run][0] for run in runs))
        return identity.recorded(plan, configs, self.experiment, stored)

    def _check_code(self, thoroughly: bool) -> None:
        """Refuse changed code. Unless `thoroughly`, look at one program of each experiment.

        Each wave's own programs are checked in any case before it trains.
        """
        asked, checked = {self.plan.configs[config].base for config in self._experiments}, set()
        for code in sorted(
            self.plan.code, key=lambda c: self._experiments.keys().isdisjoint(c.configs)
        ):
            wanted = [config for config in code.configs if config in self._experiments]
            config = (wanted or code.configs)[0]
            base = self.plan.configs[config].base
            if base not in asked or (base in checked and not (thoroughly and wanted)):
                continue
            try:
                self.experiment(config)
            except InputError:  # It was made with a swept object that this request does not have.
                continue
            identity.check(code, config, self.experiment)
            checked.add(base)

    def _check_retired(self) -> None:
        """A run that began with a setting that no longer exists may go on, but none may join it."""
        for wave in self.unfinished:
            stored = self.plan.settings(self.plan.runs[wave.runs[0]][0])
            used = {path for path, idle in RETIRED.items() if stored.get(path, idle) != idle}
            for path in used and used - self.experiment_of(wave.runs[0]).settings.keys():
                lost = f"This folder began with {path}={stored[path]}, which espjax no longer has."
                if wave.runs[0] not in self.records:
                    raise StoreError(f"{lost} Train new seeds into another folder.")
                self.notes = list(
                    dict.fromkeys([*self.notes, f"{lost} Its runs go on without it."])
                )

    def _is_a_peers(self, wave: Wave) -> bool:
        return wave.shard != self._shard and wave.shard.endswith(f"/{self._total}")

    def _in_turn(self) -> Iterator[str]:
        return (str(Shard(turn % self._total, self._total)) for turn in itertools.count())

    def _is_left(self, wave: Wave) -> bool:
        return wave.runs[0] not in self._done and any(run in self.group_of for run in wave.runs)

    def _without_unwanted(self, stored: Plan) -> Plan:
        """A request for only some of the planned runs withdraws the unfinished others."""
        plan, withdrawn = self.plan, set(self.plan.withdrawn)
        if len(self.group_of) < len(plan.runs) == len(stored.runs):
            asked = {plan.config_of(runs[0]).base for runs in self.ids}
            peers = {run for wave in plan.waves if self._is_a_peers(wave) for run in wave.runs}
            withdrawn |= {run for run in plan.ids if plan.config_of(run).base in asked} - peers
        for wave in plan.waves:  # A wave trains as a whole.
            record = self.records.get(wave.runs[0])
            # A finished result is never withdrawn.
            if (record and record.had()) or self._is_left(wave):
                withdrawn.difference_update(wave.runs)
        if count := len(withdrawn - plan.withdrawn):
            self.notes.append(
                f"{count:,} unfinished run{'s are' if count > 1 else ' is'} no longer asked for, "
                "and so taken out of the plan. Nothing stored is deleted."
            )
        # A run that has begun keeps its files and its id, and goes on if it is asked for again.
        waves = [w for w in plan.waves if w.runs[0] in self.records or w.runs[0] not in withdrawn]
        used = {*range(len(plan.runs))} - withdrawn | {run for w in waves for run in w.runs}
        runs = plan.runs[: max(used) + 1]
        left = frozenset(run for run in withdrawn if run < len(runs))
        return dataclasses.replace(plan, runs=runs, waves=waves, withdrawn=left)

    def _waves(self) -> list[Wave]:
        # Waves that have no shard are dealt out in turn.
        turns = zip(self.plan.waves, self._in_turn(), strict=False)
        waves = [wave._replace(shard=wave.shard or turn) for wave, turn in turns]
        started = begun(dataclasses.replace(self.plan, waves=waves), self.records.values())
        taken = {run for wave in started for run in wave.runs}
        # A wave whose folder was moved away begins anew, with one unbroken budget.
        waiting = [wave._replace(lengthened=()) for wave in waves if taken.isdisjoint(wave.runs)]

        shards = self._in_turn()
        kept = [self._resumed(wave, shards) if self._is_left(wave) else wave for wave in started]
        kept += filter(self._stands, waiting)
        own = {run for wave in waiting if wave.shard == self._shard for run in wave.runs}
        loose = self.group_of.keys() - {run for wave in kept for run in wave.runs}
        kept += self._packed(loose & own, itertools.repeat(self._shard), 1)
        return kept + self._packed(loose - own, shards, self._total)

    def _resumed(self, wave: Wave, shards: Iterator[str]) -> Wave:
        """A wave that has begun keeps its runs, under any number of shards and on any machine."""
        if not wave.shard.endswith(f"/{self._total}"):
            wave = wave._replace(shard=next(shards))
        if wave.shard != self._shard or wave.device == str(self.machine):
            return wave
        width = packing.moved_width(wave, self._capacity(wave.runs[0]), self.machine)
        return wave._replace(width=width, device=str(self.machine))

    def _stands(self, wave: Wave) -> bool:
        """Whether a wave that has not begun stays as it was planned."""
        if self._is_a_peers(wave) or not self._is_left(wave):
            return True
        return (
            (wave.shard, wave.device) == (self._shard, str(self.machine))
            and all(run in self.group_of for run in wave.runs)
            and len(wave.runs) <= self._capacity(wave.runs[0])
        )

    def _packed(self, runs: set[int], shards: Iterator[str], n: int) -> list[Wave]:
        members = collections.defaultdict(list)
        for run in sorted(runs):
            members[self.group_of[run]].append(run)
        groups = [
            packing.Group(own, self._sizes[group], self._capacity(own[0]))
            for group, own in members.items()
        ]
        return packing.waves(groups, self.machine, shards, n)

    def _capacity(self, run: int) -> int:
        if id(experiment := self.sized_as(run)) not in self._capacities:
            self._capacities[id(experiment)] = memory.capacity(experiment, self.machine)
        return self._capacities[id(experiment)]
