"""Whether stored settings are the same ones. This needs neither JAX nor the user's code.

An object among the settings is `{"object": NAME, "code": DIGEST, "parts": {NAME: DIGEST}}`. Its
`code` alone says what it is; the rest is for labels and messages. Formats 1 and 2 have only names.
The classes of an experiment are such objects too, under paths that end in `.class`.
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
MOST_NUMBERS = 10_000  # a larger array is stored as a digest, but was not in formats 1 and 2
_READ_FROM_A_FILE = re.compile(r".* \((sha256 [0-9a-f]{16})\)", re.DOTALL)
_SHAPED = re.compile(r"(?:PotentialShaping|ShapedReward)\((.*)\)")
_MOST_NAMED = 5
_LONGEST = 200


def is_class(path: str) -> bool:
    """Whether this path holds a fingerprint of code, and so cannot be set."""
    return path.endswith(".class")


def unshaped(env: str) -> str:
    """An environment's name without the shaping around it, which evaluations leave out."""
    found = _SHAPED.fullmatch(env)
    return unshaped(found[1]) if found else env


def essence(data: Data) -> Data:
    """A stored value without the names of its modules and files, which decide no number."""
    if _is_object(data):
        return data.get("code") or data["object"]
    if isinstance(data, list) and np.size(data) > MOST_NUMBERS:
        return numbers_digest(data)
    found = isinstance(data, str) and _READ_FROM_A_FILE.fullmatch(data)
    return found[1] if found else data


def numbers_digest(array: Any) -> str:
    """The same for an array and for a list of its numbers."""
    numbers = np.ascontiguousarray(array, np.float32)
    if getattr(array, "dtype", None) != np.float32 and not np.array_equal(numbers, array):
        numbers = np.ascontiguousarray(array, np.float64)
    return f"{numbers.shape} {hashlib.sha256(numbers.data).hexdigest()[:16]}"


def same(stored: Data, asked: Data) -> bool:
    """An object that was stored without a fingerprint is known by its name."""
    if _is_object(stored) and _is_object(asked) and "code" not in stored:
        return stored["object"] == asked["object"]
    if all(isinstance(data, dict) and "choice" in data for data in (stored, asked)):  # of a tuning
        then, now = stored["choice"], asked["choice"]
        return len(then) == len(now) and all(map(same, then, now))
    first, second = essence(stored), essence(asked)
    return first == second or json.dumps(first) == json.dumps(second)  # which NaN needs


def without_code(settings: Settings) -> Settings:
    """The settings with their objects' names alone, as format 2 had them."""
    kept = {path: data for path, data in settings.items() if not is_class(path)}
    return {p: {"object": d["object"]} if isinstance(d, dict) else d for p, d in kept.items()}


def differences(stored: Settings, asked: Settings, ignored: Collection[str] = ()) -> str:
    """A line for each stored setting that differs."""
    pairs = ((path, stored[path], asked.get(path)) for path in stored if path not in ignored)
    return "\n".join(
        f"  {path}: {_difference(then, now)}" for path, then, now in pairs if not same(then, now)
    )


def _difference(stored: Data, asked: Data) -> str:
    if not (_is_object(stored) and _is_object(asked) and stored["object"] == asked["object"]):
        return f"stored {_shown(stored)}, asked {_shown(asked)}"
    then, now = stored.get("parts", {}), asked.get("parts", {})
    names = [name for name in then if then[name] != now.get(name, then[name])]
    names = names or sorted(then.keys() ^ now.keys())
    edited = ", ".join(names[:_MOST_NAMED] + ["and more"] * (len(names) > _MOST_NAMED))
    return f"{_shown(stored)} has other code or data{f' in {edited}' * bool(edited)}"


def _is_object(data: Data) -> bool:
    return isinstance(data, dict) and "object" in data


def _shown(data: Data) -> str:
    text = data["object"] if _is_object(data) else json.dumps(data)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
