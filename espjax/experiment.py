"""An experiment is one immutable pytree. A run is a pure function of it and a seed."""

from collections.abc import Mapping
from typing import Any

import flax.struct

from espjax import settings
from espjax.agents import Agent
from espjax.envs import Env
from espjax.errors import unknown
from espjax.loops import Loop


def classes(agent: Agent, loop: Loop) -> tuple[type, ...]:
    """What tells one algorithm from another, apart from settings."""
    return type(agent), type(loop), type(loop.goals.self_play)


class Experiment(flax.struct.PyTreeNode):
    agent: Agent
    loop: Loop
    env: Env
    algorithm: str = flax.struct.field(pytree_node=False, default="")
    # The classes that `algorithm` stands for, if it is a preset's name.
    made_of: tuple[type, ...] = flax.struct.field(pytree_node=False, default=())
    # For each earlier form of its preset, the values that it had where the user has set none.
    formerly: tuple[tuple[tuple[str, Any], ...], ...] = flax.struct.field(
        pytree_node=False, default=(), repr=False
    )

    @property
    def name(self) -> str:
        """The algorithm's name in results. A preset loses its own when a class is swapped."""
        intact = self.made_of in ((), classes(self.agent, self.loop))
        return self.algorithm if self.algorithm and intact else type(self.agent).__name__

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting by its path, such as `agent.discount`."""
        parts = {
            "agent": settings.values(self.agent),
            "loop": settings.values(self.loop),
            "env": self.env.settings,
        }
        return {f"{part}.{k}": v for part, named in parts.items() for k, v in named.items()}

    def setting(self, path: str) -> Any:
        part, _, name = path.partition(".")
        holder = getattr(self, part)
        if part != "env" and name in vars(holder):  # a large sweep asks this of every experiment
            return vars(holder)[name]
        return (self.env.settings if part == "env" else settings.values(holder))[name]

    def set(self, changes: Mapping[str, Any]) -> "Experiment":
        """A new experiment with these settings changed. Invalid ones raise `InputError`."""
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
            formerly=tuple(tuple(s for s in old if s[0] not in changes) for old in self.formerly),
        )
        changed.agent.check(changed.env.spec)
        changed.loop.check(changed.agent, changed.env)
        return changed

    def checked(self, changes: Mapping[str, Any] | None = None) -> "Experiment":
        """As `set`, after the checks that building an experiment by hand skips."""
        agent, loop = settings.checked(self.agent, "agent"), settings.checked(self.loop, "loop")
        env = self.env if isinstance(self.env, Env) else Env.create(self.env)
        if agent.uses_features and not env.features:
            env = env.set({"features": "default"})
        return self.replace(agent=agent, loop=loop, env=env).set(changes or {})
