"""An older plan.json as the data of today's."""

from typing import Any

from espjax.errors import StoreError
from espjax.store.settings_data import X64, Settings

# The settings that came later, with the values that say how espjax behaved before. Each group is
# listed under a setting that the same class already had.
_LATER: dict[str, Settings] = {
    "agent.channels": {
        "agent.strides": [],
        "agent.layer_norm": False,
        "agent.bound_values": False,
        "agent.standardize": False,
    },
    "agent.target_kl": {"agent.bounds_weight": 0.0},
    "agent.level_weight": {
        "agent.gvf_epsilon": 0.0,
        "agent.center_gvfs": False,
        "agent.fit_weights": False,
    },
    "loop.steps": {
        "loop.start_from": None,
        "loop.eval_steps": None,
        "loop.exploration_hold": 1,
        X64: False,
    },
    "loop.buffer_size": {"loop.lookahead": 1},
}


def upgraded(data: dict[str, Any]) -> dict[str, Any]:
    if data["format"] == 2:
        raise StoreError("This folder has format 2, which no released espjax wrote or reads.")
    if data["format"] == 1:
        data = _from_format_1(data)
    if data["format"] < 4:  # Its fingerprints stay in the settings, where they keep runs apart.
        data = data | {"code": [], "experiments": list(map(experiment, data["experiments"]))}
    return data


def experiment(data: dict[str, Any]) -> dict[str, Any]:
    """An entry of `experiments`, with the settings that it lacks."""
    settings, added = data["settings"], Settings()
    if data["env"].endswith("-MinAtar"):
        added["env.sticky_actions"] = 0.0
    for sibling in filter(settings.__contains__, _LATER):
        added |= _LATER[sibling]
    settings = settings | {path: value for path, value in added.items() if path not in settings}
    if (preset := data.get("preset")) is None:  # Whatever a command leaves open stays as stored.
        preset = {"name": [data["algorithm"], data["env"], "default"], "changed": []}
    return data | {"settings": settings, "preset": preset}


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """Convert a plan of format 1, which listed the runs of each vmap and had no waves."""
    # No machine has this name, so the runs that have not begun are put in waves anew.
    made = {"device": f"{data['device']}, in format 1", "shard": ""}
    waves = [{"runs": runs, "width": size, **made} for size, runs in data["packs"]]
    return data | {"waves": waves, "withdrawn": []}
