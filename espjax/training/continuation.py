"""How a request continues a stored plan: what it adds, lengthens and takes back."""

import collections
import dataclasses
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from espjax.errors import StoreError
from espjax.store.folder import Folder, begun
from espjax.store.plan import Base, Config, Plan
from espjax.store.settings_data import Data, differences, same, without_modules
from espjax.store.waves import WaveFolder
from espjax.training.agreement import completed, renewed, with_former_preset
from espjax.training.request import Request, renamed

_NOT_KEPT = "Only runs that finished with --keep-buffer (keep_buffer=True) can be made longer."


class Continuation(NamedTuple):
    request: Request  # with the presets that the folder began with
    stored: Plan  # as it was read, or empty if nothing of it is kept
    plan: Plan  # with the request's runs and budgets
    ids: list[list[int]]  # of the request's runs, [entry][seed]
    records: list[WaveFolder]
    rewound: list[WaveFolder]  # their budget changes, so they go back to where they last finished
    notes: list[str]  # for the user
    replaces: bool  # whether it changes a plan or budget that another process may be using


def continued(folder: Folder | None, request: Request) -> Continuation:
    """Work out how the request continues the folder, and refuse one that would mix results."""
    # Read these first, so that the plan holds all their runs.
    records = folder.waves() if folder else []
    stored = folder.plan_so_far() if folder else Plan()
    stored = stored if records else dataclasses.replace(stored, code=[])
    try:
        return _continued(stored, records, request)
    except StoreError:
        if records or not stored.runs:
            raise
    return _continued(Plan(), [], request)._replace(replaces=True)  # nothing has begun


def _continued(stored: Plan, records: list[WaveFolder], request: Request) -> Continuation:
    swept, places = {*stored.swept, *request.swept}, _places(stored, request.bases)
    experiments = list(request.experiments)
    for index, asked in places.items():
        experiments[asked] = with_former_preset(experiments[asked], stored.bases[index], swept)
    notes = []
    if not all(map(operator.is_, experiments, request.experiments)):
        notes.append("This folder keeps the preset that it began with, which was retuned since.")
        request = dataclasses.replace(request, experiments=experiments)

    bases, rewound, replaces = list(stored.bases), list[WaveFolder](), False
    waves = dict(zip((record.runs[0] for record in records), begun(stored, records), strict=True))
    for index, asked in places.items():
        new = request.bases[asked]
        first = next(c for c, config in enumerate(stored.configs) if config.base == index)
        known = first in stored.code_index
        names = {p: d for p, d in renamed(stored, first, new.settings).items() if p not in swept}
        then = bases[index]._replace(settings=bases[index].settings | names)
        base = bases[index] = completed(then, new, experiments[asked])
        if not known and any(stored.runs[record.runs[0]][0] == first for record in records):
            notes.append(
                f"This folder is too old to tell whether the code of {_pair(new)} changed."
            )
        steps = new.settings["loop.steps"]
        if "loop.steps" in swept or steps == base.settings["loop.steps"]:
            continue
        if not differences(base.settings, new.settings, {"loop.steps", *swept}):
            own = [record for record in records if stored.config_of(record.runs[0]).base == index]
            _check_budget(base, steps, own, stored.withdrawn)
            bases[index], rewound, replaces = _with_steps(base, steps), rewound + own, True

    configs, asked_configs = _matched(stored, request, places)
    plan = dataclasses.replace(stored, bases=bases, configs=configs)
    for record in rewound:
        wave = waves[record.runs[0]]
        earlier = {*wave.lengthened, record.had()} - {0, plan.budget(record.runs[0])}
        plan = plan.with_wave(wave._replace(lengthened=tuple(sorted(earlier))))
    plan, ids = plan.including(request.bases, asked_configs, request.seeds)
    if any(len({*map(plan.lengthened, runs)}) > 1 for runs in ids):
        notes.append(
            "Some seeds were made longer after they had finished, and others have one unbroken "
            "budget. Their schedules differ, so results keep the two apart."
        )
    return Continuation(request, stored, plan, ids, records, rewound, notes, replaces)


def _places(plan: Plan, asked: Sequence[Base]) -> dict[int, int]:
    """For each stored base that is asked for, its index among the asked."""
    stored, names = plan.bases, [base[:2] for base in asked]
    held = {base[:2] for base in stored}

    def has_moved(then: Base, now: Base) -> bool:
        """Whether these factories differ only in their modules. Their code is compared later."""
        short = [list(map(without_modules, base[:2])) for base in (then, now)]
        return short[0] == short[1] and bool(plan.code) and now[:2] not in held

    places = {i: names.index(base[:2]) for i, base in enumerate(stored) if base[:2] in names}
    for index, then in enumerate(stored):
        for place, now in enumerate(asked):
            if index not in places and place not in places.values() and has_moved(then, now):
                places[index] = place
    return places


def _matched(
    stored: Plan, request: Request, places: Mapping[int, int]
) -> tuple[list[Config], list[Config]]:
    """The stored configs and the asked ones, with each swept value written alike in both."""
    asked: dict[tuple, dict[str, Data]] = collections.defaultdict(dict)
    for base, own in request.configs:
        for path in stored.swept:
            data = own.get(path, request.bases[base].settings.get(path))
            asked[base, path][repr(data)] = data
    objects = {}

    def as_today(base: int, path: str, data: Data) -> Data:
        if base not in places or not (isinstance(data, dict) or path == "env.map"):
            return data
        values, experiment = asked[places[base], path].values(), request.experiments[places[base]]
        data = renewed(path, data, values, experiment)
        objects.update({(path, repr(now)): data for now in values if same(data, now)})
        return data

    then = [Config(b, {p: as_today(b, p, d) for p, d in own.items()}) for b, own in stored.configs]
    return then, [
        Config(base, {path: objects.get((path, repr(data)), data) for path, data in own.items()})
        for base, own in request.configs
    ]


def _with_steps(base: Base, steps: int) -> Base:
    preset = base.preset
    if preset and "loop.steps" not in preset["changed"]:
        preset = {**preset, "changed": [*preset["changed"], "loop.steps"]}
    return base._replace(settings=base.settings | {"loop.steps": steps}, preset=preset)


def _check_budget(
    base: Base, steps: int, records: Sequence[WaveFolder], withdrawn: Collection[int]
) -> None:
    """Refuse another budget if a finished result, or more work than it asks for, would be lost."""
    stored, had = base.settings["loop.steps"], [record.had() for record in records]
    raised = any(0 < each < stored for each in had)  # The raised budget is now taken back.
    for record, each in zip(records, had, strict=True):
        reached = max([0, *record.checkpoint_steps(), *record.policy_steps()])
        if each > steps:
            reason = f"Its runs have finished {each:,} steps."
        elif each:
            reason = "" if each == steps or record.has_final_state() else _NOT_KEPT
        elif raised or record.runs[0] in withdrawn or reached <= steps < stored:
            reason = ""
        else:
            reason = f"Its runs have had {reached:,} steps, with schedules for the stored budget."
            reason += f" {_NOT_KEPT}" * (steps > stored)
        if reason:
            raise StoreError(
                f"This folder holds {_pair(base)} with other settings:\n"
                f"  loop.steps: stored {stored}, asked {steps}\n"
                f"{reason} Restore the steps, or choose another folder."
            )


def _pair(base: Base) -> str:
    return f"{base.algorithm} on {base.env}"
