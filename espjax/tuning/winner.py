"""The winner of a tuning as a sweep file."""

import os
from typing import Any

from espjax import presets
from espjax.errors import InputError
from espjax.experiment import Experiment, classes
from espjax.store.settings_data import essence
from espjax.store.tuning import BEST
from espjax.sweeps.space import Point
from espjax.training.request import settings_data
from espjax.tuning.study import Study

_HEAD = "# The winner of a tuning. It was not chosen on these seeds.\n"


def sweep_file(study: Study, best: Experiment, point: Point) -> dict[str, str]:
    """The text of each file by its name, the sweep file last. No file can hold Python objects."""
    import tomli_w

    given, data = study.fixed | point, settings_data(best)

    def written(path: str) -> Any:
        if essence(data[path]) is data[path]:
            return "none" if data[path] is None else data[path]
        if not isinstance(given.get(path), str | os.PathLike):  # such as of demonstrations
            raise InputError(f"{path} is an object of your own, which a file cannot hold.")
        return os.fspath(given[path])

    def rebuilt(changes: Point) -> Experiment:
        return presets.preset(best.name, best.env.name, variant=study.variant, changes=changes)

    changes = {path: written(path) for path in ["loop.steps", *given]}
    plain = settings_data(rebuilt(changes))
    changes |= {path: written(path) for path in data if data[path] != plain.get(path)}
    again = rebuilt(changes)
    if settings_data(again) != data or again.made_of != classes(best.agent, best.loop):
        raise InputError("no preset and settings make this experiment.")
    top = {"algorithm": best.name, "env": best.env.name, "variant": study.variant}
    table: dict[str, Any] = {key: value for key, value in top.items() if value is not None}
    table |= {"seeds": study.fresh_seeds, "steps": changes.pop("loop.steps"), "set": {}}
    texts = {}
    for path, value in changes.items():
        if isinstance(value, str) and value.startswith("@"):  # which would name a file
            texts[f"{BEST}.{path}.txt"], value = value, f"@{BEST}.{path}.txt"
        part, _, name = path.partition(".")
        table["set"].setdefault(part, {})[name] = value
    return texts | {f"{BEST}.toml": _HEAD + tomli_w.dumps(table)}
