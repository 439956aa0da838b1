"""The ranges and options of a tuning, and drawing trials from them with Optuna's samplers."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from espjax.analysis.arms import defines_task
from espjax.errors import InputError, unknown
from espjax.settings import Rule
from espjax.store.plan import Settings
from espjax.store.tuning import Draw
from espjax.store.values import to_data
from espjax.sweeps.space import Distribution, Point, distinct_values, paths, rounded
from espjax.training.request import MOST_RUNS
from espjax.tuning.ranking import OBJECTIVES

RUNGS = (1 / 9, 1 / 3, 1.0)
_TPE_ROUNDS = 3
_PROPOSALS_PER_TRIAL = 20  # in a finite space, many proposals are repeats
_NOT_TUNABLE = ("loop.evaluations", "loop.eval_episodes", "loop.start_from")
_FORMS = "{ low = 1e-5, high = 1e-2, log = true }, or a list of choices, such as [0.9, 0.99]"
_RULES = {
    "trials": Rule(int, low=1, high=10_000),
    "objective": Rule(str, choices=OBJECTIVES),
    "sampler": Rule(str, choices=("sobol", "tpe")),
    "sampler_seed": Rule(int, low=0),
    "keep": Rule(float, above=0, high=0.5),
    "fresh_seeds": Rule(int, low=1, high=MOST_RUNS, optional=True),
}
OPTIONS = (*_RULES, "rungs")


@dataclasses.dataclass(frozen=True)
class Search:
    """What to search, and how. docs/tuning.md describes the options."""

    ranges: dict[str, Distribution]
    trials: int = 27
    objective: str = "final"
    sampler: str = "sobol"
    sampler_seed: int = 0
    keep: float = 0.25  # the share of a rung's trials that go on to the next
    fresh_seeds: int | None = None
    rungs: list[float] | None = None  # shares of the steps. By default, those of `RUNGS` that fit

    @classmethod
    def read(cls, table: Any, options: Mapping[str, Any]) -> "Search":
        checked = {
            name: _rungs(value) if name == "rungs" else _RULES[name].read(name, value)
            for name, value in options.items()
        }
        return cls(_ranges(table), **checked)  # type: ignore[arg-type]

    def survivors(self, trials: int) -> int:
        """How many trials go on. Two at least, so that the last choice is made at full budget."""
        return min(trials, max(2, math.ceil(round(trials * self.keep, 6))))

    def rounds(self, integers: Collection[str]) -> list[int]:
        """How many trials there are after each round of drawing. Only TPE takes several."""
        count = _TPE_ROUNDS if self.sampler == "tpe" and not _full_grid(self, integers) else 1
        return [math.ceil(self.trials * done / count) for done in range(1, count + 1)]

    def point(self, draw: Draw) -> Point:
        """The settings that a draw stands for."""
        return {
            path: drawn.values[int(draw[path])] if drawn.kind == "choice" else draw[path]
            for path, drawn in self.ranges.items()
        }

    def as_data(self) -> Settings:
        ranges = {
            f"tune.{path}": {drawn.kind: [*map(to_data, drawn.values)]}
            for path, drawn in self.ranges.items()
        }
        return {name: getattr(self, name) for name in OPTIONS} | ranges


def _ranges(table: Any) -> dict[str, Distribution]:
    given: dict[str, dict[str, Any]] = {}
    for key, value in paths("tune", table).items():
        if key in (*OPTIONS, "algorithm", "env", "variant", "seeds", "steps"):
            raise InputError(f"{key} is not a setting; in a file it goes above the first [table].")
        words = key.split(".")
        length = 2 if words[0] in ("agent", "loop", "env") else 1  # of the setting's own path
        given.setdefault(".".join(words[:length]), {})[".".join(words[length:])] = value
    if not given:
        raise InputError(f"There is nothing to tune; give a setting a range, as {_FORMS}.")
    for path in given:
        if path == "loop.steps":
            raise InputError(f"{path} cannot be tuned, as the rungs are shares of it; set steps.")
        if defines_task(path) or path in _NOT_TUNABLE:
            raise InputError(
                f"{path} cannot be tuned: it changes the task, the budget or how they are scored, "
                "so the trials could not be compared. Set it, and tune once for each value."
            )
    return {path: _range(path, fields) for path, fields in given.items()}


def _range(path: str, fields: dict[str, Any]) -> Distribution:
    if list(fields) == [""]:
        return Distribution("choice", distinct_values(path, fields[""]))
    for field in sorted(fields.keys() - {"low", "high", "log"}):
        problem = unknown(f"key in the range of {path}:", field, ("low", "high", "log"))
        raise InputError(f"{problem} A range is {_FORMS}.")
    for end in (end for end in ("low", "high") if end not in fields):
        raise InputError(f"The range of {path} has no {end}. A range is {_FORMS}.")
    low, high = (Rule(float).read(f"{path}.{end}", fields[end]) for end in ("low", "high"))
    log = Rule(bool).read(f"{path}.log", fields.get("log", False))
    if low >= high:
        raise InputError(f"The range of {path} has low = {low:g}, not below high = {high:g}.")
    if log and low <= 0:
        raise InputError(f"The range of {path} has log = true, so low = {low:g} must be above 0.")
    return Distribution("log_uniform" if log else "uniform", [low, high])


def _rungs(given: Any) -> list[float] | None:
    if given is None:
        return None
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    shares = [Rule(float, above=0, high=1).read("rungs", share) for share in listed]
    if shares[-1:] != [1] or any(a >= b for a, b in itertools.pairwise(shares)):
        raise InputError(
            f"rungs = {given!r} is not a list of rising shares of the steps that ends in 1, such "
            "as [0.25, 1]."
        )
    return shares


def _full_grid(search: Search, integers: Collection[str]) -> list[Draw]:
    """Every combination if there are enough trials for all, and otherwise an empty list."""
    axes = {}
    for path, drawn in search.ranges.items():
        if drawn.kind == "choice":
            axes[path] = range(len(drawn.values))
        elif path in integers:
            axes[path] = range(int(drawn.values[0]), int(drawn.values[1]) + 1)
        else:
            return []
    if math.prod(map(len, axes.values())) > search.trials:
        return []
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def proposals(
    search: Search, integers: Collection[str], earlier: Sequence[tuple[Draw, int]] = ()
) -> Iterator[Draw]:
    """Draws to try, some of which repeat. `earlier` has the trials so far, each with its place.

    TPE's draws come first, if it is the sampler and has something to learn from.
    """
    if grid := _full_grid(search, integers):
        yield from grid
        return
    import optuna

    space = {
        path: _optuna_distribution(search.ranges[path], path in integers)
        for path in sorted(search.ranges)
    }

    def ask(study: optuna.Study) -> Draw:
        drawn = study.ask(space).params.items()
        return {
            path: rounded(value, *search.ranges[path].values) if type(value) is not int else value
            for path, value in drawn
        }

    if search.sampler == "tpe" and len({place for _, place in earlier}) > 1:
        seed = search.sampler_seed + len(earlier)
        study = _study(optuna.samplers.TPESampler, n_startup_trials=1, seed=seed)
        # TPE uses only the order of the values, so a place serves as well as a return. It gives
        # older trials less weight, so they must be added in the order in which they were drawn.
        study.add_trials(
            optuna.create_trial(params=dict(draw), distributions=space, value=place)
            for draw, place in earlier
        )
        yield from (ask(study) for _ in range(search.trials))
    study = _study(optuna.samplers.QMCSampler, scramble=True, seed=search.sampler_seed)
    for number in range(_PROPOSALS_PER_TRIAL * search.trials):
        yield ask(study)
        if not number:  # the sampler takes its space from the first trial that has ended
            study.tell(number, state=optuna.trial.TrialState.PRUNED)


def _optuna_distribution(drawn: Distribution, integer: bool) -> Any:
    from optuna import distributions

    if drawn.kind == "choice":  # by index, as Optuna takes neither lists nor objects
        return distributions.CategoricalDistribution(range(len(drawn.values)))
    (low, high), log = drawn.values, drawn.kind == "log_uniform"
    if integer:
        return distributions.IntDistribution(int(low), int(high), log=log)
    return distributions.FloatDistribution(low, high, log=log)


def _study(sampler: Any, **options: Any) -> Any:
    """An Optuna study in memory, created without its log message and warning."""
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
