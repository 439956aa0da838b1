"""Bringing a stored plan up to date for a request that continues it."""

import contextlib
import dataclasses
import operator
from collections.abc import Collection

from espjax.errors import InputError, StoreError
from espjax.experiment import Experiment
from espjax.store.folder import Folder
from espjax.store.plan import Base, Plan, differences
from espjax.store.values import to_data
from espjax.training.request import Request, default_settings


def as_begun(folder: Folder | None, request: Request) -> Request:
    """The request, with the presets as they were if the folder began before they were retuned."""
    if folder is None or not any(each.formerly for each in request.experiments):
        return request
    plan = folder.plan_so_far()
    begun = [with_former_preset(each, plan, request.swept) for each in request.experiments]
    same = all(map(operator.is_, begun, request.experiments))
    return request if same else dataclasses.replace(request, experiments=begun)


def with_former_preset(
    experiment: Experiment, plan: Plan, swept: Collection[str] = ()
) -> Experiment:
    """It takes a former preset's values only if the plan has every one of them."""
    pair, defaults = (experiment.name, experiment.env.name), default_settings(experiment)
    stored = next((base.settings for base in plan.bases if base[:2] == pair), None)
    for former in experiment.formerly if stored else ():
        old = {path: value for path, value in former if path not in (*swept, *plan.swept)}
        with contextlib.suppress(InputError):  # they need not suit the user's own changes
            then = experiment.set(old)
            held = {p: to_data(defaults.get(p)) for p in old} | dict(stored or {})
            if old and all(held[path] == to_data(then.setting(path)) for path in old):
                return then
    return experiment


def stored_plan(folder: Folder | None, request: Request) -> Plan:
    """The folder's plan, with settings that are newer than it, and a larger budget if asked."""
    if folder is None:
        return Plan()
    plan = folder.plan_so_far()
    pairs = zip(request.bases, request.experiments, strict=True)
    asked = {base[:2]: (base.settings, experiment) for base, experiment in pairs}
    swept = {*plan.swept, *request.swept}

    def updated(index: int, base: Base) -> Base:
        if base[:2] not in asked:
            return base
        new, experiment = asked[base[:2]]
        defaults = {path: to_data(value) for path, value in default_settings(experiment).items()}
        old = base.settings | {p: defaults.get(p, new[p]) for p in new if p not in base.settings}
        longer = "loop.steps" not in swept and new["loop.steps"] > old["loop.steps"]
        if longer and not differences(old, new, {"loop.steps", *swept}):
            _check_state_is_kept(folder, plan, index, new["loop.steps"])
            old["loop.steps"] = new["loop.steps"]
        return base._replace(settings=old)

    return dataclasses.replace(plan, bases=[updated(*entry) for entry in enumerate(plan.bases)])


def _check_state_is_kept(folder: Folder, plan: Plan, base: int, steps: int) -> None:
    own = [wave for wave in folder.waves() if plan.config_of(wave.runs[0]).base == base]
    if not (own and all(wave.finished(plan) and wave.has_final_state() for wave in own)):
        algorithm, env, settings, _ = plan.bases[base]
        raise StoreError(
            f"This folder holds {algorithm} on {env} with other settings:\n"
            f"  loop.steps: stored {settings['loop.steps']}, asked {steps}\n"
            "Only runs that finished with --keep-buffer (keep_buffer=True) can be made longer. "
            "Restore the steps, or choose another folder."
        )
