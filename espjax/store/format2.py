"""What the plans of formats 1 and 2 left unsaid."""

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
    "loop.buffer_size": {"loop.lookahead": 1, "loop.exploration_hold": 1},
}


def completed(env: str, settings: Settings) -> Settings:
    """With the default of each setting that espjax did not have yet."""
    added = {"env.sticky_actions": 0.0} if env.endswith("-MinAtar") else {}
    for sibling in filter(settings.__contains__, _ADDED):
        added |= _ADDED[sibling]
    return settings | {path: value for path, value in added.items() if path not in settings}
