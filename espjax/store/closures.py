"""Names for optax's optimisers and schedules, which keep their arguments in closures."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def is_optax(value: Any) -> bool:
    """Whether this is an optimiser, a schedule of optax, or any schedule made a pytree."""
    wrapped = isinstance(value, functools.partial) and type(value) is not functools.partial
    function = value.func if wrapped else value
    is_local = inspect.isfunction(function) and "<locals>" in function.__qualname__
    return _is_optimizer(value) or (is_local and (wrapped or "optax." in function.__module__))


def describe(value: Any, plain: Callable[[Any], str], within: tuple = ()) -> str:
    """A closure's maker with the values in its cells. `plain` names what is neither."""
    inner = functools.partial(describe, plain=plain, within=(*within, value))

    def call(name: str, arguments: Mapping[Any, Any]) -> str:
        return f"{name}({', '.join(f'{key}={inner(item)}' for key, item in arguments.items())})"

    if any(value is outer for outer in within):
        return "..."
    if _is_optimizer(value):
        return call(_maker(value.update), _cells(value.init) | _cells(value.update))
    if isinstance(value, functools.partial):
        given: dict = dict(enumerate(value.args)) | value.keywords
        return call(inner(value.func), given) if given else inner(value.func)
    if cells := _cells(value):
        return call(_maker(value), cells)
    if isinstance(value, Mapping):
        return call("dict", value)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(inner, value))}]"
    is_array = hasattr(value, "__array__") and not isinstance(value, type)
    return repr(np.asarray(value).tolist()) if is_array else plain(value)


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, tuple) and getattr(value, "_fields", ()) == ("init", "update")


def _maker(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__).partition(".<locals>")[0]


def _cells(function: Any) -> dict[str, Any]:
    if inspect.ismethod(function):
        return dict(getattr(function.__self__, "__dict__", {}))
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}
