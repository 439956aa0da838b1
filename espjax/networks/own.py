"""Running the user's own module, which may draw noise and keep statistics of its own.

Its mutable collections, such as batch norm's, are `params["statistics"][name]`. While an agent
learns or explores, `params["mode"]` holds a key. Without one, the module is deterministic.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import flax.struct
import jax

from espjax._jax.keys import standard_key
from espjax.types import PyTree

_SWITCHES = {nn.BatchNorm: "use_running_average", nn.Dropout: "deterministic"}


class Mode(flax.struct.PyTreeNode):
    key: jax.Array
    training: bool = flax.struct.field(pytree_node=False)


def with_noise(params: PyTree, key: jax.Array, training: bool = False) -> PyTree:
    """Parameters under which noisy layers draw; if `training`, dropout and batch norm act too."""
    return params | {"mode": Mode(key, training)}


def added(
    params: PyTree, name: str, network: nn.Module, key: jax.Array, *inputs: jax.Array
) -> PyTree:
    """`params` with those of a new network, and its collections among the statistics."""
    own = getattr(network, "torso", None) is not None
    with nn.intercept_methods(functools.partial(_in_mode, False)):
        variables = dict(network.init(standard_key(key) if own else key, *inputs))
    params = params | {name: variables.pop("params", {})}
    return with_statistics(params, **{name: variables}) if variables else params


def with_statistics(params: PyTree, **entries: PyTree) -> PyTree:
    """Statistics are what a network reads and no gradient moves."""
    return params | {"statistics": params.get("statistics", {}) | entries}


def apply(network: nn.Module, params: PyTree, name: str, *inputs: jax.Array) -> tuple[Any, PyTree]:
    """The outputs of the network `params[name]`, and its collections afterwards."""
    mode = params.get("mode")
    collections = jax.lax.stop_gradient(params.get("statistics", {}).get(name, {}))
    # Flax draws from "params" for a stream that it was not given, whatever its name.
    streams = {"params": jax.random.key(0)}
    if mode is not None:
        keys = jax.random.split(standard_key(mode.key), 3)
        streams = dict(zip(("params", "dropout", "noise"), keys, strict=True))
    with nn.intercept_methods(functools.partial(_in_mode, mode is not None and mode.training)):
        variables = {"params": params[name], **collections}
        return network.apply(variables, *inputs, rngs=streams, mutable=list(collections))


def refreshed(network: nn.Module, params: PyTree, key: jax.Array, inputs: jax.Array) -> PyTree:
    """`params` after the module in each network has seen a batch as it would in training."""

    def torso_alone(call: Callable, arguments: tuple, options: dict, context: Any) -> Any:
        head = context.module.path == ("mlp",)
        return arguments[0] if head else call(*arguments, **options)

    learning = with_noise(params, key, training=True)
    with nn.intercept_methods(torso_alone):
        names = params.keys() & params.get("statistics", {}).keys()
        moved = {name: apply(network, learning, name, inputs)[1] for name in sorted(names)}
    return with_statistics(params, **moved) if moved else params


def _in_mode(training: bool, call: Callable, arguments: tuple, options: dict, context: Any) -> Any:
    """Tell the module whether it is training, and hold batch norm and dropout still if not."""
    module = context.module
    if context.method_name != "__call__":
        return call(*arguments, **options)
    if module.path == ("torso",):
        wanted = inspect.signature(type(module).__call__).parameters.keys() & {"train", "training"}
        options = dict.fromkeys(wanted, training) | options
    if switch := _SWITCHES.get(type(module)):
        given = (getattr(module, switch), options.get(switch), *arguments[1:2])
        still = not training or any(given)
        # Flax refuses a switch that is both a field and an argument. The module is a bound copy.
        object.__setattr__(module, switch, still)
        arguments, options = arguments[:1], options | {switch: None}
    return call(*arguments, **options)
