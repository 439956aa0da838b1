"""An experiment is one immutable pytree. A run is a pure function of it and a seed."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import flax.struct

from espjax import settings
from espjax.agents import Agent
from espjax.envs import Env
from espjax.errors import unknown
from espjax.loops import Loop


def classes(agent: Agent, loop: Loop) -> tuple[type, ...]:
    """What tells one algorithm from another, apart from settings."""
    return type(agent), type(loop), type(loop.goals.self_play)


class Preset(NamedTuple):
    """Where an experiment came from, so that its folder outlasts a retuning."""

    name: tuple[str, str, str]  # the algorithm, the environment and the variant
    gave: tuple[tuple[str, Any, Any], ...]  # each path, its value, and its value before tuning
    changed: frozenset[str] = frozenset()  # the paths that the user has set since

    def without(self, paths: Collection[str]) -> "Preset":
        return Preset(self.name, self.gave, self.changed.union(paths))


class Experiment(flax.struct.PyTreeNode):
    """An agent, a loop and an environment. `espjax.preset` makes one with tuned settings."""

    agent: Agent  # what learns
    loop: Loop  # when it acts, and when it updates
    env: Env  # the task
    algorithm: str = flax.struct.field(pytree_node=False, default="")  # a preset's name
    # The classes that `algorithm` stands for, if it is a preset's name.
    made_of: tuple[type, ...] = flax.struct.field(pytree_node=False, default=())
    # Where it came from, if from a preset.
    preset: Preset | None = flax.struct.field(pytree_node=False, default=None, repr=False)

    @property
    def name(self) -> str:
        """The algorithm's name in results. A preset loses its own when a class is swapped."""
        intact = self.made_of in ((), classes(self.agent, self.loop))
        return self.algorithm if self.algorithm and intact else type(self.agent).__name__

    @property
    def has_memory(self) -> bool:
        """Whether the agent remembers anything of its episode."""
        return type(self.agent).initial_carry is not Agent.initial_carry

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting by its path, such as `agent.discount`."""
        parts = {
            "agent": settings.values(self.agent),
            "loop": settings.values(self.loop),
            "env": self.env.settings,
        }
        return {f"{part}.{k}": v for part, named in parts.items() for k, v in named.items()}

    @property
    def left_to_preset(self) -> dict[str, Any]:
        """The paths that have their preset's values, each with its value before tuning."""
        now, (_, gave, changed) = self.settings, self.preset or ((), (), ())
        return {
            path: untuned
            for path, value, untuned in gave
            # The value too, as `replace` changes a setting without a word.
            if path not in changed and type(now.get(path)) is type(value) and now.get(path) == value
        }

    def setting(self, path: str) -> Any:
        """The value of one setting.

        Args:
            path: such as `loop.steps`.
        """
        part, _, name = path.partition(".")
        holder = getattr(self, part)
        if part != "env" and name in vars(holder):  # a large sweep asks this of every experiment
            return vars(holder)[name]
        return (self.env.settings if part == "env" else settings.values(holder))[name]

    def set(self, changes: Mapping[str, Any]) -> "Experiment":
        """A new experiment with these settings changed.

        Args:
            changes: values by path, such as `{"agent.discount": 0.9, "env.gravity": 5}`.

        Raises:
            InputError: A path or a value is not valid, or the settings do not suit each other.
        """
        parts: dict[str, dict[str, Any]] = {"agent": {}, "loop": {}, "env": {}}
        for path, value in changes.items():
            part, _, name = str(path).partition(".")
            holder = self.env.params if part == "env" else getattr(self, part, None)
            if part not in parts or not (settings.rule_of(holder, name) or path in self.settings):
                raise unknown("setting", path, self.settings)
            parts[part][name] = value
        changed = self.replace(
            agent=settings.replace(self.agent, "agent", parts["agent"]),
            loop=settings.replace(self.loop, "loop", parts["loop"]),
            env=self.env.set(parts["env"]) if parts["env"] else self.env,
            preset=self.preset and self.preset.without(changes),
        )
        changed.agent.check(changed.env.spec)
        changed.loop.check(changed.agent, changed.env)
        return changed

    def checked(self, changes: Mapping[str, Any] | None = None) -> "Experiment":
        """As `set`, after the checks that building an experiment by hand skips.

        Args:
            changes: values by path, if any.
        """
        agent, loop = settings.checked(self.agent, "agent"), settings.checked(self.loop, "loop")
        env = self.env.refreshed() if isinstance(self.env, Env) else Env.create(self.env)
        if agent.uses_features and not env.features:
            env = env.set({"features": "default"})
        return self.replace(agent=agent, loop=loop, env=env).set(changes or {})
