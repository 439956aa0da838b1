"""Small answers that are slow to find, kept beside JAX's compilation cache if there is one."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from espjax._jax import digest

_known: dict[str, Any] = {}


def remembered(kind: str, facts: object, find: Callable[[], Any]) -> Any:
    """The answer that these facts decide, which must be JSON data. `find` is called only once."""
    name = f"{kind}-{digest.of(facts)}.json"
    if name not in _known:
        path = (home := folder()) and home / name
        with contextlib.suppress(OSError, ValueError):  # A missing or damaged file is made anew.
            if path:
                return _known.setdefault(name, json.loads(path.read_text())["answer"])
        _known[name] = find()
        with contextlib.suppress(OSError):
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps({"answer": _known[name]}))
    return _known[name]


def folder() -> Path | None:
    """Our own folder inside JAX's compilation cache, if that is on and on this machine."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    is_on = cache and "://" not in cache and jax.config.values["jax_enable_compilation_cache"]
    return Path(cache, "answers") if is_on else None
