"""Arms: which runs are pooled, which may be compared, and what they are called.

As in a clinical trial, an arm is a group that got the same treatment. Here it is the runs that
differ only in their seeds. Tables call it a setting.
"""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Hashable, Iterable, Mapping

from espjax.analysis import labels
from espjax.store.plan import Settings
from espjax.store.warm_start import WarmStart

NEAR = 0.95  # an evaluation counts for a step if it came after at least this share of that step


def defines_task(path: str) -> bool:
    """Whether returns cannot be compared across the values of this setting.

    Features and shaping belong to the method, because evaluations use the original reward.
    """
    if path in ("env.features", "env.shaping.class"):
        return False
    return path in ("env", "loop.eval_steps") or path.startswith("env.")


@dataclasses.dataclass
class Arm:
    """The runs that differ only in their seeds. Each arm is one row of a summary."""

    method: str  # the user's label, or else the algorithm
    env: str  # the user's label, or else the environment's name
    identity: Settings  # everything that decides the numbers, with digests in place of code
    settings: Settings  # as stored, for display
    swept: set[str] = dataclasses.field(default_factory=set)
    # The settings that distinguish it from the method's other arms on this environment.
    shown: dict[str, str] = dataclasses.field(default_factory=dict)
    task: str = ""  # names its environment, parameters and budget. Only equal tasks are compared
    warm_start: WarmStart = dataclasses.field(default_factory=WarmStart)

    @property
    def earlier_steps(self) -> int:
        """The steps that its warm start is known to have had. They count towards all its steps."""
        return self.warm_start.steps or 0

    @property
    def budget(self) -> int:
        return self.earlier_steps + self.settings["loop.steps"]

    @property
    def label(self) -> str:
        """A name that is unique within the environment."""
        return labels.joined(self.method, self.shown)

    @functools.cached_property
    def key(self) -> str:
        """A unique key. Sorting by it gives one order, however the sources were listed."""
        return _key(self.identity, self.method, self.env)

    @functools.cached_property
    def sweep_key(self) -> str:
        """Equal for the arms that differ only in swept settings."""
        fixed = {path: value for path, value in self.identity.items() if path not in self.swept}
        return _key(fixed, self.method, self.env)

    @functools.cached_property
    def env_key(self) -> str:
        """Equal for the arms on the same environment with the same parameters."""
        return _key({path: value for path, value in self.identity.items() if defines_task(path)})

    def at(self, paths: Iterable[str]) -> Settings:
        return {path: self.settings.get(path) for path in paths}

    def having(self, **more: object) -> "Arm":
        """A separate arm, which differs from this one in something that is not a setting."""
        return dataclasses.replace(
            self, identity=self.identity | more, settings=self.settings | more
        )


def grouped(arms: Mapping[int, Arm], by: Callable[[Arm], Hashable]) -> list[list[int]]:
    """The arms' numbers, in groups for which `by` gives the same value."""
    groups = collections.defaultdict(list)
    for number, arm in arms.items():
        groups[by(arm)].append(number)
    return list(groups.values())


def name_arms(arms: Mapping[int, Arm], scored_at: Mapping[int, int], step: int | None) -> None:
    """Give each arm its label and its task.

    `scored_at` has the last step of each finished arm. `step` replaces every budget, if given.
    """
    arms = dict(sorted(arms.items(), key=lambda item: item[1].key))
    for group in grouped(arms, lambda arm: (arm.env, arm.method)):
        peers = [arms[number] for number in group]
        always = {"loop.steps", "lengthened_from", "source"}.union(*(arm.swept for arm in peers))
        shown = labels.distinct([arm.at(arm.identity) for arm in peers], always)
        for arm, settings in zip(peers, shown, strict=True):
            arm.shown = settings
    for group in grouped(arms, lambda arm: arm.env):
        cold = {arms[number].budget for number in group if not arms[number].earlier_steps}
        budgets = {n: step or _budget(arms[n], scored_at.get(n), cold) for n in group}
        _name_tasks({number: arms[number] for number in group}, budgets)


def _name_tasks(arms: Mapping[int, Arm], budgets: Mapping[int, int]) -> None:
    """Name the tasks of one environment by what distinguishes them."""
    described, tasks = {}, {}
    for number, arm in arms.items():
        budget: Settings = {"loop.steps": budgets[number]}
        if arm.warm_start.steps is None:  # it is comparable only with the same warm start
            budget = {"loop.steps": f"{budgets[number]}+?", "start_from": arm.warm_start.digest}
        tasks[number] = task = arm.env_key, *budget.values()
        described[task] = arm.at(filter(defines_task, arm.identity)) | budget
    names = dict(zip(described, labels.distinct(list(described.values())), strict=True))
    for number, arm in arms.items():
        arm.task = labels.joined(arm.env, names[tasks[number]])


def shared_label(arms: Iterable[Arm]) -> str:
    """One label for several arms of a method, such as `dqn rate=0.1|0.2`."""
    arms, shown = list(arms), {}
    for name in dict.fromkeys(name for arm in arms for name in arm.shown):
        values = list(dict.fromkeys(arm.shown.get(name, "none") for arm in arms))
        shown[name] = labels.brief("|".join(values)) if len(values) > 1 else values[0]
    return labels.joined(arms[0].method, shown)


def _budget(arm: Arm, taken: int | None, cold: Iterable[int]) -> int:
    """The steps asked for, or those really taken if the last iteration fell well short of them."""
    if taken is not None and taken < NEAR * arm.budget:
        return int(taken)
    if not arm.earlier_steps:
        return arm.budget
    # Its earlier training may have stopped a little short too. So it takes the budget of the
    # runs without a warm start, `cold`, if that is near enough.
    longest = arm.budget + arm.earlier_steps * (1 / NEAR - 1)
    return min((budget for budget in cold if arm.budget <= budget <= longest), default=arm.budget)


def _key(identity: Settings, *names: str) -> str:
    """A setting that is None gives the same key as one that is absent."""
    given = {path: value for path, value in identity.items() if value is not None}
    return json.dumps([*names, given], sort_keys=True)
