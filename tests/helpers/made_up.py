"""Run folders whose returns are made up, so that every answer of a report is known."""

import collections
import dataclasses
import itertools

import numpy as np
import pandas as pd

from espjax import analysis
from espjax.store.folder import Folder
from espjax.store.plan import Base, Config, Plan, Wave

RATES = {"agent.rate": [0.1, 0.2, 0.3]}
ODD = r"=<b>$\oops_{$ & ../x"


def write(
    path,
    score=lambda seed, *values: seed,
    algorithm="dqn",
    env="Pole",
    seeds=range(8),
    steps=1000,
    evaluations=4,
    reached=lambda seed: np.inf,
    fixed=None,
    grid=None,
    at=None,
    lengthened=lambda seed: (),
    **columns,
):
    """A folder whose returns rise in a line to `score`. With NaN, a run diverges half way.

    `at` has the steps of the evaluations. `columns` are functions of the step and the seed.
    """
    grid = grid or {}
    settings = {"loop.steps": steps, "loop.evaluations": evaluations, **(fixed or {})}
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    plan, _ = Plan(versions={"jax": "9.8.7"}, device="abacus").including(
        [Base(algorithm, env, settings)], [Config(0, point) for point in points], seeds
    )
    waves = collections.defaultdict(list)
    for run, (config, seed) in enumerate(plan.runs):
        final, budget = score(seed, *points[config].values()), plan.budget(run)
        # As on-policy loops do, these fall a little short of their budget.
        marks = at or np.arange(1, evaluations + 1) * (budget - 4) // evaluations
        for step in (step for step in marks if step <= reached(seed)):
            value = 0 if np.isnan(final) and step < budget / 3 else final * (step / marks[-1])
            row = {"step": step, "run": run, "eval_return": value, "diverged": np.isnan(value)}
            more = {name: column(step, seed) for name, column in columns.items()}
            kind = reached(seed) >= budget, reached(seed), budget, lengthened(seed)
            waves[kind].append(row | {"loss": 1 / (step or np.nan)} | more)
    tables = {kind: pd.DataFrame(rows).sort_values(["step", "run"]) for kind, rows in waves.items()}
    planned = [
        Wave(table["run"].unique().tolist(), 1, "abacus", "0/1", lengthened=earlier)
        for (*_, earlier), table in tables.items()
    ]
    folder, plan = Folder(path), dataclasses.replace(plan, waves=planned)
    folder.save_plan(plan)
    for (runs, *_), ((finished, *_), table) in zip(planned, tables.items(), strict=True):
        wave = folder.new_wave(runs)
        wave.save_curves(table)
        if finished:
            wave.save_policy(table["step"].max(), {})
            wave.finish(plan)
    return path


def notes(runs):
    return " ".join(analysis.notes(runs))
