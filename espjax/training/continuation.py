"""Bringing a stored plan up to date for a request that continues it."""

import dataclasses

from espjax.errors import StoreError
from espjax.store.folder import Folder
from espjax.store.plan import Base, Plan, differences
from espjax.store.values import to_data
from espjax.training.request import Request, default_settings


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
        algorithm, env, settings = plan.bases[base]
        raise StoreError(
            f"This folder holds {algorithm} on {env} with other settings:\n"
            f"  loop.steps: stored {settings['loop.steps']}, asked {steps}\n"
            "Only runs that finished with --keep-buffer (keep_buffer=True) can be made longer. "
            "Restore the steps, or choose another folder."
        )
