"""Putting the trials of a rung in order. It needs no JAX, so `espjax status` can use it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

OBJECTIVES = ("final", "area")


def ranked(
    curves: pd.DataFrame,
    runs: Mapping[int, Sequence[int]],
    paths: Sequence[str],
    objective: str,
    earlier: Mapping[int, int] | None = None,
) -> pd.DataFrame:
    """A row per trial with its `place`, best first. `runs` has each trial's run ids.

    Scores are means over seeds, so one seed that fails lowers them. A trial with a diverged seed
    has no score, and comes last. Ties go to the other objective, and then to the `earlier` place.
    Trials that are still tied share a place. They are listed by their settings, so that the order
    in which they were drawn decides nothing.
    """
    broken = curves["diverged"].astype(bool) | ~np.isfinite(curves["eval_return"])
    by_run = curves.assign(diverged=broken).sort_values("step").groupby("run")
    scores = by_run.agg(
        final=("eval_return", "last"), area=("eval_return", "mean"), diverged=("diverged", "any")
    )
    trial_of = {run: trial for trial, own in runs.items() for run in own}
    table = scores.groupby(trial_of).agg({"final": "mean", "area": "mean", "diverged": "sum"})
    table.loc[table["diverged"] > 0, list(OBJECTIVES)] = np.nan

    objectives = sorted(OBJECTIVES, key=lambda name: name != objective)
    costs = table[["diverged"]].join(-table[objectives].fillna(0))
    costs["earlier"] = table.index.map(earlier) if earlier else 0
    places = costs.groupby(list(costs)).ngroup().rank(method="min").astype(int)

    settings = curves.drop_duplicates("run").set_index("run")[list(paths)]
    settings = settings.loc[[runs[trial][0] for trial in table.index]].set_axis(table.index)
    names = {trial: repr(row.tolist()) for trial, row in settings[sorted(paths)].iterrows()}
    order = sorted(table.index, key=lambda trial: (places[trial], names[trial]))
    table = pd.DataFrame({"place": places, "trial": table.index}).join([settings, table])
    return table.loc[order].reset_index(drop=True)


def leaders(rung: pd.DataFrame, count: int) -> list[int]:
    """The best `count` trials that did not diverge, and any that tie with the last of them."""
    return rung.loc[(rung["place"] <= count) & (rung["diverged"] == 0), "trial"].tolist()


def why_no_winner(trials: pd.DataFrame, rungs: int) -> str:
    """Why a tuning with this many rungs has failed, by its trials so far. Empty if it has not."""
    last = trials[trials["rung"] == trials["rung"].max()]
    steps = last["steps"].iloc[0]
    if (last["diverged"] > 0).all():
        return (
            f"Each of the {len(last):,} trials of {steps:,} steps has a seed that diverged, so "
            "none wins. Try other ranges, such as lower learning rates."
        )
    all_equal = (trials.loc[trials["diverged"] == 0, "place"] == 1).all()
    finalists = last[last["diverged"] == 0]
    if last["rung"].iloc[0] == rungs - 1 and all_equal and len(finalists) > 1:
        return (
            f"All {len(finalists):,} trials have the same return, {finalists['final'].iloc[0]:g} "
            f"after {steps:,} steps, so none wins. Try more steps, or other ranges."
        )
    return ""
