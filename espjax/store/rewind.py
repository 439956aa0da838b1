"""Taking a wave back to where it last finished, when its budget changes. Nothing is deleted."""

import itertools
import re
from pathlib import Path

from espjax.store import files
from espjax.store.folder import Folder
from espjax.store.waves import WaveFolder

_OF_A_STEP = re.compile(r"(?:checkpoint|policy)-(\d+)(?:\.npz)?")


def set_aside(folder: Folder, wave: WaveFolder, budget: int) -> None:
    """Move away the files that the wave wrote towards a budget that it will not finish."""
    with files.writing(wave.path):
        if wave.last_step() > wave.had() or not wave.had():
            # Its extra rows would look like damage.
            (folder.path / "curves.csv").unlink(missing_ok=True)
        if not (had := wave.had()):
            names = (wave.path.with_suffix(f".aside-{count}") for count in itertools.count())
            wave.path.rename(next(name for name in names if not name.exists()))
            return
        # Cut the curves first. A checkpoint holds them too, so a kill in between loses nothing.
        curves = wave.curves()
        wave.save_curves(curves[curves["step"] <= had])
        for path in list(wave.path.iterdir()):
            if (found := _OF_A_STEP.fullmatch(path.name)) and int(found[1]) > had:
                _aside(wave, budget).mkdir(exist_ok=True)
                path.replace(_aside(wave, budget) / path.name)


def bring_back(wave: WaveFolder, budget: int) -> None:
    """Undo `set_aside`, for a wave that has this budget again."""
    if (aside := _aside(wave, budget)).is_dir():
        with files.writing(wave.path):
            for path in list(aside.iterdir()):
                path.replace(wave.path / path.name)
            aside.rmdir()


def _aside(wave: WaveFolder, budget: int) -> Path:
    return wave.path / f"aside-{wave.had()}-to-{budget}"
