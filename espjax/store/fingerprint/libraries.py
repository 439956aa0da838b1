"""Telling the user's own code, which is fingerprinted, from libraries, which are known by name."""

import functools
import importlib.metadata
import importlib.util
import inspect
import sys
import sysconfig
from pathlib import Path
from typing import Any

# Libraries however they were installed, so that following their repositories changes no identity.
_OURS = {"espjax", "jax", "jaxlib", "flax", "optax", "chex", "gymnax", "numpy"}
_STANDARD = Path(sysconfig.get_path("stdlib"))


def is_own(value: Any) -> bool:
    """Whether this function, class or module is the user's. A subclass of theirs is too."""
    if inspect.isfunction(value):  # not by `__module__`, which a wrapper copies
        return _is_own(value.__globals__.get("__name__"), value.__globals__.get("__file__"))
    if inspect.ismodule(value):
        return _is_own(value.__name__, vars(value).get("__file__"))
    return isinstance(value, type) and any(map(_is_own_class, value.__mro__))


def is_own_package(name: str) -> bool:
    """Whether importing this would run the user's code. It imports nothing."""
    package = name.partition(".")[0]
    if package in sys.modules:
        return is_own(sys.modules[package])
    spec = importlib.util.find_spec(package)
    return spec is not None and _is_own(package, spec.origin if spec.has_location else None)


def is_standard(cls: type) -> bool:
    return not is_own(cls) and package_of(cls) in sys.stdlib_module_names


def package_of(value: Any) -> str:
    """Without the modules inside it, between which a library is free to move things."""
    return str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]


def _is_own_class(cls: type) -> bool:
    if cls.__module__ == "builtins":  # where `exec` puts a class, if it is given no module
        return any(map(inspect.isfunction, vars(cls).values()))
    home = sys.modules.get(cls.__module__) or sys.modules.get(package_of(cls))
    return _is_own(cls.__module__, None) if home is None else is_own(home)


@functools.cache
def _is_own(module: str | None, file: str | None) -> bool:
    package = (module or "__main__").partition(".")[0]
    if package == "__main__" or package in _OURS:
        return package == "__main__"
    if file is None:
        return package not in sys.stdlib_module_names
    for folder in Path(file).parents:
        if folder.name in ("site-packages", "dist-packages"):
            return package in _installed_from_source(folder)
    return not (package in sys.stdlib_module_names and Path(file).is_relative_to(_STANDARD))


@functools.cache
def _installed_from_source(folder: Path) -> set[str]:
    """The packages that pip took from a folder or a repository, and not from an index."""
    marked = (path.parent for path in folder.glob("*.dist-info/direct_url.json"))
    return {
        file.parts[0].removesuffix(".py")
        for installed in map(importlib.metadata.PathDistribution, marked)
        if "conda" not in (installed.read_text("INSTALLER") or "")  # it builds all from folders
        for file in installed.files or ()
    }
