"""`espjax sweep`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espjax.cli import cache, common, output
from espjax.errors import InputError

if TYPE_CHECKING:
    from espjax.sweeps.dry_run import Preview


def sweep(
    file: Annotated[Path, typer.Argument(metavar="SWEEP.toml", help="A sweep file.")],
    out: Annotated[Path | None, common.OUT] = None,
    shard: common.Shard = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the runs, groups and memory, and stop.")
    ] = False,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Join the shards through jax.distributed."),
    ] = None,
    imports: common.Imports = None,
    checkpoint_seconds: common.CheckpointSeconds = 60.0,
    keep_buffer: common.KeepBuffer = False,
    tensorboard: common.TensorBoard = False,
    wandb: common.WandB = None,
) -> None:
    """Train every combination of algorithm, environment, setting and seed in a TOML file."""
    if out is None and not dry_run:
        raise InputError("Give a run folder with --out DIR, or add --dry-run.")
    if coordinator is not None and (shard is None or dry_run):
        raise InputError("--coordinator needs --shard I/N for this process, and no --dry-run.")
    from espjax.store.folder import Folder, Shard
    from espjax.sweeps import hosts

    share = Shard() if shard is None else Shard.parse(shard)
    folder = None if out is None else Folder(out)
    with contextlib.ExitStack() as stack:
        if coordinator is not None:
            stack.enter_context(hosts.joined(coordinator, share))
        from espjax import api  # this starts JAX's backend, so it comes after joining
        from espjax.sweeps.api import SweepFile
        from espjax.sweeps.dry_run import preview

        api.import_modules(imports or ())
        parsed = SweepFile.read(file)
        request = parsed.request()
        common.note_untuned(request.experiments, parsed.variant)
        if dry_run or out is None:
            _print_preview(preview(request, folder, share))
            return
        cache.use_compilation_cache()
        training = common.Training(out, checkpoint_seconds, keep_buffer, tensorboard, wandb)
        options = stack.enter_context(training.options())
        runs = api.run_request(request, out, shard=shard, **options)
    output.print_summary(runs, out, imports or ())


def _print_preview(preview: "Preview") -> None:
    groups, left = preview.groups, sum(group.runs for group in preview.groups)
    rows = [
        [
            *group[:2],
            " ".join(f"{path}={output.brief(value)}" for path, value in group.settings.items()),
            *(f"{count:,}" for count in (group.runs, group.width, group.waves)),
            *map(_size, (group.state_bytes, group.wave_bytes)),
        ]
        for group in groups[: output.MOST_ROWS]
    ]
    header = ["algorithm", "env", "settings", "runs", "vmap", "waves", "state/run", "memory/wave"]
    if rows:
        output.print_table(header, rows)
        print(f"and {len(groups) - len(rows):,} more groups\n" if len(groups) > len(rows) else "")
    peak = max((group.wave_bytes for group in groups), default=0)
    limit = f" of {_size(preview.machine.memory)}" if preview.machine.memory else ""
    print(
        f"{output.counted(preview.runs, 'run')}; {left:,} to train here, in "
        f"{output.counted(len(groups), 'group')} with "
        f"{output.counted(preview.programs, 'compilation')}.\n"
        f"Estimated memory: {_size(peak)}{limit}, on {preview.machine}."
    )


def _size(count: int) -> str:
    power = min(3, max(1, (count.bit_length() - 1) // 10))
    return f"{count / 1024**power:,.1f} {' KMG'[power]}iB"
