"""Drawing trials with Optuna's samplers."""

import itertools
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from espjax.store.tuning import Draw
from espjax.sweeps.space import Distribution, Point, rounded
from espjax.tuning.search import Search

_PATIENCE = 20  # proposals for each trial that is wanted: in a finite space they repeat


def point(ranges: Mapping[str, Distribution], draw: Draw) -> Point:
    """The settings that a draw stands for."""
    return {
        path: drawn.values[int(draw[path])] if drawn.kind == "choice" else draw[path]
        for path, drawn in ranges.items()
    }


def whole_grid(search: Search, whole: Collection[str]) -> list[Draw]:
    """Every combination, if there are trials enough for all; else nothing."""
    axes = {}
    for path, drawn in search.ranges.items():
        if drawn.kind == "choice":
            axes[path] = range(len(drawn.values))
        elif path in whole:
            axes[path] = range(int(drawn.values[0]), int(drawn.values[1]) + 1)
        else:
            return []
    if math.prod(map(len, axes.values())) > search.trials:
        return []
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def proposals(search: Search, whole: Collection[str], ranked: Sequence[Draw]) -> Iterator[Draw]:
    """Draws near the first of `ranked`, if there are any, and then draws that fill the space."""
    import optuna

    space = {path: _optuna(search.ranges[path], path in whole) for path in sorted(search.ranges)}

    def ask(study: optuna.Study) -> Draw:
        drawn = study.ask(space).params.items()
        return {
            path: rounded(value, *search.ranges[path].values) if type(value) is not int else value
            for path, value in drawn
        }

    if ranked:
        seed = search.sampler_seed + len(ranked)
        study = _study(optuna.samplers.TPESampler, n_startup_trials=1, seed=seed)
        # TPE reads only the order of its values, and places have the ties and failures in order.
        study.add_trials(
            optuna.create_trial(params=dict(draw), distributions=space, value=place)
            for place, draw in enumerate(ranked)
        )
        yield from (ask(study) for _ in range(search.trials))
    study = _study(optuna.samplers.QMCSampler, scramble=True, seed=search.sampler_seed)
    for number in range(_PATIENCE * search.trials):
        yield ask(study)
        if not number:  # the sampler takes its space from the first trial that has ended
            study.tell(number, state=optuna.trial.TrialState.PRUNED)


def _optuna(drawn: Distribution, whole: bool) -> Any:
    from optuna import distributions

    if drawn.kind == "choice":  # by index, as Optuna takes neither lists nor objects
        return distributions.CategoricalDistribution(range(len(drawn.values)))
    (low, high), log = drawn.values, drawn.kind == "log_uniform"
    if whole:
        return distributions.IntDistribution(int(low), int(high), log=log)
    return distributions.FloatDistribution(low, high, log=log)


def _study(sampler: Any, **options: Any) -> Any:
    """A study in memory, made without a word on the terminal."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            return optuna.create_study(sampler=sampler(**options), direction="minimize")
    finally:
        optuna.logging.set_verbosity(verbosity)
