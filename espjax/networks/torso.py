"""Running the user's own module, which may draw noise and keep statistics of its own.

Its mutable collections, such as batch norm's, are among the `Statistics`. While an agent learns or
explores, `params["noise"]` holds a `Noise`. Without that, the module is deterministic.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import flax.struct
import jax

from espjax._jax.keys import fast_key, standard_key
from espjax.networks.statistics import Statistics, with_statistics
from espjax.types import PyTree

_SWITCHES = {nn.BatchNorm: "use_running_average", nn.Dropout: "deterministic"}


class Noise(flax.struct.PyTreeNode):
    key: jax.Array  # for noisy layers and dropout
    training: bool = flax.struct.field(pytree_node=False)  # whether dropout and batch norm act


def with_noise(params: PyTree, key: jax.Array, training: bool = False) -> PyTree:
    """Parameters under which noisy layers draw; if `training`, dropout and batch norm act too."""
    return params | {"noise": Noise(key, training)}


def added(
    params: PyTree, name: str, network: nn.Module, key: jax.Array, *inputs: jax.Array
) -> PyTree:
    """`params` with those of a new network, and its collections among the statistics."""
    has_torso = getattr(network, "torso", None) is not None
    key = standard_key(fast_key(key)) if has_torso else fast_key(key)
    with nn.intercept_methods(functools.partial(_in_mode, False)):
        variables = dict(network.init(key, *inputs))
    params = params | {name: variables.pop("params", {})}
    return _with_collections(params, {name: variables}) if variables else params


def apply(network: nn.Module, params: PyTree, name: str, *inputs: jax.Array) -> tuple[Any, PyTree]:
    """The outputs of the network `params[name]`, and its collections afterwards."""
    noise = params.get("noise")
    collections = jax.lax.stop_gradient(Statistics.of(params).collections.get(name, {}))
    # Flax draws from "params" for a stream that it was not given, whatever its name.
    streams = {"params": jax.random.key(0)}
    if noise is not None:
        keys = jax.random.split(standard_key(noise.key), 3)
        streams = dict(zip(("params", "dropout", "noise"), keys, strict=True))
    with nn.intercept_methods(functools.partial(_in_mode, noise is not None and noise.training)):
        variables = {"params": params[name], **collections}
        return network.apply(variables, *inputs, rngs=streams, mutable=list(collections))


def refreshed(network: nn.Module, params: PyTree, key: jax.Array, inputs: jax.Array) -> PyTree:
    """`params` after the module in each network has seen a batch as it would in training."""

    def torso_alone(call: Callable, arguments: tuple, options: dict, context: Any) -> Any:
        head = context.module.path == ("mlp",)
        return arguments[0] if head else call(*arguments, **options)

    learning = with_noise(params, key, training=True)
    with nn.intercept_methods(torso_alone):
        names = Statistics.of(params).collections
        moved = {name: apply(network, learning, name, inputs)[1] for name in sorted(names)}
    return _with_collections(params, moved) if moved else params


def _with_collections(params: PyTree, collections: dict[str, PyTree]) -> PyTree:
    return with_statistics(params, collections=Statistics.of(params).collections | collections)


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
