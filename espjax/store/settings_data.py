"""Settings as a folder stores them, and whether two are the same. This needs no JAX.

An object of the user's is `{"object": NAME}`, since the traced programs tell what it does. One that
holds data also has a digest of that, as `code` for one array and as `numbers` for a tree of them.
A path that ends in `.class` describes the experiment, and is no setting.
"""

import hashlib
import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np

Data = Any
Settings = dict[str, Data]

X64 = "jax.enable_x64"  # an environment draws and computes other numbers in this mode
# The settings that espjax no longer has, each with the value at which it did nothing. A plan keeps
# them, since they tell its runs from others.
RETIRED: Settings = {"agent.settle_fraction": None}
MOST_NUMBERS = 10_000  # a larger array is stored as a digest
_READ_FROM_A_FILE = re.compile(r".* \((sha256 [0-9a-f]{16})\)", re.DOTALL)
_SHAPED = re.compile(r"(?:PotentialShaping|ShapedReward)\((.*)\)")
_MODULE = re.compile(r"[\w.]+:(?=[\w<])")
_DIGESTS = ("code", "numbers")
_LONGEST = 200


def is_class(path: str) -> bool:
    """Whether this path describes the experiment, and so cannot be set."""
    return path.endswith(".class")


def is_code(data: Data) -> bool:
    """Whether this is an object of which only the name is stored."""
    return _is_object(data) and len(data) == 1


def without_modules(name: str) -> str:
    return _MODULE.sub("", name)


def unshaped(env: str) -> str:
    """An environment's name without the shaping around it, which evaluations leave out."""
    found = _SHAPED.fullmatch(env)
    return unshaped(found[1]) if found else env


def essence(data: Data) -> Data:
    """A stored value without the names of its modules and files, which decide no number."""
    if _is_object(data):
        return data.get("code") or data.get("numbers") or without_modules(data["object"])
    if isinstance(data, list) and np.size(data) > MOST_NUMBERS:
        return numbers_digest(data)
    found = isinstance(data, str) and _READ_FROM_A_FILE.fullmatch(data)
    return found[1] if found else data


def numbers_digest(array: Any) -> str:
    """A digest of some numbers, which is equal for an array and for a list of them."""
    numbers = np.ascontiguousarray(array, np.float32)
    if getattr(array, "dtype", None) != np.float32 and not np.array_equal(numbers, array):
        numbers = np.ascontiguousarray(array, np.float64)
    return f"{numbers.shape} {hashlib.sha256(numbers.data).hexdigest()[:16]}"


def same(stored: Data, asked: Data) -> bool:
    """Objects are compared by a digest if both have it, and else by name."""
    if _is_object(stored) and _is_object(asked):
        key = next((key for key in _DIGESTS if key in stored and key in asked), "object")
        return without_modules(stored[key]) == without_modules(asked[key])
    if all(isinstance(data, dict) and "choice" in data for data in (stored, asked)):  # of a tuning
        then, now = stored["choice"], asked["choice"]
        return len(then) == len(now) and all(map(same, then, now))
    first, second = essence(stored), essence(asked)
    # NaN equals itself only as text.
    return first == second or json.dumps(first) == json.dumps(second)


def without_code(settings: Settings) -> Settings:
    """The settings without their objects' digests, so that only the names are compared."""
    kept = {path: data for path, data in settings.items() if not is_class(path)}
    return {p: {"object": d["object"]} if isinstance(d, dict) else d for p, d in kept.items()}


def differences(stored: Settings, asked: Settings, ignored: Collection[str] = ()) -> str:
    """A line for each stored setting that differs."""
    only_named = (p for p in stored if is_class(p) and "numbers" not in asked.get(p, ()))
    ignored = {*ignored, *only_named, *RETIRED.keys() - asked.keys()}
    pairs = ((path, stored[path], asked.get(path)) for path in stored if path not in ignored)
    return "\n".join(
        f"  {path}: {_difference(then, now)}" for path, then, now in pairs if not same(then, now)
    )


def _difference(stored: Data, asked: Data) -> str:
    if not (_is_object(stored) and _is_object(asked) and stored["object"] == asked["object"]):
        return f"stored {_shown(stored)}, asked {_shown(asked)}"
    return f"{_shown(stored)} has other numbers"


def _is_object(data: Data) -> bool:
    return isinstance(data, dict) and "object" in data


def _shown(data: Data) -> str:
    text = data["object"] if _is_object(data) else json.dumps(data)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
