"""Tuning, as a user calls it."""

from collections.abc import Iterable, Mapping
from typing import Any

from espjax import api
from espjax.experiment import Experiment
from espjax.store.tuning import TuningFolder
from espjax.sweeps.api import Subject
from espjax.training.request import seed_list
from espjax.training.trainer import Options
from espjax.tuning import halving
from espjax.tuning.search import OPTIONS, Search
from espjax.tuning.study import Study


def tune(
    experiment: Experiment,
    ranges: Mapping[str, Any],
    seeds: int | Iterable[int] = 1,
    steps: int | None = None,
    out: api.Location | None = None,
    **options: Any,
) -> halving.Tuned:
    """Find the best settings by successive halving, and train them again on fresh seeds.

    `ranges` is like `{"agent.learning_rate": {"low": 1e-5, "high": 0.1, "log": True},
    "agent.discount": [0.9, 0.99]}`. `options` are those of a tuning file, such as `trials` and
    `objective`, and those of `train`.
    """
    search = Search.read(ranges, {name: options.pop(name) for name in OPTIONS if name in options})
    example, fixed = api.prepared(experiment, None), {} if steps is None else {"loop.steps": steps}
    study = Study(Subject(example, example.set), fixed, search, seed_list(seeds))
    return run_study(study, out, **options)


def run_study(
    study: Study, out: api.Location | None = None, *, shard: str | None = None, **options: Any
) -> halving.Tuned:
    folder = None if out is None else TuningFolder(out)
    return halving.run(study, folder, Options(**options), api.shard_of(out, shard))
