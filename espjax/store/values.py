"""Settings as JSON data. A user's own object is stored by name and fingerprint, never as code."""

import dataclasses
import functools
import math
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from espjax.errors import InputError
from espjax.store import closures
from espjax.store.fingerprint import fingerprint
from espjax.store.identity import MOST_NUMBERS, Data, numbers_digest


def to_data(value: Any) -> Data:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple | list) and all(isinstance(item, int | float) for item in value):
        return list(value)
    if not hasattr(value, "__array__"):
        is_optax = closures.is_optax(value)
        return named(closures.describe(value, _describe) if is_optax else _describe(value), value)
    if math.prod(shape := np.shape(value)) > MOST_NUMBERS:
        return {"object": f"an array of shape {shape}", "code": numbers_digest(value)}
    return np.asarray(value).tolist()


def named(name: str, value: Any) -> Data:
    """An object as it is stored; see `identity`."""
    return {"object": name, **fingerprint(value)._asdict()}


def from_data(path: str, data: Data, at_hand: Any, imports: Collection[str]) -> Any:
    """The object of that name, which must be `at_hand` or importable from one of `imports`."""
    if not isinstance(data, Mapping):
        return data
    name, held = data["object"], to_data(at_hand)
    if isinstance(held, Mapping) and held["object"] == name:
        return at_hand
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
    """A name for people, and all that formats 1 and 2 know of an object: it must not change."""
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
