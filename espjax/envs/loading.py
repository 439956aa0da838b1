"""Importing gymnax without its plotting libraries.

gymnax imports matplotlib and seaborn, which take over a second, and uses them only in `render`.
While it is being imported, its own modules get lazy stand-ins for them. Nobody else sees those.
"""

import builtins
import importlib
from typing import Any

_DEFERRED = ("seaborn", "matplotlib", "matplotlib.pyplot", "matplotlib.colors")


class _LazyModule:
    """Imports a module when one of its attributes is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if (submodule := f"{self._name}.{attribute}") in _DEFERRED:
            return _LazyModule(submodule)
        return getattr(importlib.import_module(self._name), attribute)


def _import_gymnax() -> None:
    original = builtins.__import__

    def deferring(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if name in _DEFERRED and (globals or {}).get("__name__", "").startswith("gymnax."):
            # As in Python, `import a.b` gives `a`, while `from a.b import c` gives `a.b`.
            return _LazyModule(name if fromlist else name.partition(".")[0])
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = deferring
    try:
        importlib.import_module("gymnax")
    finally:
        builtins.__import__ = original


_import_gymnax()
