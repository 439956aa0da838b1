"""`espjax evaluate`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espjax.cli import cache, choosing, common, output
from espjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from espjax.store.plan import Plan


def evaluate(
    folder: common.RunFolder,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="env.PATH=VALUE", help="Change the environment's parameter."),
    ] = None,
    episodes: Annotated[int, typer.Option(metavar="N", help="Episodes for each run.")] = 100,
    eval_steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="Cut episodes short here. By default as in training."),
    ] = None,
    opponents: choosing.Opponents = None,
    imports: common.Imports = None,
    changed_code: choosing.ChangedCode = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Also write a row for each run.")
    ] = None,
) -> None:
    """Score the trained runs on fresh episodes, also in a changed environment."""
    changes = common.parse_settings(assignments)
    if out is not None and (out.suffix.lower() != ".csv" or out.name == "curves.csv"):
        raise InputError(f"--out {out} must end in .csv, and curves.csv is a run folder's own.")
    cache.use_compilation_cache()
    from espjax.policies import evaluation
    from espjax.store import files

    runs = choosing.Source(
        folder, imports or (), opponents=opponents or (), changed_code=changed_code
    ).runs
    counter = output.Counter()
    table = evaluation.evaluate(
        runs, changes, episodes, eval_steps=eval_steps, progress=partial(counter, "runs")
    )
    counter.clear()
    changed = "".join(f", {path}={output.brief(value)}" for path, value in changes.items())
    print(f"Each greedy policy's mean return over {episodes:,} fresh episodes{changed}:")
    _print_scores(runs.plan, table)
    output.print_cut(table, "--eval-steps")
    if out is not None:
        files.write(out.expanduser(), files.to_csv(table))
        print(f"Wrote {out}.")


def _print_scores(plan: "Plan", table: "pd.DataFrame") -> None:
    """A row for each run, or for each setting if the runs are many."""
    if len(table) <= output.MOST_ROWS:
        shown = table.loc[:, : "eval_cut" if (table["eval_cut"] > 0).any() else "eval_length"]
        fates = "They have no return.", "They are scored as last stored, if at all."
    else:
        done = table[~table["unfinished"]]
        groups = output.by_setting(plan, done, done["diverged"])
        returns = groups["eval_return"]
        shown = returns.agg(seeds="size", median="median", lowest="min", highest="max")
        shown = shown.assign(**output.cut_column(groups)).reset_index()
        fates = output.DIVERGED, "They are left out above."
    output.print_table(list(shown), map(output.cells, shown[: output.MOST_ROWS].itertuples(False)))
    if len(shown) > output.MOST_ROWS:
        print(f"and {len(shown) - output.MOST_ROWS:,} more settings; --out FILE.csv has every run.")
    states = {"diverged": "diverged", "unfinished": "are unfinished"}
    for (column, state), fate in zip(states.items(), fates, strict=True):
        if len(rows := table[table[column]]):
            print(f"{len(rows):,} of {len(table):,} runs {state}: {output.name_runs(rows)}. {fate}")
