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

    Every trial has a short run, and the best go on to longer ones, in rungs. Each rung starts
    afresh, as a paused long run would be judged before its exploration and step size had fallen.
    A rung that would drop no trial, or a default one that is too short to train, is left out.
    Ties go to the other objective, then to the place in the rung before, then to the earlier
    draw. If every trial of a rung has a seed that diverged, the tuning stops with a message.

    Args:
        experiment: What to tune. One with objects of your own gets no `best.toml`.
        ranges: Like `{"agent.learning_rate": {"low": 1e-5, "high": 0.1, "log": True},
            "agent.discount": [0.9, 0.99]}`. A range includes both ends, and gives whole numbers
            for a setting that takes them. With no more combinations than `trials`, each is tried.
            `loop.steps` cannot be tuned.
        seeds: Those of every trial: a count, or the seeds. The fresh ones follow the highest.
        steps: The budget of the last rung and of the winner.
        out: A folder, in which the same call resumes. It stores the draws, so another version of
            Optuna changes nothing. A shard that has done its share takes over any that no live
            process holds.
        **options: Those of a tuning file, such as `trials`, `objective`, `keep` (which rounds up
            and keeps at least two) and `sampler` (`"tpe"` draws the first rung in three rounds),
            and those of `train`. A callback's rows name their `stage`, and `keep_buffer` applies
            to the winner's rerun alone.

    Returns:
        The winning `experiment` and `settings`, its `runs` on fresh seeds, and a table of `trials`.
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
