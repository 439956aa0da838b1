"""`espjax export`."""

from pathlib import Path
from typing import Annotated

import typer

from espjax.cli import cache, choosing, common
from espjax.errors import InputError


def export(
    folder: common.RunFolder,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the policy.")],
    seed: choosing.Seed = None,
    run_id: choosing.RunId = None,
    step: choosing.Snapshot = None,
    opponents: choosing.Opponents = None,
    imports: common.Imports = None,
    changed_code: choosing.ChangedCode = False,
) -> None:
    """Write a run's greedy policy with jax.export, so that it runs without espjax."""
    out = out.expanduser()
    cache.use_compilation_cache()
    from espjax.policies import export as exporting
    from espjax.store import files

    if out.exists() and not exporting.is_export(out):
        raise InputError(f"--out {out} exists and is not an exported policy; choose another name.")
    runs = choosing.Source(
        folder, imports or (), opponents=opponents or (), changed_code=changed_code
    ).runs
    run, label = choosing.choose(runs, seed, run_id, step)
    files.write(out, data := exporting.export(run))
    print(
        f"{label}\nWrote {out}. With jax and flatbuffers, jax.export.deserialize(bytes).call "
        f"{exporting.signature(data)}."
    )
