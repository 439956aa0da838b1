"""Settings as JSON data. A user's own object is stored by name, never as code."""

import dataclasses
import functools
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from espjax.errors import InputError
from espjax.store import closures

Data = Any


def to_data(value: Any) -> Data:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple | list) and all(isinstance(item, int | float) for item in value):
        return list(value)
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    is_optax = closures.is_optax(value)
    return {"object": closures.describe(value, _describe) if is_optax else _describe(value)}


def from_data(path: str, data: Data, at_hand: Any, imports: Collection[str]) -> Any:
    """The value again. An object must be `at_hand`, or importable from one of `imports`."""
    if not isinstance(data, Mapping):
        return data
    if to_data(at_hand) == data:
        return at_hand
    name = data["object"]
    if name.replace(":", ".", 1).replace(".", "_").isidentifier() and ":" in name:
        return resolve(path, name, imports)
    raise InputError(
        f"{path} was your own {name}. Pass the experiment that has it, as "
        "load(DIR, experiment=...), or --import the module whose factory builds it."
    )


def resolve(what: str, name: str, imports: Collection[str] | None = None) -> Any:
    """The object at `package.module:attribute`.

    With `imports`, the name came from a folder, and its module must be one that the user gave.
    """
    module = name.partition(":")[0]
    if imports is not None and module not in imports:
        raise InputError(
            f"{what} is {name}, and a folder alone never imports code. If you trust it, add "
            f"--import {module}, or call load(DIR, imports=[{module!r}])."
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{what}: cannot import {name}: {error}.") from error


def _describe(value: Any) -> str:
    """A name that is the same in every process, and differs where plain arguments do."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(_describe(item) for item in value)}]"
    if isinstance(value, functools.partial):
        return _call(_describe(value.func), {**dict(enumerate(value.args)), **value.keywords})
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    if hasattr(value, "spec"):  # a feature
        return _describe(value.spec)
    if dataclasses.is_dataclass(value):
        return _call(_describe(type(value)), _fields(value))
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    return _call(_describe(type(value)), {})


def _fields(value: Any) -> dict[str, Any]:
    def is_left_out(field: dataclasses.Field) -> bool:
        # Format 1 knew nothing of a feature's weight and sign.
        newer = type(value).__name__ == "FeatureSpec" and field.name in ("weight", "sign")
        return field.name == "parent" or (newer and getattr(value, field.name) == field.default)

    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if not is_left_out(f)}


def _call(name: str, arguments: Mapping[Any, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_describe(item)}' for key, item in arguments.items())})"
