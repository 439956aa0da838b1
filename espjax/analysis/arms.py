"""Which runs are pooled, which may be compared, and what they are called."""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Hashable, Iterable, Mapping

from espjax.analysis import labels
from espjax.store.plan import Settings

NEAR = 0.95  # an evaluation stands for a later step if it has had this share of it
# Evaluations pay the environment's own reward, so these belong to the method, not to the task.
_OF_THE_METHOD = ("env.features", "env.shaping.class")
_OF_THE_TASK = ("env", "loop.eval_steps")  # beside the other env.* settings


@dataclasses.dataclass
class Arm:
    """Runs that differ by their seeds alone: a row of a summary."""

    method: str  # the user's label, or else the algorithm. Its arms on a task compete to be best
    env: str  # the user's label, or else the name
    identity: Settings  # all that decides the numbers, with digests in place of code
    settings: Settings  # the same as it was stored, to be shown
    swept: set[str] = dataclasses.field(default_factory=set)
    shown: dict[str, str] = dataclasses.field(default_factory=dict)  # what tells it from its peers
    task: str = ""  # the same for arms with one `world` and one budget

    @property
    def label(self) -> str:
        """Unique within the environment."""
        return labels.joined(self.method, self.shown)

    @functools.cached_property
    def key(self) -> str:
        """Unique. It puts arms in an order that the order of arguments cannot change."""
        return _key(self.identity, self.method, self.env)

    @functools.cached_property
    def sweep(self) -> str:
        """The same for the arms that differ in swept settings alone."""
        fixed = {path: value for path, value in self.identity.items() if path not in self.swept}
        return _key(fixed, self.method, self.env)

    @functools.cached_property
    def world(self) -> str:
        """The same for the arms on one environment with the same parameters."""
        return _key({path: self.identity[path] for path in self.terms})

    @functools.cached_property
    def terms(self) -> list[str]:
        """The paths that a fair comparison holds equal, beside the budget."""
        own = (path for path in self.identity if path in _OF_THE_TASK or path.startswith("env."))
        return [path for path in own if path not in _OF_THE_METHOD]

    def at(self, paths: Iterable[str]) -> Settings:
        return {path: self.settings.get(path) for path in paths}

    def having(self, **more: object) -> "Arm":
        """An arm that something other than a setting tells from this one."""
        return dataclasses.replace(
            self, identity=self.identity | more, settings=self.settings | more
        )


def grouped(arms: Mapping[int, Arm], by: Callable[[Arm], Hashable]) -> list[list[int]]:
    """The numbers of the arms that agree in something."""
    groups = collections.defaultdict(list)
    for number, arm in arms.items():
        groups[by(arm)].append(number)
    return list(groups.values())


def name_arms(arms: Mapping[int, Arm], scored_at: Mapping[int, int], step: int | None) -> None:
    """Give each arm its label and task. `scored_at` has the steps that finished arms really had."""
    arms = dict(sorted(arms.items(), key=lambda item: item[1].key))
    for group in grouped(arms, lambda arm: (arm.env, arm.method)):
        peers = [arms[number] for number in group]
        swept = {"loop.steps", "lengthened_from", "source"}.union(*(arm.swept for arm in peers))
        shown = labels.distinct([arm.at(arm.identity) for arm in peers], swept)
        for arm, own in zip(peers, shown, strict=True):
            arm.shown = own
    for group in grouped(arms, lambda arm: arm.env):
        tasks = {n: (arms[n].world, step or _budget(arms[n], scored_at.get(n))) for n in group}
        terms = {
            task: arms[number].at(arms[number].terms) | {"loop.steps": task[1]}
            for number, task in tasks.items()
        }
        names = dict(zip(terms, labels.distinct([*terms.values()]), strict=True))
        for number, task in tasks.items():
            arms[number].task = labels.joined(arms[number].env, names[task])


def shared_label(arms: Iterable[Arm]) -> str:
    """One label for several arms of a method, with all of their values."""
    arms = list(arms)
    names = dict.fromkeys(name for arm in arms for name in arm.shown)
    values = {n: dict.fromkeys(arm.shown.get(n, "none") for arm in arms) for n in names}
    shown = {
        name: labels.brief("|".join(own)) if len(own) > 1 else next(iter(own))
        for name, own in values.items()
    }
    return labels.joined(arms[0].method, shown)


def _budget(arm: Arm, had: int | None) -> int:
    """A run stops at its last whole iteration, which may be well short of `loop.steps`."""
    asked = arm.settings["loop.steps"]
    return asked if had is None or had >= NEAR * asked else int(had)


def _key(identity: Settings, *names: str) -> str:
    """A setting that is None counts as one that is absent."""
    given = {path: value for path, value in identity.items() if value is not None}
    return json.dumps([*names, given], sort_keys=True)
