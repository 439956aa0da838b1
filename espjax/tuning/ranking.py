"""Putting the trials of a rung in order."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

OBJECTIVES = ("final", "area")


def ranked(
    curves: pd.DataFrame, runs: Mapping[int, Sequence[int]], paths: Sequence[str], objective: str
) -> pd.DataFrame:
    """A row per trial, best first. `runs` gives each trial's run ids.

    Scores are means over seeds, so one seed that fails lowers them. A trial with a diverged seed
    has no score, and comes last. Ties go to the other objective, and then to the order of `runs`.
    """
    broken = curves["diverged"].astype(bool) | ~np.isfinite(curves["eval_return"])
    by_run = curves.assign(diverged=broken).sort_values("step").groupby("run")
    scores = by_run.agg(
        final=("eval_return", "last"), area=("eval_return", "mean"), diverged=("diverged", "any")
    )
    trial_of = {run: trial for trial, own in runs.items() for run in own}
    table = scores.groupby(trial_of).agg({"final": "mean", "area": "mean", "diverged": "sum"})
    table = table.loc[list(runs)]
    table.loc[table["diverged"] > 0, list(OBJECTIVES)] = np.nan
    settings = curves.drop_duplicates("run").set_index("run")[list(paths)]
    settings = settings.loc[[own[0] for own in runs.values()]].set_axis(table.index)
    merits = sorted(OBJECTIVES, key=lambda name: name != objective)
    table = settings.join(table).sort_values(
        ["diverged", *merits], ascending=[True, False, False], kind="stable"
    )
    return table.rename_axis("trial").reset_index()
