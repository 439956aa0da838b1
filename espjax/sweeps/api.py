"""Sweeps, as a user calls them."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from espjax import api, settings
from espjax.errors import InputError, unknown
from espjax.experiment import Experiment
from espjax.runs import Runs
from espjax.sweeps.space import Point, Space
from espjax.training.request import Request, check_size, seed_list


class Subject(NamedTuple):
    """An algorithm on an environment, before the sweep's settings are applied."""

    example: Experiment  # it tells which settings there are, and may be unchecked
    build: Callable[[Point], Experiment]


def sweep(
    experiment: Experiment | Sequence[Experiment],
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    steps: int | None = None,
    out: api.Location | None = None,
    *,
    sample: Mapping[str, Any] | None = None,
    shard: str | None = None,
    **options: Any,
) -> Runs:
    """Train every combination of the grid's values, the sample's draws and the seeds.

    Args:
        experiment: One, or a list. Of several, each takes the swept settings that it has.
        grid: The values of each swept setting, like `{"agent.discount": [0.9, 0.99]}`.
        seeds: A count, which starts from 0, or the seeds themselves.
        steps: Environment steps for each run, in place of `loop.steps`.
        out: A folder to store the runs in. The same call then resumes them.
        sample: Settings to draw at random, like
            `{"count": 20, "agent.learning_rate": {"log_uniform": [1e-5, 1e-2]}}`.
        shard: `"I/N"` trains one of N shares of the runs, into the same `out`.
        **options: As for `train`.

    Returns:
        The runs, with the seeds of each setting next to each other.
    """
    listed: Any = experiment if isinstance(experiment, list | tuple) else [experiment]
    examples = [api.prepared(each, None) for each in listed]
    fixed = {} if steps is None else {"loop.steps": steps}
    subjects = [Subject(example, example.set) for example in examples]
    request = make_request(subjects, fixed, Space.read(grid, sample), seed_list(seeds))
    return api.run_request(request, out, shard=shard, **options)


def make_request(
    subjects: Sequence[Subject], fixed: Point, space: Space, seeds: Sequence[int]
) -> Request:
    """Apply each setting to the subjects that have it. One that none of them has is refused."""
    known = check_known([subject.example for subject in subjects], fixed, space.paths)
    spaces = [space.only(own) for own in known]
    check_size(sum(own.size for own in spaces), len(seeds))
    experiments, changes = [], []
    for index, (example, build) in enumerate(subjects):
        points = spaces[index].points(functools.partial(is_whole, example))
        # With the first point, as the fixed settings alone need not suit each other.
        first = {path: value for path, value in fixed.items() if path in known[index]} | points[0]
        try:
            experiments.append(build(first))
        except InputError as error:
            raise InputError(f"{example.name} on {example.env.name}: {error}") from error
        changes += [(index, point) for point in points]
    return Request(experiments, changes, seeds)


def check_known(
    examples: Sequence[Experiment], fixed: Point, swept: Collection[str]
) -> list[set[str]]:
    """The settings that each example takes. A path that none takes is refused."""
    known = _known_settings(examples)
    for path in [*fixed, *swept]:
        if not any(path in own for own in known):
            raise _unknown_setting(path, set().union(*known))
        if path in fixed and path in swept:
            raise InputError(f"{path} is both set and swept; keep one of the two.")
    return known


def _known_settings(experiments: Sequence[Experiment]) -> list[set[str]]:
    if not experiments:
        raise InputError("There is nothing to sweep; give at least one experiment.")
    names = [f"{each.name} on {each.env.name}" for each in experiments]
    for name in (name for index, name in enumerate(names) if name in names[:index]):
        raise InputError(f"{name} is listed twice; keep one, and sweep what differs.")
    # Beside an agent that learns from features, one that ignores them trains only once.
    mixed = any(each.agent.uses_features for each in experiments)
    return [
        set(each.settings) - ({"env.features"} if mixed and not each.agent.uses_features else set())
        for each in experiments
    ]


def _unknown_setting(path: str, known: set[str]) -> InputError:
    if path in ("algorithm", "env", "variant", "seeds", "steps", "trials"):
        return InputError(f"{path} is not a setting; in a file it goes above the first [table].")
    return unknown("setting", path, known)


def is_whole(experiment: Experiment, path: str) -> bool:
    part, _, name = path.partition(".")
    holder = experiment.env.params if part == "env" else getattr(experiment, part)
    rule = settings.rule_of(holder, name)
    return rule is not None and rule.kind in (int, tuple)
