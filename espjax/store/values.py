"""Settings as JSON data. A user's own object is stored by name, never as code."""

import math
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from espjax._jax import digest
from espjax.errors import InputError
from espjax.store import names
from espjax.store.settings_data import MOST_NUMBERS, Data, numbers_digest, same


def to_data(value: Any) -> Data:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple | list) and all(isinstance(item, int | float) for item in value):
        return list(value)
    if not hasattr(value, "__array__"):
        return named(names.of(value), value)
    if math.prod(shape := np.shape(value)) > MOST_NUMBERS:
        return {"object": f"an array of shape {shape}", "code": numbers_digest(value)}
    return np.asarray(value).tolist()


def named(name: str, value: Any) -> Data:
    """An object as it is stored. Its numbers are inputs of the programs, so they get a digest."""
    leaves = [
        x for x in jax.tree.leaves(value) if isinstance(x, int | float) or hasattr(x, "dtype")
    ]
    numbers = digest.of(*(digest.of_array(leaf) for leaf in leaves if not isinstance(leaf, type)))
    return {"object": name} | ({"numbers": numbers} if leaves else {})


def from_data(path: str, data: Data, at_hand: Any, imports: Collection[str]) -> Any:
    """The object of that name, which must be `at_hand` or importable from one of `imports`."""
    if not isinstance(data, Mapping):
        return data
    name, held = data["object"], to_data(at_hand)
    if isinstance(held, Mapping) and same({"object": held["object"]}, data):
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
