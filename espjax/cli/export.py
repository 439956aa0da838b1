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
    if out.exists() and not _is_an_export(out):
        raise InputError(f"--out {out} exists and is not an exported policy; choose another name.")
    cache.use_compilation_cache()
    import jax.export

    from espjax.policies import export as exporting
    from espjax.store import files

    runs = choosing.Source(
        folder, imports or (), opponents=opponents or (), changed_code=changed_code
    ).runs
    run, label = choosing.choose(runs, seed, run_id, step)
    files.write(out, data := exporting.export(run))
    exported = jax.export.deserialize(bytearray(data))
    inputs = jax.tree.unflatten(exported.in_tree, exported.in_avals)[0]
    results = jax.tree.unflatten(exported.out_tree, exported.out_avals)

    def shown(tree: object) -> str:
        return str(jax.tree.map(lambda array: array.str_short(), tree)).replace("'", "")

    print(
        f"{label}\nWrote {out}. With jax and flatbuffers, jax.export.deserialize(bytes).call takes "
        f"{', '.join(map(shown, inputs))} and gives {shown(results)}."
    )


def _is_an_export(path: Path) -> bool:
    """An export has no suffix of its own, so only its contents tell it from the user's files."""
    try:
        data = path.read_bytes() if path.is_file() else b"a folder or a device"
    except OSError:
        return False
    return not data or all(mark in data for mark in (b"espjax_policy", b"ML\xefR"))  # MLIR's own
