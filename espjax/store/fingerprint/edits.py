"""Noticing that a live function, class or object has changed, as a notebook's do.

JAX knows them by identity, so it would go on running what it compiled before the edit.
"""

import contextlib
import threading
import weakref
from typing import Any

_versions: dict[tuple[int, str], int] = {}
_edited = threading.Event()


def note(holder: Any, version: str, part: str = "") -> None:
    """Say what this object, or a part of it, is now."""
    key = id(holder), part
    with contextlib.suppress(TypeError):  # not everything takes a weak reference
        if key not in _versions:
            weakref.finalize(holder, _versions.pop, key, None)
        elif _versions[key] != hash(version):
            _edited.set()
        _versions[key] = hash(version)


def noticed() -> bool:
    """Whether any has changed since this was last asked."""
    edited = _edited.is_set()
    _edited.clear()
    return edited
