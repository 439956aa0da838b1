"""Whether stored settings are the same ones. This needs neither JAX nor the user's code.

An object among the settings is `{"object": NAME, "code": DIGEST, "parts": {NAME: DIGEST}}`. Its
`code` alone says what it is; the rest is for labels and messages. Formats 1 and 2 have only names.
The classes of an experiment are such objects too, under paths that end in `.class`.
"""

import json
import re
from collections.abc import Collection
from typing import Any

Data = Any
Settings = dict[str, Data]

_READ_FROM_A_FILE = re.compile(r".* \((sha256 [0-9a-f]{16})\)", re.DOTALL)
_MOST_NAMED = 5
_LONGEST = 200


def is_class(path: str) -> bool:
    """Whether this path holds a fingerprint of code, and so cannot be set."""
    return path.endswith(".class")


def essence(data: Data) -> Data:
    """A stored value without the names of its modules and files, which decide no number."""
    if isinstance(data, dict):
        return data.get("code") or data["object"]
    found = isinstance(data, str) and _READ_FROM_A_FILE.fullmatch(data)
    return found[1] if found else data


def same(stored: Data, asked: Data) -> bool:
    """An object that was stored without a fingerprint is known by its name."""
    if isinstance(stored, dict) and isinstance(asked, dict) and "code" not in stored:
        return stored["object"] == asked["object"]
    first, second = essence(stored), essence(asked)
    return first == second or json.dumps(first) == json.dumps(second)  # which NaN needs


def differences(stored: Settings, asked: Settings, ignored: Collection[str] = ()) -> str:
    """A line for each stored setting that differs."""
    pairs = ((path, stored[path], asked.get(path)) for path in stored if path not in ignored)
    return "\n".join(
        f"  {path}: {_difference(then, now)}" for path, then, now in pairs if not same(then, now)
    )


def _difference(stored: Data, asked: Data) -> str:
    if not all(isinstance(data, dict) and "code" in data for data in (stored, asked)):
        return f"stored {_shown(stored)}, asked {_shown(asked)}"
    then, now = stored.get("parts", {}), asked.get("parts", {})
    names = [name for name in then if then[name] != now.get(name, then[name])]
    names = names or sorted(then.keys() ^ now.keys())
    edited = ", ".join(names[:_MOST_NAMED] + ["and more"] * (len(names) > _MOST_NAMED))
    if stored["object"] != asked["object"]:
        return f"stored {_shown(stored)}, asked {_shown(asked)}"
    return f"its code or arguments have changed{f', in {edited}' * bool(edited)}"


def _shown(data: Data) -> str:
    text = data["object"] if isinstance(data, dict) else json.dumps(data)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
