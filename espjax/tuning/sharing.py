"""Finishing a stage together with whichever other shards are alive."""

import contextlib
import time
from collections.abc import Sequence

from espjax.store.folder import Busy, Folder, Shard
from espjax.store.waves import WaveRecord
from espjax.training.execution import execute
from espjax.training.machine import Machine
from espjax.training.request import Request
from espjax.training.schedule import Schedule
from espjax.training.trainer import Options

_POLL_SECONDS = 1.0


def finish(
    request: Request, folder: Folder | None, options: Options, shard: Shard
) -> tuple[Schedule, Sequence[WaveRecord]]:
    """Train this shard's share, then each that nobody holds, until the request is done.

    So it waits only for a live process, and never for a task that is queued or was pre-empted.
    """
    if folder is None:
        return execute(request, None, options, shard)
    machine, looks = Machine.local(), 0
    while (schedule := Schedule(request, folder, machine, shard)).unfinished:
        left = {Shard.parse(wave.shard) for wave in schedule.unfinished}
        if free := left - set(folder.running_shards()):
            nearest = min(free, key=lambda other: (other.number - shard.number) % shard.total)
            with contextlib.suppress(Busy):  # another was quicker
                execute(request, folder, options, nearest)
                continue
        looks += 1  # each reads the folder, so a long wait spaces them out
        time.sleep(_POLL_SECONDS * min(10, 1 + looks // 10))
    folder.merge_curves()  # a kill may have come just before the last merge
    return schedule, folder.waves()
