"""Making a stored experiment comparable with one from today's presets and settings."""

import contextlib
from collections.abc import Collection, Iterable

from espjax.envs import grid_map
from espjax.envs.grid_world import GridParams
from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.store.plan import Base
from espjax.store.settings_data import Data, Settings, same
from espjax.store.values import to_data
from espjax.training.request import default_settings


def with_former_preset(experiment: Experiment, stored: Base, swept: Collection[str]) -> Experiment:
    """The experiment with the stored value of each setting that both left to their preset."""
    if experiment.preset is None or stored.preset.get("name") != list(experiment.preset.name):
        return experiment
    left = {path: v for path, v in experiment.left_to_preset.items() if path not in swept}
    held = {path: to_data(v) for path, v in default_settings(experiment).items()} | stored.settings
    retuned = {
        path: held[path]
        for path in left.keys() & held.keys() - {*stored.preset["changed"]}
        if held[path] != to_data(experiment.setting(path))
    }
    with contextlib.suppress(InputError):  # The stored values need not suit the user's changes.
        if retuned:
            then = experiment.set(retuned)
            gave = tuple((path, then.setting(path), untuned) for path, untuned in left.items())
            return then.replace(preset=experiment.preset._replace(gave=gave))
    return experiment


def completed(stored: Base, asked: Base, experiment: Experiment) -> Base:
    """The stored base, ready to be compared with the asked one.

    A setting that it lacks had its default.
    """
    defaults = default_settings(experiment)

    def then(path: str, now: Data) -> Data:
        if path not in stored.settings:
            return to_data(defaults[path]) if path in defaults else now
        return renewed(path, stored.settings[path], [now], experiment)

    settings: Settings = stored.settings | {p: then(p, now) for p, now in asked.settings.items()}
    return asked._replace(settings=settings, preset=stored.preset)


def renewed(path: str, stored: Data, asked: Iterable[Data], experiment: Experiment) -> Data:
    """A stored value as it is written today, if it is among the asked ones.

    Its module or its file may have moved, and a map may have been mended.
    """
    is_map = path == "env.map" and isinstance(experiment.env.params, GridParams)
    for now in asked if isinstance(stored, dict | str) else ():
        if same(stored, now) or (is_map and grid_map.is_mended(str(stored), now)):
            return stored | now if isinstance(stored, dict) else now
    return stored
