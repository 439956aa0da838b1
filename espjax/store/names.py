"""Names for the user's objects among the settings. Folders hold them, so they must not change."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def of(value: Any) -> str:
    """`module:name` for a function or a class, and a call for an object that has arguments."""
    return _of_closure(value) if _is_optax(value) else _plain(value)


def _plain(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_plain, value))}]"
    if isinstance(value, functools.partial):
        return _call(_plain(value.func), dict(enumerate(value.args)) | value.keywords, _plain)
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    if hasattr(value, "spec"):  # a feature
        return _plain(value.spec)
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    fields = _fields(value) if dataclasses.is_dataclass(value) else {}
    return _call(_plain(type(value)), fields, _plain)


def _fields(value: Any) -> dict[str, Any]:
    def is_left_out(field: dataclasses.Field) -> bool:
        optional = type(value).__name__ == "FeatureSpec" and field.name in ("weight", "sign")
        return field.name == "parent" or (optional and getattr(value, field.name) == field.default)

    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if not is_left_out(f)}


def _of_closure(value: Any, within: tuple = ()) -> str:
    """Optax keeps its arguments in closures, so the name is their maker's, with their values."""
    inner = functools.partial(_of_closure, within=(*within, value))
    if any(value is outer for outer in within):
        return "..."
    if _is_optimizer(value):
        return _call(_maker(value.update), _cells(value.init) | _cells(value.update), inner)
    if isinstance(value, functools.partial):
        given = dict(enumerate(value.args)) | value.keywords
        return _call(inner(value.func), given, inner) if given else inner(value.func)
    if cells := _cells(value):
        return _call(_maker(value), cells, inner)
    if isinstance(value, Mapping):
        return _call("dict", value, inner)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(inner, value))}]"
    is_array = hasattr(value, "__array__") and not isinstance(value, type)
    return repr(np.asarray(value).tolist()) if is_array else _plain(value)


def _call(name: str, arguments: Mapping[Any, Any], name_of: Callable[[Any], str]) -> str:
    return f"{name}({', '.join(f'{key}={name_of(item)}' for key, item in arguments.items())})"


def _is_optax(value: Any) -> bool:
    """Whether this is an optimiser, one of optax's schedules, or any schedule made a pytree."""
    wrapped = isinstance(value, functools.partial) and type(value) is not functools.partial
    function = value.func if wrapped else value
    is_local = inspect.isfunction(function) and "<locals>" in function.__qualname__
    return _is_optimizer(value) or (is_local and (wrapped or "optax." in function.__module__))


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, tuple) and getattr(value, "_fields", ()) == ("init", "update")


def _maker(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__).partition(".<locals>")[0]


def _cells(function: Any) -> dict[str, Any]:
    if inspect.ismethod(function):
        return dict(getattr(function.__self__, "__dict__", {}))
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}
