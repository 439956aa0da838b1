"""Reading what a folder stored of an experiment in the terms of today's presets and settings."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from espjax.envs import grid_map
from espjax.envs.grid_world import GridParams
from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.store import format2
from espjax.store.identity import Data, Settings, is_class, same
from espjax.store.plan import Base
from espjax.store.values import to_data
from espjax.training.request import default_settings


def with_former_preset(experiment: Experiment, stored: Base, swept: Collection[str]) -> Experiment:
    """The experiment with the stored values of the settings that, then and now, its preset gave."""
    if experiment.preset is None:
        return experiment
    now, defaults = experiment.settings, default_settings(experiment)
    left = {path: v for path, v in experiment.left_to_preset.items() if path not in swept}
    held = {
        p: stored.settings[p] if p in stored.settings else to_data(defaults.get(p, now[p]))
        for p in left
    }

    def candidates(name: tuple[str, str, str]) -> Iterator[dict[str, Any]]:
        if stored.preset is None:  # only the presets of its time can tell what the user chose
            for table in format2.presets(*name):
                yield {path: table.get(path, untuned) for path, untuned in left.items()}
        elif stored.preset.get("name") == list(name):
            yield {path: held[path] for path in left if path not in stored.preset["changed"]}

    for former in candidates(experiment.preset.name):
        old = {p: v for p, v in former.items() if to_data(v) != to_data(now[p])}
        with contextlib.suppress(InputError):  # they need not suit the user's own changes
            then = experiment.set(old)
            retuned = [path for path in old if then.setting(path) != now[path]]
            if retuned and all(held[path] == to_data(then.setting(path)) for path in retuned):
                gave = tuple((path, then.setting(path), untuned) for path, untuned in left.items())
                return then.replace(preset=experiment.preset._replace(gave=gave))
    return experiment


def completed(stored: Base, asked: Base, experiment: Experiment) -> Base:
    """The stored base, ready to be compared with the asked one.

    A setting that it lacks had its default. Formats 1 and 2 have no fingerprints, so there the code
    at hand is taken on trust, once.
    """
    defaults = default_settings(experiment)

    def then(path: str, now: Any) -> Any:
        if path not in stored.settings and is_class(path):
            return now if stored.preset is None else None
        if path not in stored.settings:
            return to_data(defaults[path]) if path in defaults else now
        return renewed(path, stored.settings[path], [now], experiment)

    settings: Settings = stored.settings | {p: then(p, now) for p, now in asked.settings.items()}
    return asked._replace(
        settings=settings, preset=asked.preset if stored.preset is None else stored.preset
    )


def renewed(path: str, stored: Data, asked: Iterable[Data], experiment: Experiment) -> Data:
    """A stored value as it is written today, if it is among the asked ones.

    Its module or its file may have moved, an object may have gained a fingerprint, and a map may
    have been mended.
    """
    is_map = path == "env.map" and isinstance(experiment.env.params, GridParams)
    for now in asked if isinstance(stored, dict | str) else ():
        if same(stored, now) or (is_map and grid_map.is_mended(str(stored), now)):
            return now
    return stored
