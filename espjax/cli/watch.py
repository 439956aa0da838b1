"""`espjax watch`."""

from pathlib import Path
from typing import Annotated

import typer

from espjax.cli import cache, choosing, common
from espjax.errors import InputError


def watch(
    folder: common.RunFolder,
    seed: choosing.Seed = None,
    run_id: choosing.RunId = None,
    step: choosing.Snapshot = None,
    episode_number: choosing.EpisodeNumber = 0,
    fps: Annotated[
        float | None, typer.Option(help="Frames a second, 1 to 50. By default it suits the length.")
    ] = None,
    opponents: choosing.Opponents = None,
    imports: common.Imports = None,
    changed_code: choosing.ChangedCode = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.gif", help="By default DIR/run-ID.gif.")
    ] = None,
) -> None:
    """Record a greedy episode of a trained run as a GIF."""
    if out is not None and out.suffix.lower() != ".gif":
        raise InputError(f"--out {out} is not a GIF; end it in .gif.")
    if fps is not None and not 1 <= fps <= 50:
        raise InputError(f"--fps {fps:g} is not a rate that a GIF can keep; give 1 to 50.")
    cache.use_compilation_cache()
    from espjax.explanations.episode import play
    from espjax.figures.frames import gif
    from espjax.store import files

    runs = choosing.Source(
        folder, imports or (), opponents=opponents or (), changed_code=changed_code
    ).runs
    run, label = choosing.choose(runs, seed, run_id, step)
    episode = play(run, number=episode_number)
    print(label, f"A greedy episode: {episode.summary}.", sep="\n", flush=True)
    out = (out or folder / f"run-{run.id}.gif").expanduser()
    files.write(out, gif(run.experiment.env, episode, fps))
    print(f"Wrote {out}.")
