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
        tasks = {n: (arms[n].env_key, step or _budget(arms[n], scored_at.get(n))) for n in group}
        examples = {task: arms[number] for number, task in tasks.items()}
        described = [
            arm.at(filter(defines_task, arm.identity)) | {"loop.steps": budget}
            for (_, budget), arm in examples.items()
        ]
        names = dict(zip(examples, labels.distinct(described), strict=True))
        for number, task in tasks.items():
            arms[number].task = labels.joined(arms[number].env, names[task])


def shared_label(arms: Iterable[Arm]) -> str:
    """One label for several arms of a method, such as `dqn rate=0.1|0.2`."""
    arms, shown = list(arms), {}
    for name in dict.fromkeys(name for arm in arms for name in arm.shown):
        values = list(dict.fromkeys(arm.shown.get(name, "none") for arm in arms))
        shown[name] = labels.brief("|".join(values)) if len(values) > 1 else values[0]
    return labels.joined(arms[0].method, shown)


def _budget(arm: Arm, taken: int | None) -> int:
    """`loop.steps`, or the steps really taken if the last whole iteration fell well short of it."""
    asked = arm.settings["loop.steps"]
    return asked if taken is None or taken >= NEAR * asked else int(taken)


def _key(identity: Settings, *names: str) -> str:
    """A setting that is None gives the same key as one that is absent."""
    given = {path: value for path, value in identity.items() if value is not None}
    return json.dumps([*names, given], sort_keys=True)
