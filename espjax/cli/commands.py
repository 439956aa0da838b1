"""The commands. They import JAX inside their bodies, so that `--help` is quick."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from espjax import __version__
from espjax.cli import (
    ask,
    audit,
    evaluate,
    explain,
    export,
    listing,
    overview,
    report,
    slurm,
    status,
    sweep,
    train,
    tune,
    watch,
)
from espjax.errors import EspjaxError

app = typer.Typer(
    help="Train many seeds of RL agents at once, and explain their actions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(listing.show)
app.command("train")(train.train)
app.command("sweep")(sweep.sweep)
app.command("tune")(tune.tune)
app.command("slurm")(slurm.slurm)
app.command("status")(status.status)
app.command("report")(report.report)
app.command("evaluate")(evaluate.evaluate)
app.command("export")(export.export)
app.command("explain")(explain.explain)
app.command("audit")(audit.audit)
app.command("summarize")(overview.summarize)
app.command("compare")(overview.compare)
app.command("watch")(watch.watch)
app.command("ask")(ask.ask)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        print(f"espjax {__version__}")
        raise typer.Exit


def run() -> None:
    sys.path.append(os.curdir)  # for `module:factory` and --import; last, so it shadows nothing
    if sys.argv[1:2] not in (["train"], ["sweep"], ["tune"], ["slurm"]):
        # Take only what is needed of a GPU, as a training job may hold three quarters of it.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    gc.set_threshold(1_000_000)  # Importing and tracing make millions of objects, and few cycles.
    atexit.register(gc.freeze)  # or the exit would search them all once more
    try:
        app()
    except EspjaxError as error:
        sys.exit(f"Error: {error}")
