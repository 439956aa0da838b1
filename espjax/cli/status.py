"""`espjax status`."""

from typing import TYPE_CHECKING

from espjax.cli import common, output, tune

if TYPE_CHECKING:
    from espjax.store.folder import Folder
    from espjax.store.tuning import Record, TuningFolder


def status(folder: common.RunFolder) -> None:
    """Show which runs are done, diverged, running, interrupted or still waiting."""
    from espjax.store.folder import Folder
    from espjax.store.tuning import TuningFolder

    if (tuning := TuningFolder(folder)).exists() and (record := tuning.record()):
        _print_stages(tuning, record)
    else:
        _print_runs(Folder(folder))


def _print_stages(folder: "TuningFolder", record: "Record") -> None:
    from espjax.store.status import STATES, run_states
    from espjax.store.tuning import BEST, rung_name
    from espjax.tuning.ranking import why_no_winner

    budgets = {rung_name(rung): steps for rung, steps in enumerate(record.rungs)}
    rows = []
    for name, steps in (budgets | {BEST: record.rungs[-1]}).items():
        counts = ["-"] * len(STATES)
        if (stage := folder.stage(name)).has("plan.json"):
            states = run_states(stage)["state"]
            counts = [f"{(states == state).sum():,}" for state in STATES]
        rows.append([name, f"{steps:,}", *counts])
    print("Runs at each stage of the tuning:")
    output.print_table(["stage", "steps", *STATES], rows)
    print()
    tune.print_trials(folder)
    trials, best = folder.trials(), folder.stage(BEST)
    # After an extension, these are still the earlier results until the first rung has ended.
    is_current = len(trials) and trials["trial"].nunique() == sum(map(len, record.rounds))
    is_decided = is_current and trials["rung"].max() == len(record.rungs) - 1
    if is_current and (failure := why_no_winner(trials, len(record.rungs))):
        print(failure)
    elif is_decided and best.has("plan.json") and _is_finished(best):
        tune.print_winner(folder)
    elif not folder.locks.running_shards():
        print("Nothing is running. Repeat the tuning command to resume.")


def _is_finished(folder: "Folder") -> bool:
    from espjax.store.status import run_states

    return bool(run_states(folder)["state"].isin(["done", "diverged"]).all())


def _print_runs(folder: "Folder") -> None:
    import pandas as pd

    from espjax.store.status import STATES, run_states

    table = run_states(folder)
    table = table.assign(**{state: table["state"] == state for state in STATES})
    groups = output.by_setting(folder.plan(), table, table["diverged"])
    so_far = "" if (table["done"] | table["diverged"]).all() else " so far"
    medians = [groups["eval_return"].median().rename(f"median return{so_far}")]
    if groups.ngroups > output.MOST_ROWS:  # a median over different settings would describe none
        groups, medians = table.groupby(["algorithm", "env"], sort=False), []
    sums = groups[[*STATES, "step", "budget"]].sum()
    # A finished run may fall short of its budget by part of an iteration.
    share = (sums["step"] / sums["budget"]).where(sums["done"] < groups.size(), 1.0)
    columns = [sums[list(STATES)], share.map("{:.0%}".format).rename("steps"), *medians]
    rows = pd.concat(columns, axis=1).assign(**output.cut_column(groups)).reset_index()
    output.print_table(list(rows), map(output.cells, rows.itertuples(index=False)))
    counts = table["state"].value_counts()
    parts = ", ".join(f"{counts[state]:,} {state}" for state in STATES if state in counts)
    print(f"\n{output.counted(len(table), 'run')}: {parts}.")
    if "diverged" in counts:
        print(f"Diverged: {output.name_runs(table[table['diverged']])}. {output.DIVERGED}")
    if "interrupted" in counts:
        print("Repeat the training command to resume.")
