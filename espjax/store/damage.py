"""Noticing that a file of a run folder is missing, cut short or from another folder.

Every command gets a folder's waves through `sound_waves`, so all of them name the same damage.
Checkpoints are checked when they are read, as training can do without them.
"""

import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from espjax.errors import StoreError
from espjax.store.plan import Plan
from espjax.store.upgrade.waves import wave_folder
from espjax.store.waves import WaveFolder, damaged

_MOST_NAMED = 3


def sound_waves(paths: Sequence[Path], plan: Plan, merged: Path, text: bytes) -> list[WaveFolder]:
    """The waves that have begun in these folders, or else a `StoreError` with what is wrong.

    Args:
        paths: the waves' folders.
        plan: read after they were listed, so that it holds their runs.
        merged: the folder's curves.csv.
        text: what that held before they were listed.
    """
    waves, faults, taken = [], [], set[int]()
    for path in paths:
        try:
            if wave := WaveFolder.open(path, wave_folder):
                wave.check(plan)
                if not taken.isdisjoint(wave.runs):
                    raise damaged(path, f"{path} has runs that another wave has too")
                taken.update(wave.runs)
                waves.append(wave)
        except StoreError as error:
            faults.append(str(error))
    if faults := faults or list(_lost_rows(waves, plan, merged, text)):
        more = len(faults) - _MOST_NAMED
        raise StoreError("\n".join(faults[:_MOST_NAMED] + [f"And {more:,} more."] * (more > 0)))
    return waves


def _lost_rows(waves: Sequence[WaveFolder], plan: Plan, merged: Path, text: bytes) -> Iterator[str]:
    """Notice lost waves: the merged curves then have rows that no wave has."""
    unfinished = [wave for wave in waves if not wave.finished(plan)]
    absent = set(plan.ids).difference(*(wave.runs for wave in waves))
    if not (unfinished or absent):
        return
    try:
        rows = pd.read_csv(io.BytesIO(text), usecols=["run", "step"], dtype=int)
    except (ValueError, OverflowError):
        return  # An unreadable file proves nothing, and the next training writes it anew.
    reached = rows.groupby("run")["step"].max().to_dict()
    homes = {run: wave.runs[0] for wave in plan.waves for run in wave.runs}
    missing = sorted({homes.get(run, run) for run in absent & reached.keys()})
    cut = (w for w in unfinished if reached.get(w.runs[0], -1) > w.last_step())
    for path in itertools.chain(
        (WaveFolder.place(merged.parent, first) for first in missing),
        (wave.path / "curves.csv" for wave in cut),
    ):
        state = "cut short" if path.is_file() else "missing"
        yield (
            f"{merged.parent} is damaged: {path} is {state}, "
            f"and {merged} may have the last copy of its curves. Restore it from a copy; or move "
            f"{merged} away, and repeat the training command to make both again."
        )
