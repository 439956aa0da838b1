"""Training and loading, as a user calls them."""

import functools
import importlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from espjax import envs, presets
from espjax.errors import InputError, StoreError
from espjax.experiment import Experiment
from espjax.runs import Runs
from espjax.store.folder import Folder, Shard
from espjax.store.plan import Plan, differences
from espjax.store.tuning import runs_in
from espjax.training.continuation import with_former_preset
from espjax.training.execution import execute
from espjax.training.machine import wait_for_hosts
from espjax.training.request import Request, restore, seed_list, settings_data
from espjax.training.trainer import Options

Location = str | os.PathLike[str]


def train(
    experiment: Experiment,
    seeds: int | Iterable[int] = 1,
    steps: int | None = None,
    out: Location | None = None,
    **options: Any,
) -> Runs:
    """Train an experiment with each seed: a count, which starts from 0, or a list.

    With `out` the runs are stored in that folder, and the same call resumes them.
    `options` are those of `run_request`.
    """
    request = Request([prepared(experiment, steps)], [(0, {})], seed_list(seeds))
    return run_request(request, out, **options)


def prepared(experiment: Experiment, steps: int | None) -> Experiment:
    if not isinstance(experiment, Experiment):
        raise InputError(f"{experiment!r} is not an experiment; make one with espjax.preset.")
    return experiment.checked({} if steps is None else {"loop.steps": steps})


def run_request(
    request: Request, out: Location | None = None, *, shard: str | None = None, **options: Any
) -> Runs:
    """Train every run of a request, or with `shard="I/N"` a share. `options` fill `Options`.

    Under `jax.distributed`, each process is a shard of `out`, on its own devices, and
    waits for the others.
    """
    share, folder = shard_of(out, shard), None if out is None else Folder(out)
    schedule, waves = execute(request, folder, Options(**options), share)
    if folder and share.total > 1 and share == shard_of(out, None):
        wait_for_hosts()
        waves = folder.waves()
    return Runs(schedule.plan, waves, schedule.experiment, schedule.group_of)


def shard_of(out: Location | None, shard: str | None) -> Shard:
    """The share that was asked for, or else this host's."""
    if shard is not None and out is None:
        raise InputError("Shards merge their results in a folder; give `out`.")
    if shard is not None:
        return Shard.parse(shard)
    return Shard() if out is None else Shard(jax.process_index(), jax.process_count())


def load(path: Location, experiment: Experiment | None = None, imports: Sequence[str] = ()) -> Runs:
    """The runs of a folder, finished or not. Those of a tuning folder are its winner's.

    A folder never imports code by itself. Runs that used your own environment, agent, network,
    optimiser or features need the `experiment` that has them, or their modules in `imports`.
    Curves need neither.
    """
    folder = runs_in(path)
    plan = folder.plan()
    import_modules(imports)
    if experiment is not None:
        experiment = with_former_preset(experiment.checked(), plan)
        _check_match(plan, experiment)

    @functools.cache
    def rebuild(config: int) -> Experiment:
        algorithm, env = plan.bases[plan.configs[config].base][:2]
        if experiment is not None and (algorithm, env) == (experiment.name, experiment.env.name):
            return restore(experiment, plan.settings(config), imports)
        for name, known in ((algorithm, presets.WITH_SELF_PLAY), (env, envs.names())):
            if ":" not in name and name not in known:
                raise StoreError(
                    f"These runs used your own {name}. Pass the experiment that has it, as "
                    "load(DIR, experiment=...), or --import a module that registers it."
                )
        return restore(
            presets.blank(algorithm, env, imports=imports), plan.settings(config), imports
        )

    return Runs(plan, folder.waves(), rebuild)


def import_modules(names: Iterable[str]) -> None:
    """Import the modules that the user named."""
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"{name!r} is not the name of a module, such as my_package.envs.")
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InputError(f"Cannot import {name}: {error}.") from error


def _check_match(plan: Plan, experiment: Experiment) -> None:
    """Refuse an experiment of another algorithm, environment or network than the folder's."""
    pair = experiment.name, experiment.env.name
    stored = {base[:2]: base.settings for base in plan.bases}
    if pair not in stored:
        held = ", ".join(map(" on ".join, stored))
        raise StoreError(f"This folder holds {held}, not {' on '.join(pair)}.")
    # Numbers come from the folder. What shapes the network has to agree.
    given = settings_data(experiment)
    free = [p for p, v in given.items() if p.startswith("loop.") or type(v) in (int, float)]
    if lines := differences(stored[pair], given, [*free, *plan.swept]):
        raise StoreError(f"This folder's runs were trained with other settings:\n{lines}")
