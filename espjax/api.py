"""Training and loading, as a user calls them."""

import dataclasses
import functools
import importlib
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from espjax import envs, presets
from espjax.errors import InputError, StoreError
from espjax.experiment import Experiment
from espjax.runs import Runs
from espjax.store.code import OF_A_POLICY
from espjax.store.folder import Folder, Shard
from espjax.store.plan import Config, Plan
from espjax.store.settings_data import X64, differences, without_code, without_modules
from espjax.store.tuning import runs_in
from espjax.training import identity, tracing
from espjax.training.agreement import with_former_preset
from espjax.training.execution import execute
from espjax.training.machine import wait_for_hosts
from espjax.training.request import (
    TO_LOAD,
    Request,
    other_experiment,
    renamed,
    restore,
    seed_list,
    settings_data,
)
from espjax.training.trainer import Options

Location = str | os.PathLike[str]

_log = logging.getLogger("espjax")


def train(
    experiment: Experiment,
    seeds: int | Iterable[int] = 1,
    steps: int | None = None,
    out: Location | None = None,
    **options: Any,
) -> Runs:
    """Train an experiment with several seeds at once.

    Args:
        experiment: What to train, as from `espjax.preset`.
        seeds: A count, which starts from 0, or the seeds themselves.
        steps: Environment steps for each seed, in place of the experiment's `loop.steps`.
        out: A folder to store the runs in. The same call then resumes them, and a call with other
            settings or code is refused.
        **options: How to run, which changes no result. `progress=False` prints nothing.
            `callback` is given the rows of each evaluation. `checkpoint_seconds` is the time
            between checkpoints. `keep_buffer=True` keeps the last one, so that `steps` can be
            raised later. `shard="I/N"` trains one of N shares of the runs.

    Returns:
        The runs, one for each seed, with their curves and agents.
    """
    request = Request([prepared(experiment, steps)], [(0, {})], seed_list(seeds))
    return run_request(request, out, **options)


def prepared(experiment: Experiment, steps: int | None) -> Experiment:
    if not isinstance(experiment, Experiment):
        raise InputError(f"{experiment!r} is not an experiment; make one with espjax.preset.")
    experiment = experiment.checked({} if steps is None else {"loop.steps": steps})
    experiment.env.check_observations()
    return experiment


def run_request(
    request: Request, out: Location | None = None, *, shard: str | None = None, **options: Any
) -> Runs:
    """Train every run of a request, or with `shard="I/N"` a share. `options` fill `Options`.

    Under `jax.distributed`, each process is a shard of `out`, on its own devices, and
    waits for the others.
    """
    forgetful = {each.env.name for each in request.experiments if not each.has_memory}
    for name in filter(presets.needs_memory, sorted(forgetful)):
        _log.warning("%s needs a memory of earlier steps, which ppo_rnn has and this lacks.", name)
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


def load(
    path: Location,
    experiment: Experiment | None = None,
    imports: Sequence[str] = (),
    *,
    check_code: bool = True,
) -> Runs:
    """Open the runs of a folder, finished or not. Those of a tuning folder are its winner's.

    A folder never imports code by itself. Runs that used your own environment, agent, network,
    optimiser or features need the `experiment` that has them, or their modules in `imports`.
    Curves need neither.

    Args:
        path: The folder that was given as `out`.
        experiment: The experiment that was trained. Its numbers are replaced by the stored ones.
        imports: The modules that the folder's `module:name` entries may be taken from.
        check_code: Refuse your own code if it has changed since the training. With `False`, the
            stored weights run with today's code, which may give other actions and returns.

    Returns:
        The runs, in the order of their ids. An agent is read only when its run is asked for.
    """
    folder = runs_in(path)
    whole = folder.plan()
    plan = whole if check_code else _without_code(whole)
    import_modules(imports)
    tracing.begin_job()
    experiment = None if experiment is None else _matched(plan, experiment.checked())

    @functools.cache
    def rebuild(config: int) -> Experiment:
        algorithm, env = plan.bases[plan.configs[config].base][:2]
        base = experiment
        if base is None or plan.configs[_config_of(plan, base)].base != plan.configs[config].base:
            base = _blank(algorithm, env, imports)
        return restore(base, renamed(plan, config, settings_data(base)), imports)

    @functools.cache
    def checked(config: int) -> Experiment:
        # An environment computes other numbers in the other of JAX's two modes.
        comparable = plan.settings(config).get(X64, False) == jax.enable_x64.value
        if check_code and comparable and (code := plan.code_of(config)):
            identity.check(code, config, rebuild, OF_A_POLICY, TO_LOAD)
        return rebuild(config)

    if experiment is not None:
        checked(_config_of(plan, experiment))
    return Runs(whole, folder.waves(), checked)


def _blank(algorithm: str, env: str, imports: Sequence[str]) -> Experiment:
    for name, known in (algorithm, algorithm in presets.WITH_SELF_PLAY), (env, envs.is_known(env)):
        if ":" not in name and not known:
            raise StoreError(
                f"These runs used your own {name}. Pass the experiment that has it, as "
                "load(DIR, experiment=...), or --import a module that registers it."
            )
    return presets.blank(algorithm, env, imports=imports)


def import_modules(names: Iterable[str]) -> None:
    """Import the modules that the user named."""
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"{name!r} is not the name of a module, such as my_package.envs.")
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InputError(f"Cannot import {name}: {error}.") from error


def _without_code(plan: Plan) -> Plan:
    bases = [base._replace(settings=without_code(base.settings)) for base in plan.bases]
    configs = [Config(base, without_code(own)) for base, own in plan.configs]
    return dataclasses.replace(plan, bases=bases, configs=configs)


def _matched(plan: Plan, experiment: Experiment) -> Experiment:
    """Refuse an experiment of another algorithm, environment or network than the folder's."""
    config = _config_of(plan, experiment)
    experiment = with_former_preset(experiment, plan.bases[plan.configs[config].base], plan.swept)
    # Numbers come from the folder. What shapes the network has to agree.
    given = settings_data(experiment)
    free = [p for p, v in given.items() if p.startswith("loop.") or type(v) in (int, float)]
    if lines := differences(renamed(plan, config, given), given, [*free, *plan.swept, X64]):
        raise other_experiment(lines)
    return experiment


def _config_of(plan: Plan, experiment: Experiment) -> int:
    """The first config of this experiment's algorithm and environment."""
    pair, pairs = (experiment.name, experiment.env.name), [base[:2] for base in plan.bases]
    for config, (base, _) in enumerate(plan.configs):
        if pairs[base] == pair or (pair not in pairs and _short(*pairs[base]) == _short(*pair)):
            return config
    held = ", ".join(map(" on ".join, pairs))
    raise StoreError(f"This folder holds {held}, not {' on '.join(pair)}.")


def _short(*names: str) -> list[str]:
    return list(map(without_modules, names))
