"""`espjax train`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from espjax.cli import cache, common, output
from espjax.errors import InputError


def train(
    algorithm: Annotated[str, typer.Argument(help="See `espjax list`; or module:factory.")],
    env: Annotated[str, typer.Argument(help="See `espjax list`; or module:factory.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Run folder; repeat the command to resume. Else nothing is stored."
        ),
    ] = None,
    seeds: Annotated[
        str, typer.Option(metavar="N", help="A count, a list such as 3,5,8, or a range 100-115.")
    ] = "1",
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="Environment steps of each seed.")
    ] = None,
    variant: Annotated[str | None, typer.Option(help="Other settings, such as paper.")] = None,
    assignments: common.Assignments = None,
    imports: common.Imports = None,
    checkpoint_seconds: common.CheckpointSeconds = 60.0,
    keep_buffer: common.KeepBuffer = False,
    tensorboard: common.TensorBoard = False,
    wandb: common.WandB = None,
) -> None:
    """Train several seeds of an algorithm on an environment."""
    changes = common.parse_settings(assignments)
    if steps is not None and changes.setdefault("loop.steps", steps) != steps:
        raise InputError("--steps and --set loop.steps differ; give one of them.")
    training = common.Training(out, checkpoint_seconds, keep_buffer, tensorboard, wandb)
    cache.use_compilation_cache()
    from espjax import api, presets

    api.import_modules(imports or ())
    experiment = presets.preset(algorithm, env, variant=variant, changes=changes)
    common.note_untuned([experiment], variant)
    chosen = _parse_seeds(seeds)
    if out is None:
        print("There is no --out, so nothing will be stored.", file=sys.stderr)
    with training.options() as options:
        runs = api.train(experiment, chosen, out=out, **options)
    output.print_summary(runs, out, imports or ())


def _parse_seeds(text: str) -> list[int]:
    from espjax.settings import Rule, split_list
    from espjax.training.request import MOST_RUNS, seed_list

    if ends := re.fullmatch(r"\s*(\d+)\s*[-–]\s*(\d+)\s*", text):
        first, last = (Rule(int, low=0).read("--seeds", end) for end in ends.groups())
        if not 0 <= last - first < MOST_RUNS:
            raise InputError(
                f"--seeds {text} is not a rising range of at most {MOST_RUNS:,} seeds."
            )
        return seed_list(range(first, last + 1))
    listed = "," in text or text.startswith("[")
    return seed_list(split_list("--seeds", text) if listed else text)  # type: ignore[arg-type]
