"""A run's identity is what it computes. This compares the code at hand with a plan's record."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import jax

from espjax import repeatable
from espjax._jax import digest, host
from espjax.errors import StoreError
from espjax.experiment import Experiment
from espjax.loops import Pace
from espjax.store.code import PROGRAMS, Code
from espjax.store.plan import Plan
from espjax.training import machine, memo, tracing
from espjax.training.probe import probe, without_shaping

Experiments = Callable[[int], Experiment]  # from a config's number to its experiment
_TO_TRAIN = "Restore it, or choose another folder."
_checked: dict[tuple, dict[str, str]] = {}  # the latest digests of each signature


def check(
    code: Code,
    config: int,
    experiment_of: Experiments,
    names: Collection[str] = PROGRAMS,
    advice: str = _TO_TRAIN,
) -> None:
    """Raise `StoreError` if one of these programs computes something else than `code` says."""
    experiment = experiment_of(config)
    now = _digested(experiment, names)
    (versions,) = now.digests
    unchanged = any(own.items() >= now.digests[versions].items() for own in code.digests.values())
    # A digest cannot see into a callback, and says nothing once other versions trace the code.
    if _calls_python(experiment) or not (unchanged or versions in code.digests):
        now = now._replace(probes=_probes(experiment_of(code.configs[0])))
    if name := code.first_difference(now, names):
        raise StoreError(
            f"This folder's {experiment.name} on {experiment.env.name} was trained with other code "
            f"or data: its program `{name}` now computes something else. Look at {PROGRAMS[name]}. "
            f"{advice}"
        )


def recorded(plan: Plan, configs: Sequence[int], experiment_of: Experiments, stored: bool) -> Plan:
    """The plan with a record of the code of these configs, which share their programs.

    A plan that is `stored` gets probes too. A record that it has already must agree.
    """
    now = _digested(experiment_of(configs[0]), PROGRAMS)
    known = {plan.code_index[config]: config for config in configs if config in plan.code_index}
    new, records = [c for c in configs if c not in plan.code_index], list(plan.code)
    for index, config in known.items():
        check(code := records[index], config, experiment_of)
        records[index] = Code(code.configs + new, code.digests | now.digests, code.probes)
        new = []
    if new:
        records.append(Code(new, now.digests, _probes(experiment_of(new[0])) if stored else {}))
    return plan if records == plan.code else dataclasses.replace(plan, code=records)


def _digested(experiment: Experiment, names: Collection[str]) -> Code:
    """The digests of the code at hand."""
    traces = tracing.of(experiment)
    digests = _digests(traces, without_shaping(experiment.env))
    if _checked.setdefault(traces.signature, digests) != digests:
        _checked[traces.signature] = digests
        jax.clear_caches()  # Otherwise `act` and `explain` would keep running the old code.
    digests = digests | {"loop": traces.digest(Pace())} if "loop" in names else digests
    precision = jax.default_matmul_precision.value or "default"
    versions = machine.versions([experiment.env.name]) | {jax.default_backend(): precision}
    del versions["python"]
    return Code([], {", ".join(map(" ".join, versions.items())): digests}, {})


def _trace(traces: tracing.Traces, task: object) -> jax.stages.Traced:
    with traces.context():
        return probe.trace(traces.inputs, traces.loop, task)


@functools.lru_cache(maxsize=256)
def _digests(traces: tracing.Traces, task: object) -> dict[str, str]:
    traced = _trace(traces, task)
    outputs = digest.of_outputs(traced.jaxpr, tracing.paths((traces.inputs, traces.loop)))
    return dict(zip(sorted(traced.out_info), outputs, strict=True))


def _calls_python(experiment: Experiment) -> bool:
    return digest.calls_python(
        _trace(tracing.of(experiment), without_shaping(experiment.env)).jaxpr
    )


def _probes(experiment: Experiment) -> dict[str, list]:
    """Run the probe, on the CPU if JAX has it, so that the device does not change its rounding."""
    if (simulator := experiment.env.simulator) and simulator.unrepeatable:
        return {}
    traces, task = tracing.of(experiment), without_shaping(experiment.env)
    given = tracing.Inputs(experiment.agent, experiment.env, 0), experiment.loop
    inputs, loop = jax.tree.map(tracing.as_array, given)

    def run() -> dict[str, list]:
        with traces.context(), jax.default_device(machine.separate_cpu()), host.original_errors():
            lowered = probe.trace(traces.inputs, traces.loop, task).lower()
            results = lowered.compile(repeatable.cpu_options(effort=0))(inputs, loop)
        return {name: rows.tolist() for name, rows in results.items()}

    if _calls_python(experiment):
        return run()
    facts = _digested(experiment, ()).digests, [*map(digest.of_array, jax.tree.leaves(inputs))]
    return memo.remembered("probe", facts, run)
