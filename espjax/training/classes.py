"""The part of an experiment's identity that is no setting: its classes, and their arguments."""

import dataclasses
from typing import Any

from espjax.envs import Env, shaping, sticky, wrapping
from espjax.experiment import Experiment
from espjax.store.fingerprint import edits, fingerprint, members
from espjax.store.fingerprint.libraries import is_own
from espjax.store.identity import Settings, unshaped
from espjax.store.values import named

_SHAPINGS = shaping.ShapedReward, shaping.PotentialShaping


def class_data(experiment: Experiment) -> Settings:
    """Fingerprints by path. What is built in has none, as its name says it all."""
    data = _of_env(experiment.env)
    by_factory = ":" in experiment.name  # whose name stays the same whatever it returns
    for part, holder in ("agent", experiment.agent), ("loop", experiment.loop):
        if by_factory or is_own(type(holder)):
            data[f"{part}.class"] = named(type(holder).__name__, type(holder))
    own_env = any(is_own(type(layer)) for layer in _layers(experiment.env))
    if own_env and experiment.agent.uses_features and experiment.env.feature_set:
        data["agent.features.class"] = named("feature_sets", experiment.env.traits.feature_sets)
    return data


def _of_env(env: Env) -> Settings:
    """Shaping is apart, as runs are scored without it and so can be compared across it."""
    layers = _layers(env)
    for layer in layers:
        edits.note(layer, fingerprint(_arguments(layer)).code, "arguments")
    shaped = {depth: each for depth, each in enumerate(layers) if type(each) in _SHAPINGS}
    plain = [each for depth, each in enumerate(layers) if depth not in shaped]
    kind, data = type(env.params), {}
    # The fields of a dataclass are settings.
    params = [kind] * is_own(kind) if dataclasses.is_dataclass(kind) else [env.params]
    name = unshaped(env.name)
    built_in = members.registered(plain[0]) and _arguments(plain[0]) == {"name": name}
    if params or not built_in:
        name = " of ".join(map(_name, plain))
        data["env.class"] = named(name, [*((type(e), _arguments(e)) for e in plain), *params])
    if shaped:
        name = " of ".join(map(_name, shaped.values()))
        data["env.shaping.class"] = named(name, {k: _arguments(e) for k, e in shaped.items()})
    return data


def _layers(env: Env) -> list[Any]:
    """The wrappers from the outside in, and then the environment. Sticky actions are a setting."""
    return wrapping.layers(sticky.parted(env.gymnax)[0])


def _arguments(layer: Any) -> dict[str, Any]:
    own, inner = members.of_instance(layer), wrapping.inner_name(layer)
    return {name: own[name] for name in sorted(own) if name != inner}


def _name(layer: Any) -> str:
    plain = {k: v for k, v in _arguments(layer).items() if isinstance(v, int | float)}
    given = ", ".join(f"{name}={value}" for name, value in plain.items())
    return type(layer).__name__ + f"({given})" * bool(given)
