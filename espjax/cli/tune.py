"""`espjax tune`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espjax.cli import cache, common, output

if TYPE_CHECKING:
    from espjax.store.tuning import TuningFolder


def tune(
    file: Annotated[
        Path, typer.Argument(metavar="TUNE.toml", help="A sweep file with ranges under [tune].")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Tuning folder. Repeat the command to resume.")
    ],
    shard: common.Shard = None,
    imports: common.Imports = None,
    checkpoint_seconds: common.CheckpointSeconds = 60.0,
    keep_buffer: common.KeepBuffer = False,
    tensorboard: common.TensorBoard = False,
    wandb: common.WandB = None,
) -> None:
    """Find the best settings by successive halving, and write them to DIR/best.toml."""
    from espjax import api
    from espjax.store.tuning import TuningFolder
    from espjax.tuning.api import TuningFile, run_study

    api.import_modules(imports or ())
    study = TuningFile.read(file).study()
    cache.use_compilation_cache()
    training = common.Training(out, checkpoint_seconds, keep_buffer, tensorboard, wandb)
    with training.options() as options:
        run_study(study, out, shard=shard, **options)
    print_trials(TuningFolder(out))
    print_winner(TuningFolder(out), imports or ())


def print_trials(folder: "TuningFolder") -> None:
    """Print the latest finished rung, and list the trials that diverged."""
    if (trials := folder.trials()).empty:
        return
    last = trials[trials["rung"] == trials["rung"].max()]
    shown = last.drop(columns=["rung", "steps"]).head(output.MOST_ROWS)
    print(
        f"The best {len(shown)} of {output.counted(trials['trial'].nunique(), 'trial')}, after "
        f"{last['steps'].max():,} steps, by their mean returns on the tuning seeds:"
    )
    output.print_table(list(shown), map(output.cells, shown.itertuples(index=False)))
    if diverged := sorted(trials.loc[trials["diverged"] > 0, "trial"]):
        print(
            f"{output.counted(len(diverged), 'trial')} diverged, and ranked last: "
            f"{output.some(diverged)}."
        )
    print()


def print_winner(folder: "TuningFolder", imports: Sequence[str] = ()) -> None:
    """Print the winner's score on fresh seeds, and what to do next."""
    from espjax import analysis
    from espjax.analysis.formatting import readable

    trials, results = folder.trials(), analysis.collect(folder.path)
    cells = readable(analysis.summary(results).drop(columns=["env", "setting", "unfinished"]))
    last = trials[trials["rung"] == trials["rung"].max()]
    winner, *tied = last.loc[last["place"] == 1, "trial"]
    outcome = f"Trial {winner} won"
    if tied:
        outcome = f"Trials {output.some([winner, *tied])} tied, and trial {winner} stands for them"
    print(f"{outcome}. Its final return on fresh seeds, which is the score to report:")
    output.print_table(list(cells), cells.to_numpy())
    command = ["report", str(folder.path)]
    if folder.sweep_file.exists():
        command = ["sweep", str(folder.sweep_file), "--out", "DIR", *output.import_options(imports)]
    print(f"\nStored in {folder.path}. Next: espjax {shlex.join(command)}")
