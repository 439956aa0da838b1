"""Reading runs and folders, and sorting their runs into arms."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from espjax.analysis.arms import Arm
from espjax.analysis.code import corrections
from espjax.analysis.labels import text
from espjax.errors import InputError, unknown
from espjax.store import folder
from espjax.store.plan import Plan
from espjax.store.settings_data import Settings, unshaped
from espjax.store.tuning import runs_in

if TYPE_CHECKING:
    from espjax.runs import Runs

Source: TypeAlias = "Runs | str | os.PathLike[str]"
Labels: TypeAlias = Mapping[Any, str]

_NOT_METRICS = ("algorithm", "env", "seed")
_ROUNDING = 1e-4  # relative; curves that agree to this are the same


class Origin(NamedTuple):
    """One source of runs."""

    name: str
    plan: Plan
    runs: "Runs | None"  # None for a folder, of which only plans and curves were read


class Reading(NamedTuple):
    """The runs of all sources, before they are scored."""

    arms: dict[int, Arm]
    runs: pd.DataFrame  # arm, seed, origin, run, reached, ended; sorted by arm and seed
    curves: pd.DataFrame  # arm, seed, step and the metrics
    origins: list[Origin]
    repeats: int


def read_all(sources: Any, labels: Labels) -> Reading:
    """Read the sources, and keep one copy of each run. The arguments are those of `collect`."""
    given = list(_labelled(sources))
    folders = {Path(source) for source, _ in given if isinstance(source, str | os.PathLike)}
    of_folder = {Path(name): label for name, label in labels.items() if Path(name) in folders}
    names = {os.fspath(n): label for n, label in labels.items() if Path(n) not in folders}
    for own in [*labels.values(), *(label for _, label in given if label is not None)]:
        if not (isinstance(own, str) and own.strip()):
            raise InputError(f"The label {own!r} is not a name; give some text.")
    known: dict[str, tuple[int, Arm]] = {}
    origins, listed, tables = [], [], []
    opened = [_opened(source, number) for number, (source, _) in enumerate(given)]
    by_code = corrections([origin.plan for origin, *_ in opened])
    for number, (origin, runs, curves) in enumerate(opened):
        label = of_folder.get(Path(origin.name), given[number][1])
        own_code = {config: by_code[number, config] for config in range(len(origin.plan.configs))}
        runs["arm"] = _arms(origin.plan, own_code, runs, label, names, known)
        origins.append(origin)
        listed.append(runs.assign(origin=number, source=origin.name))
        tables.append(curves.assign(origin=number))
    stock = {name for origin in origins for base in origin.plan.bases for name in base[:2]}
    for name in names.keys() - stock - set(map(unshaped, stock)):
        raise unknown("folder, algorithm or environment", name, {*stock, *map(str, folders)})
    if not any(runs["reached"].any() for runs in listed):
        raise InputError("No run has been evaluated yet; let the training go on.")
    runs, curves = pd.concat(listed, ignore_index=True), pd.concat(filter(len, tables))
    arms = _kept_apart(dict(known.values()), runs, curves)
    # Of the copies of a run, the one that got furthest is kept.
    order = ["ended", "reached", "evaluations", "source"]
    kept = runs.sort_values(order, ascending=False).drop_duplicates(["arm", "seed"])
    kept = kept.sort_values(["arm", "seed"], ignore_index=True)
    curves = kept[["arm", "seed", "origin", "run"]].merge(curves).drop(columns=["origin", "run"])
    columns = ["arm", "seed", "origin", "run", "reached", "ended"]
    return Reading(arms, kept[columns], curves, origins, len(runs) - len(kept))


def _labelled(sources: Any, label: str | None = None) -> Iterator[tuple[Any, str | None]]:
    if isinstance(sources, Mapping):
        for name, own in sources.items():
            yield from _labelled(own, name)
    else:
        for source in sources if isinstance(sources, list | tuple) else [sources]:
            yield source, label


def _opened(source: Any, number: int) -> tuple[Origin, pd.DataFrame, pd.DataFrame]:
    """A source, a table with a row for each of its runs, and their curves."""
    if isinstance(source, str | os.PathLike):
        stored = runs_in(source)
        origin = Origin(os.fspath(source), stored.plan(), None)
        ids, waves = origin.plan.ids, stored.waves()
    elif hasattr(source, "plan"):
        origin = Origin(f"runs {number + 1}", source.plan, source)
        ids, waves = source.ids, source.waves
    else:
        raise InputError(
            f"A {type(source).__name__} is not runs; give what espjax.train, sweep or load "
            "returned, or a folder's path, or a list of these."
        )
    plan = origin.plan
    # This comes first. If a wave ended after its curves were read, it would be scored too early.
    ended = [wave.runs for wave in waves if max(wave.runs) < len(plan.runs) and wave.finished(plan)]
    curves = folder.curves(plan, waves, seconds=True)
    rows = [(run, *plan.runs[run]) for run in ids]
    runs = pd.DataFrame(rows, columns=["run", "config", "seed"], dtype=int)
    steps = curves.groupby("run")["step"].agg(first="min", reached="max", evaluations="size")
    runs = runs.join(steps, on="run").fillna(0).astype(int)
    runs["ended"] = runs["run"].isin(set().union(*ended))
    return origin, runs, curves.drop(columns=[*_NOT_METRICS, *plan.varied])


def _arms(
    plan: Plan,
    by_code: Mapping[int, Settings],
    runs: pd.DataFrame,
    label: str | None,
    names: Mapping[str, str],
    known: dict[str, tuple[int, Arm]],
) -> list[int]:
    """The number of each run's arm. New arms are added to `known`."""
    several = len({base.algorithm for base in plan.bases}) > 1
    numbers: dict[tuple, int] = {}
    kinds = [(run.config, _lengthened(plan, run)) for run in runs.itertuples()]
    for config, lengthened in dict.fromkeys(kinds):
        algorithm, env = plan.bases[plan.configs[config].base][:2]
        settings = {"algorithm": algorithm, "env": env, **plan.settings(config), **by_code[config]}
        method = names.get(algorithm, names.get(settings["algorithm"], settings["algorithm"]))
        if label is not None:
            method = f"{label} {method}" if several else label
        identity = by_code[config] | plan.identity(config)
        if "env.shaping.class" in settings:  # which tells it from the unshaped runs, as a setting
            settings["env"], identity["env"] = map(unshaped, (settings["env"], identity["env"]))
        shown = names.get(env, names.get(settings["env"], settings["env"]))
        new = Arm(text(method), text(shown), identity, settings)
        new = new.having(lengthened_from=lengthened) if lengthened else new
        numbers[config, lengthened], arm = known.setdefault(new.key, (len(known), new))
        arm.swept.update(path for path in plan.swept if path in settings)
    return [numbers[kind] for kind in kinds]


def _lengthened(plan: Plan, run: Any) -> str:
    """The budgets at which a run finished before, as text; empty for an unbroken one."""
    if earlier := plan.lengthened(run.run):
        return ",".join(map(str, earlier))
    # A run with no evaluation at step 0 is from before that record. It shows by its extra ones.
    base, own = plan.configs[run.config]
    planned = own.get("loop.evaluations") or plan.bases[base].settings.get("loop.evaluations")
    return "unknown" if run.first and run.evaluations > (planned or np.inf) else ""


def _kept_apart(arms: dict[int, Arm], runs: pd.DataFrame, curves: pd.DataFrame) -> dict[int, Arm]:
    """The arms, with each that the curves contradict split by source. Renumbers `runs`.

    An old folder has no record of the code, and another device or version may compute
    otherwise. If one seed shows that, the other seeds of those sources are no safer to pool.
    """
    split = runs["source"].where(runs["arm"].isin(_contradicted(runs, curves)), "")
    runs["arm"], kinds = pd.MultiIndex.from_arrays([runs["arm"], split]).factorize()
    return {
        number: arms[arm].having(source=source) if source else arms[arm]
        for number, (arm, source) in enumerate(kinds)
    }


def _contradicted(runs: pd.DataFrame, curves: pd.DataFrame) -> set[int]:
    """The arms in which two copies of one seed have different curves."""
    copies = runs.loc[
        runs.duplicated(["arm", "seed"], keep=False), ["arm", "seed", "origin", "run"]
    ]
    rows = copies.merge(curves).astype({"diverged": float})
    rows["since"] = rows.groupby(["origin", "run"])["step"].shift(fill_value=0)
    at_a_step = ["eval_return", "diverged"]
    # The others are means since the evaluation before, so that must be the same too.
    means = curves.columns.drop(["origin", "run", "step", "seconds", *at_a_step])

    def differing(metrics: Sequence[str], *keys: str) -> set[int]:
        groups = rows.groupby(["arm", "seed", "step", *keys])[list(metrics)]
        low, high = groups.min(), groups.max()
        same = np.isclose(low, high, rtol=_ROUNDING, atol=0, equal_nan=True).all(axis=1)
        return set(low.index.get_level_values("arm")[~same])

    return differing(at_a_step) | differing(means, "since")
