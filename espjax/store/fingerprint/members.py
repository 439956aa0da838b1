"""What counts of a class, an object or a closure: not what Python and libraries add to them."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import numpy as np

from espjax.envs import registry
from espjax.envs.traits import KeepsTraits, traits_of
from espjax.store.fingerprint.libraries import is_own, is_standard, package_of

# These show an environment to people. Its features have a fingerprint of their own.
_FOR_PEOPLE = re.compile(
    r"_?(render|plot|draw|show)(_.*)?|(action|observation)_names|feature_sets"
    r"|__(repr|str|annotate|annotate_func)__"
)
_OF_TRANSFORMS = {"in_axes", "out_axes", "argnums", "has_aux"}
_PLAIN_RECORDS = {"Namespace", "SimpleNamespace", "partialmethod"}
_PLAIN = (bool, int, float, str, tuple)


def of_module(module: types.ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not _is_special(name)}


def of_class(cls: type, optional: bool) -> list[tuple[str, Any]]:
    """Its own methods, constants and defaults. The optional ones count only if code names them."""
    inherited = [field for base in cls.__bases__ for field in _fields(base)]
    defaults = {
        field.name: field.default_factory if field.default is dataclasses.MISSING else field.default
        for field in _fields(cls)
        if field not in inherited
    }
    defaults |= getattr(cls, "_field_defaults", {})
    fields = {*_added(cls), *defaults, *getattr(cls, "_fields", ())}
    written = {k: v for k, v in vars(cls).items() if k not in fields and not _is_made(cls, k, v)}
    found = written | {k: v for k, v in defaults.items() if v is not dataclasses.MISSING}

    def is_optional(name: str) -> bool:
        hidden = found[name] is None or name.startswith("_")
        return bool(_FOR_PEOPLE.fullmatch(name)) or (hidden and not is_own(_core(found[name])))

    return [(name, found[name]) for name in sorted(found) if is_optional(name) == optional]


def field_names(cls: type) -> list[str]:
    """In their order, which gives arguments their meaning. A library's own are left out."""
    theirs = {field.name for base in cls.__mro__ if not is_own(base) for field in _fields(base)}
    own = [field.name for field in _fields(cls) if field.name not in {*theirs, "name"}]
    return own + list(getattr(cls, "_fields", ()))


def of_instance(value: Any) -> dict[str, Any]:
    """Its attributes, less those at their defaults, to which an upgrade may add."""
    kind = type(value)
    if isinstance(value, collections.defaultdict):
        return {"default": value.default_factory}
    if isinstance(value, np.random.Generator):  # whose state moves
        return {"seed": getattr(value.bit_generator.seed_seq, "entropy", None)}
    if is_standard(kind) and kind.__name__ not in _PLAIN_RECORDS:  # such as a logger or a file
        return {}
    found = _attributes(value)
    if isinstance(value, nn.Module):  # which also holds a count of the modules made so far
        found = {field.name: found.get(field.name) for field in _fields(kind)}
    usual = {field.name: field.default for field in _fields(kind)}
    if isinstance(value, KeepsTraits):
        usual = vars(traits_of(value._env))
    elif stock := registered(value):
        if stock is value:
            return {"name": value.name}
        found, usual = found | {"name": value.name}, _attributes(stock)

    def counts(name: str, held: Any) -> bool:
        is_cache = isinstance(inspect.getattr_static(kind, name, None), functools.cached_property)
        is_unset = not (usual or is_own(kind) or is_standard(kind)) and held is None
        idle = is_cache or is_unset or name in ("_class", "feature_sets")
        return not (idle or (name in usual and _is_default(held, usual[name])))

    return {name: held for name, held in found.items() if counts(name, held)}


def registered(env: Any) -> Any:
    """The environment that the name of a library's gives, or None."""
    if (
        is_own(type(env))
        or not hasattr(type(env), "step_env")
        or not registry.is_known(getattr(env, "name", ""))
    ):
        return None
    stock = registry.make(env.name)[0]
    return stock if type(stock) is type(env) else None


def data_of(holder: Any, name: str, missing: Any) -> Any:
    """An attribute that no code computes."""
    if isinstance(holder, tuple) and name in getattr(holder, "_fields", ()):
        return getattr(holder, name)
    if not isinstance(holder, type) and name in (own := _attributes(holder)):
        return own[name]
    if not is_own(holder if isinstance(holder, type) else type(holder)):
        return missing
    found = inspect.getattr_static(holder, name, missing)
    return missing if hasattr(type(found), "__get__") else found


def own_name(value: Any) -> Any:
    with contextlib.suppress(AttributeError):  # without asking a wrapper's `__getattr__`
        return object.__getattribute__(value, "__name__")
    return None


def maker(function: Any) -> str:
    """A library's function, or the one that made it."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return f"{package}.{function.__code__.co_qualname.partition('.<locals>')[0]}"


def cells(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not filled yet
            found[name] = cell.cell_contents
    return found


def of_closure(function: Any) -> dict[str, Any]:
    """What a library's function holds, such as an optimiser's rate, less its maker's defaults."""
    made_by = function.__globals__.get(maker(function).partition(".")[2])
    given = inspect.signature(made_by).parameters if inspect.isfunction(made_by) else {}
    held = cells(function).items()
    return {k: v for k, v in held if k not in given or not _is_default(v, given[k].default)}


def delegated(value: Any) -> list[Any] | None:
    """What a method or a library's wrapper stands for, and then what else decides its result."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if (inner := _wrapped(value)) is None:
        return None
    core = _core(inner)
    more = {name: held for name, held in _enclosed(value, set()) if held is not core}
    return [core, *(more[name] for name in sorted(more) if is_own(core) or is_own(more[name]))]


def _enclosed(wrapper: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The axes of a `vmap`, the user's rule for a derivative, and the like."""
    seen.add(id(wrapper))
    held = _attributes(wrapper) | (cells(wrapper) if inspect.isfunction(wrapper) else {})
    for name, value in [*held.items(), ("__wrapped__", _wrapped(wrapper))]:
        if name in _OF_TRANSFORMS or (inspect.isfunction(value) and is_own(value)):
            yield name, value
        elif name == "registry":  # of `singledispatch`
            yield from ((kind.__name__, case) for kind, case in value.items())
        elif id(value) not in seen and (inspect.isfunction(value) or _wrapped(value) is not None):
            yield from _enclosed(value, seen)


def _wrapped(value: Any) -> Any:
    if is_own(value) or is_own(type(value)) or isinstance(value, type):
        return None
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property | functools.cached_property):
        return value.fget if isinstance(value, property) else value.func
    held = _attributes(value)
    return held.get("wrapped" if package_of(type(value)) == "flax" else "", held.get("__wrapped__"))


def _core(value: Any) -> Any:
    while (inner := _wrapped(value)) is not None:
        value = inner
    return value


def _is_made(cls: type, name: str, value: Any) -> bool:
    """Whether Python or a library made this member, as `dataclass` makes `__init__`."""
    core = _core(value)
    if not inspect.isfunction(core):
        return _is_special(name) and not (is_own(type(core)) and name == "__call__")
    made_in, file = core.__code__.co_qualname, core.__code__.co_filename
    if not is_own(core):
        return _is_special(name) or ("<locals>" in made_in and core.__name__ == name)
    elsewhere = file.startswith("<") and f"{cls.__name__}." not in made_in
    return elsewhere and _is_special(name) and name != "__call__"


def _attributes(value: Any) -> dict[str, Any]:
    found = {}
    with contextlib.suppress(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__"))
    for base in (base for base in type(value).__mro__ if "__slots__" in vars(base)):
        for name, slot in vars(base).items():
            with contextlib.suppress(AttributeError):
                found |= {name: slot.__get__(value)} if inspect.ismemberdescriptor(slot) else {}
    return {k: v for k, v in found.items() if k == "__wrapped__" or not _is_special(k)}


def _fields(cls: type) -> list[dataclasses.Field]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [field for field in fields if field.name not in _added(cls)]


def _added(cls: type) -> set[str]:
    """The fields that Flax and `settings.Holder` add to every subclass."""
    return {"parent", "scope"} if issubclass(cls, nn.Module) else {"_class"}


def _is_default(value: Any, default: Any) -> bool:
    if hasattr(type(value), "__array__") and type(value) is type(default):
        return value.shape == default.shape and bool((value == default).all())
    return value is default or (isinstance(value, _PLAIN) and repr(value) == repr(default))


def _is_special(name: Any) -> bool:
    return str(name).startswith("__") and str(name).endswith("__")
