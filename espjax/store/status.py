"""Where each run of a folder stands. It needs the folder alone, and none of the user's code."""

import pandas as pd

from espjax.store.folder import Folder, begun

STATES = ("done", "diverged", "running", "interrupted", "waiting")


def run_states(folder: Folder) -> pd.DataFrame:
    """A row per run, with its `state`, its latest `step` and `eval_return`, and its `budget`."""
    folder.plan()  # anything but a run folder is refused before a lock is made in it
    shards, waves = {*map(str, folder.running_shards())}, folder.waves()
    plan = folder.plan()  # Read it after the waves, so that it holds all of their runs.
    ids = range(len(plan.runs))
    table = plan.describe(ids).assign(state="waiting", step=0, eval_return=float("nan"))
    table["budget"] = [plan.budget(run) for run in ids]
    for wave, planned in zip(waves, begun(plan, waves), strict=True):
        unfinished = "running" if planned.shard in shards else "interrupted"
        table.loc[wave.runs, "state"] = "done" if wave.finished(plan) else unfinished
        step = max(wave.checkpoint_steps(), default=0)
        if len(last := wave.curves().tail(len(wave.runs))):
            step = max(step, last["step"].max())
            table.loc[last["run"], "eval_return"] = last["eval_return"].to_numpy()
            if "eval_cut" in last:
                table.loc[last["run"], "eval_cut"] = last["eval_cut"].to_numpy()
            table.loc[last.loc[last["diverged"], "run"], "state"] = "diverged"
        table.loc[wave.runs, "step"] = step
    return table.loc[plan.ids]
