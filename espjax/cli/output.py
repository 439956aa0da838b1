"""What several commands print."""

import math
import os
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from pandas.api.typing import DataFrameGroupBy

    from espjax.runs import Runs
    from espjax.store.plan import Plan

MOST_ROWS = 20
BEST = "Best setting of each method, scored on seeds that did not choose it"
DIVERGED = "They rank last, so a return that depends on one reads -inf."
_SECONDS_BETWEEN_COUNTS = 2


class Counter:
    """Shows the progress of slow work on standard error. Quick work prints nothing."""

    def __init__(self) -> None:
        self._what, self._last = "", 0.0

    def __call__(self, what: str, done: int, total: int) -> None:
        if what != self._what:
            self._what, self._last = what, time.monotonic()
        elif done and time.monotonic() > self._last + _SECONDS_BETWEEN_COUNTS:
            self._last, line = time.monotonic(), f"{done / total:4.0%} of {total:,} {what}"
            end = "\x1b[K\r" if sys.stderr.isatty() else "\n"  # a terminal overwrites the line
            print(line, end=end, file=sys.stderr)

    def clear(self) -> None:
        print("\x1b[K" * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(items: Sequence[Any]) -> str:
    """A list with commas, cut off if it is long."""
    rest = f" and {len(items) - MOST_ROWS:,} more" if len(items) > MOST_ROWS else ""
    return ", ".join(map(str, items[:MOST_ROWS])) + rest


def brief(value: object) -> str:
    """A setting's value on one short line."""
    text = " ".join(str(value).split())
    return text if len(text) <= 40 else text[:37] + "..."


def cells(row: Iterable[Any]) -> list[str]:
    """A row of a data frame for `print_table`, with a dash for what is missing."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "-" if math.isnan(value) else f"{value:,.6g}"
        return "-" if value is None else brief(value)

    return [cell(value) for value in row]


def import_options(modules: Iterable[str]) -> list[str]:
    return [word for module in modules for word in ("--import", module)]


def name_runs(rows: "pd.DataFrame") -> str:
    return some([f"run {row.run} (seed {row.seed})" for row in rows.itertuples()])


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    import rich.box
    import rich.console
    import rich.table

    # A narrow terminal folds a cell, and never cuts off digits.
    columns = (rich.table.Column(name, overflow="fold") for name in header)
    look: dict[str, Any] = {"show_edge": False, "pad_edge": False, "padding": (0, 1, 0, 0)}
    table = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, **look)
    for row in rows:
        table.add_row(*(f"{cell:,.4g}" if isinstance(cell, float) else str(cell) for cell in row))
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240
    console.print(table)


def print_frame(
    title: str, table: "pd.DataFrame", most: int = MOST_ROWS, once: Sequence[str] = ()
) -> None:
    """Print a table from `espjax.analysis`, unless it is empty.

    A column in `once` that has only one value moves into the title, to save width.
    """
    from espjax.analysis.formatting import readable

    if len(table):
        cut = f", {most} of {len(table):,} rows (a report's page has all)" * (len(table) > most)
        shown = readable(table[:most])
        same = [f"{name} {shown.pop(name)[0]}" for name in once if table[name].nunique() == 1]
        print(f"{', '.join([title, *same])}{cut}:")
        print_table(list(shown), shown.to_numpy())
        print()


def by_setting(plan: "Plan", rows: "pd.DataFrame", diverged: "pd.Series") -> "DataFrameGroupBy":
    """Group a table with a row per run by setting. As in a report, a diverged run scores -inf."""
    rows = rows.assign(eval_return=rows["eval_return"].mask(diverged, -math.inf))
    return rows.groupby(["algorithm", "env", *plan.varied], dropna=False, sort=False)


def print_cut(rows: "pd.DataFrame", setting: str) -> None:
    """Say how many of these runs were scored on a part of their episodes, if any were."""
    if "eval_cut" in rows and (count := (rows["eval_cut"] > 0).sum()):
        print(
            f"{count:,} of {counted(len(rows), 'run')} had episodes cut short, so their returns "
            f"are incomplete. A higher {setting} allows longer ones."
        )


def cut_column(groups: "DataFrameGroupBy") -> dict[str, "pd.Series"]:
    """A column that counts each group's runs with episodes cut short, if there are any."""
    if "eval_cut" not in groups.obj or not (groups.obj["eval_cut"] > 0).any():
        return {}
    return {"cut short": groups["eval_cut"].agg(lambda shares: (shares > 0).sum()).astype(int)}


def print_summary(runs: "Runs", out: Path | None, imports: Sequence[str] = ()) -> None:
    """Print the final returns of each setting, and the command to try next."""
    unfinished = runs.unfinished
    final = runs.final[~runs.final["run"].isin(unfinished)]
    broken = final["diverged"].astype(bool)
    if len(final):
        _print_returns(runs, by_setting(runs.plan, final, broken))
    print_cut(final, "loop.eval_steps")
    if broken.any():
        print(
            f"{broken.sum():,} of {counted(len(final), 'run')} diverged: "
            f"{name_runs(final[broken])}. {DIVERGED}"
        )
    if out is None:
        print("\nNothing was stored. Add --out DIR to keep the runs.")
        return
    command = ["report", os.fspath(out)]
    if unfinished:
        print(f"{len(unfinished):,} of {counted(len(runs), 'run')} are left to other shards.")
        command[0] = "status"
    elif any(base.algorithm.startswith("esp") for base in runs.plan.bases):
        named = [name for base in runs.plan.bases for name in base[:2] if ":" in name]
        modules = dict.fromkeys([*imports, *(name.partition(":")[0] for name in named)])
        command = ["explain", command[1], *import_options(modules)]
    print(f"\nStored in {out}. Next: espjax {shlex.join(command)}")


def _print_returns(runs: "Runs", groups: "DataFrameGroupBy") -> None:
    table = groups.agg(
        seeds=("run", "size"),
        steps=("step", "min"),
        **{"median return": ("eval_return", "median")},
        lowest=("eval_return", "min"),
        highest=("eval_return", "max"),
        diverged=("diverged", "sum"),
    ).assign(**cut_column(groups))
    if len(table) > MOST_ROWS:
        print(f"The first {MOST_ROWS} of {len(table):,} settings:")
    shown = table.head(MOST_ROWS).reset_index()
    shown["steps"] = shown["steps"].map("{:,}".format)
    print_table(list(shown), map(cells, shown.itertuples(index=False)))
    if len(table) > MOST_ROWS and not runs.unfinished:
        from espjax.analysis import collect, tables

        print()
        print_frame(BEST, tables.winners(collect(runs)))
