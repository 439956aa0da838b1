"""Options that several commands share."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from espjax.errors import InputError
from espjax.store.text import expand

if TYPE_CHECKING:
    from espjax.experiment import Experiment

RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
OUT = typer.Option(metavar="DIR", help="Run folder. Repeat the command to resume.")
Out = Annotated[Path, OUT]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Train one share of N; I counts from 0.")
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="A module of yours that the runs need."),
]
CheckpointSeconds = Annotated[float, typer.Option(min=0, help="Time between checkpoints.")]
KeepBuffer = Annotated[
    bool, typer.Option("--keep-buffer", help="Keep the whole state, to raise the steps later.")
]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Also log to DIR/tensorboard.")]
WandB = Annotated[
    str | None, typer.Option(metavar="PROJECT", help="Also log to this Weights & Biases project.")
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help="Change a setting.")
]


def parse_settings(assignments: Iterable[str] | None) -> dict[str, Any]:
    """The text of each `PATH=VALUE`, by its path. A value `@FILE` stands for that file's text."""
    changes: dict[str, Any] = {}
    for assignment in assignments or ():
        path, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} is not PATH=VALUE, such as agent.discount=0.95.")
        if changes.setdefault(path.strip(), value) != value:
            raise InputError(f"--set gives {path.strip()} two values; sweep it to try both.")
    return expand(changes)


@dataclasses.dataclass(frozen=True)
class Training:
    """The options of the commands that train. It is plain data, so it can go to a Slurm task."""

    out: Path | None
    checkpoint_seconds: float
    keep_buffer: bool
    tensorboard: bool
    wandb: str | None

    def __post_init__(self) -> None:
        given = {
            "--keep-buffer": self.keep_buffer,
            "--tensorboard": self.tensorboard,
            "--wandb": self.wandb,
        }
        for flag, value in given.items():
            if value and self.out is None:
                raise InputError(f"{flag} writes to the run folder; give one with --out DIR.")

    def trackers(self) -> list[Any]:
        """Create the trackers. That checks for their libraries and logins, and writes nothing."""
        from espjax.sweeps.tracking import TensorBoard, WandB

        if self.out is None:
            return []
        boards = [TensorBoard(self.out / "tensorboard")] if self.tensorboard else []
        return boards if self.wandb is None else [*boards, WandB(self.out, self.wandb)]

    @contextlib.contextmanager
    def options(self) -> Iterator[dict[str, Any]]:
        """The keyword arguments for `api.train` and its like, which must run within this block."""
        trackers = self.trackers()
        with trackers[-1] if self.wandb else contextlib.nullcontext():
            yield {
                "checkpoint_seconds": self.checkpoint_seconds,
                "keep_buffer": self.keep_buffer,
                "callback": (lambda rows: [log(rows) for log in trackers]) if trackers else None,
            }


def note_untuned(experiments: Iterable["Experiment"], variant: str | None) -> None:
    from espjax import presets

    for name, env in ((each.name, each.env.name) for each in experiments):
        if variant is None and ":" not in name and not presets.is_tuned(name, env):
            note = f"There is no tuned preset for {name} on {env}; using general defaults."
            print(note, file=sys.stderr)
