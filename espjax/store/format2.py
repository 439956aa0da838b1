"""What the plans of formats 1 and 2 left unsaid."""

import fnmatch
import importlib.resources
import json
from collections.abc import Iterator

from espjax.store.identity import Settings

# The settings that came later, with their defaults, under one that their class already had.
_ADDED: dict[str, Settings] = {
    "agent.channels": {"agent.strides": [], "agent.layer_norm": False, "agent.bound_values": True},
    "agent.level_weight": {
        "agent.gvf_epsilon": 0.0,
        "agent.center_gvfs": False,
        "agent.settle_fraction": None,
        "agent.fit_weights": False,
    },
    "loop.steps": {"loop.start_from": None, "loop.eval_steps": None},
    "loop.buffer_size": {"loop.lookahead": 1, "loop.exploration_hold": 1},
}


def completed(env: str, settings: Settings) -> Settings:
    """With the default of each setting that espjax did not have yet."""
    added = {"env.sticky_actions": 0.0} if env.endswith("-MinAtar") else {}
    for sibling in filter(settings.__contains__, _ADDED):
        added |= _ADDED[sibling]
    return settings | {path: value for path, value in added.items() if path not in settings}


def presets(algorithm: str, env: str, variant: str) -> Iterator[Settings]:
    """A preset in each form that it had under these formats. The file of them never changes."""
    file = importlib.resources.files(__package__) / "former_presets.json"
    name = algorithm.removesuffix("_selfplay").replace("dqn_full", "esp_dqn")
    for tables in json.loads(file.read_text("utf-8")).get(name, ()):
        # Breakout had no features of its own, so the default set was the generic one.
        generic = env == "Breakout-MinAtar" and name.startswith("esp_")
        settings: Settings = {"env.features": "generic"} if generic else {}
        for title, table in tables.items():
            patterns, _, own = title.partition(":")
            matches = any(fnmatch.fnmatchcase(env, pattern) for pattern in patterns.split("|"))
            settings |= table if matches and (own or "default") == variant else {}
        yield settings
