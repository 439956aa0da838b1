"""Settings are fields of frozen dataclasses. This module declares and checks them."""

import dataclasses
import functools
import inspect
import math
import numbers
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import flax.struct
import jax
import numpy as np
from jax.tree_util import Partial

from espjax.errors import InputError, match_name, unknown

T = TypeVar("T")
LARGEST_INT = 2**31 - 1
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_CLASS = "_class"
_LOOSE = (str, list, np.ndarray, jax.Array)
_WORDS = {"true": True, "false": False}
_POINTED = re.compile(r"[1-9]\d{0,2}\.000")  # a thousand in German, but 1 to `float`


@dataclasses.dataclass(frozen=True)
class Rule:
    """Which values a setting takes."""

    kind: type  # bool, int, float, str, tuple (of ints), np.ndarray, or a Python object's
    doc: str = ""
    low: float = -math.inf
    high: float = math.inf
    above: float = -math.inf
    choices: Collection[str] = ()
    optional: bool = False
    schedule: bool = False  # a function of the step's number will do for the number

    def read(self, path: str, value: Any) -> Any:
        """`value` as this setting's type. Text is parsed, so `"1e5"` is a valid integer."""
        text = value.strip() if isinstance(value, str) else None
        if self.optional and (value is None or (text or "").lower() == "none"):
            return None
        if self.choices and (text is not None or self.kind is str):
            return match_name(f"{path} value", value, self.choices)
        if self.schedule and callable(value):  # as a pytree with no leaves, it passes through jit
            return value if isinstance(value, Partial) else Partial(value)
        plain = self.kind in (bool, int, float, str, tuple, np.ndarray)
        if not plain and (
            callable(value) or (self.kind is not object and isinstance(value, self.kind))
        ):
            return value
        if self.kind is str and text is not None:
            return value
        if self.kind is bool:
            value = _WORDS.get(text.lower(), value) if text else value
            if isinstance(value, bool | np.bool_):
                return bool(value)
        if self.kind in (int, float):
            return self._number(path, value, self.kind)
        if self.kind is tuple:
            return tuple(self._number(path, item, int) for item in _items(path, value))
        if self.kind is np.ndarray:
            items = np.array(_items(path, value), object)
            return np.array([self._number(path, item) for item in items.flat]).reshape(items.shape)
        raise InputError(f"{path}={value!r:.60} is not {self.wanted}.")

    @property
    def wanted(self) -> str:
        """The valid values, in words."""
        kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
        kinds |= {tuple: "a list of whole numbers", np.ndarray: "a list of numbers"}
        words = kinds.get(self.kind, "a callable Python object")
        if self.choices:
            named = ", ".join(self.choices)
            words = f"one of {named}" if self.kind is str else f"one of {named}, or {words}"
        limits = {"above": self.above, "at least": self.low, "at most": self.high}
        bounds = [f"{word} {limit:,}" for word, limit in limits.items() if math.isfinite(limit)]
        return ", ".join(
            [words, *bounds] + ["or a schedule"] * self.schedule + ["or none"] * self.optional
        )

    def _number(self, path: str, value: Any, kind: type = float) -> Any:
        if isinstance(value, str):
            value = value.replace("\N{MINUS SIGN}", "-")
            if re.search(r"\d,\d", value) or (kind is int and _POINTED.fullmatch(value.strip())):
                raise InputError(
                    f"{path}={value!r:.60} is not {self.wanted}; write one number with no "
                    "thousands separator, and a point for any decimals."
                )
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        valid = self.low <= number <= self.high and number > self.above
        if not valid or (kind is int and not number.is_integer()):
            raise InputError(f"{path}={value!r:.60} is not {self.wanted}.")
        largest = LARGEST_INT if kind is int else _LARGEST_FLOAT
        if abs(number) > largest:
            raise InputError(
                f"{path}={value!r:.60} does not fit in 32 bits; the limit is {largest:,}."
            )
        return kind(number)


def split_list(path: str, text: str) -> list[str]:
    """The items of a typed list of numbers, such as `64,64`, `64 64` or `[64, 64]`.

    Args:
        path: What the list is for, to name it in errors.
        text: The list. `[]` is an empty one.

    Returns:
        Each item's text.

    Raises:
        InputError: An item is empty, or a comma may be a part of one number. That is so before
            a leading zero (`1,024`), and in a bare `1,500`, which as a list is `[1, 500]`.
    """
    inner = text.strip().strip("[]()")
    items = inner.replace(",", " ").split()
    if not text.strip() or re.search(r"^\s*,|,\s*,", inner):
        raise InputError(f"{path}={text!r:.60} lacks an item; write a list such as [1, 2], or [].")
    if re.search(r"\d[,\s]0\d", inner) or re.fullmatch(r"[1-9],\d{3}", text.strip()):
        raise InputError(
            f"{path}={text!r:.60} may be one number or several. Write a number with no thousands "
            "separator (1500, 0.05), and a list with no leading zeros, as in [1, 500]."
        )
    return items


def _items(path: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        return split_list(path, value)
    return list(value) if np.iterable(value) else [value]


class Holder(flax.struct.PyTreeNode):
    """A pytree of settings whose class is a part of its structure.

    JAX takes two dataclasses with the same fields for the same structure, so `jit` could run a
    subclass with the program of its parent.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        cls.__annotations__ = {**inspect.get_annotations(cls), _CLASS: type}
        own = flax.struct.field(pytree_node=False, default=cls, repr=False, kw_only=True)
        setattr(cls, _CLASS, own)
        super().__init_subclass__(**options)


def setting(
    default: Any, doc: str, *, static: bool = False, kind: type | None = None, **limits: Any
) -> Any:
    """Declare a setting, as a field of an agent or a loop. It can then be set, swept and tuned.

    Args:
        default: its value, whose type is the setting's. With None, give `kind`.
        doc: one sentence, which `espjax list` prints.
        static: whether a number sets a shape, so that each value compiles its own program. Other
            numbers are traced. Flags, words and tuples are always static.
        kind: `bool`, `int`, `float`, `str`, `tuple` for whole numbers, or `object` for a callable.
        **limits: `low` and `high`, which are allowed; `above`, which is not; `choices`, for a word;
            and `optional=True`, which allows None.
    """
    rule = Rule(kind or type(default), doc, **{"optional": default is None, **limits})
    traced = not static and rule.kind in (int, float)
    return flax.struct.field(pytree_node=traced, default=default, metadata={"rule": rule})


def group(default: Any) -> Any:
    """Declare a field that holds further settings, which count as its holder's own."""
    return flax.struct.field(default=default, metadata={"group": True})


def rules(holder: Any) -> dict[str, Rule]:
    """The rule of each setting. A plain field, such as gymnax's, takes its value's type."""
    return {
        field.name: field.metadata.get("rule") or _inferred(value, field.type)
        for field, value in _settings(holder)
    }


def rule_of(holder: Any, name: str) -> Rule | None:
    """One of `rules`, or None if there is no such setting. A large sweep asks this very often."""
    if field := _own_fields(holder.__class__).get(name):
        return field.metadata.get("rule") or _inferred(getattr(holder, name), field.type)
    inner = (rule_of(getattr(holder, group), name) for group in _groups(holder.__class__))
    return next(filter(None, inner), None)


def values(holder: Any) -> dict[str, Any]:
    return {field.name: value for field, value in _settings(holder)}


def replace(holder: T, prefix: str, changes: Mapping[str, Any]) -> T:
    """A copy of `holder` with checked changes. `prefix` names it in errors."""
    if not changes:
        return holder
    checked = {}
    for name, given in changes.items():
        if (rule := rule_of(holder, name)) is None:
            raise unknown("setting", f"{prefix}.{name}", (f"{prefix}.{n}" for n in rules(holder)))
        checked[name] = value = rule.read(f"{prefix}.{name}", given)
        if isinstance(value, np.ndarray):
            old = np.asarray(values(holder)[name])
            if value.shape != old.shape:
                raise InputError(f"{prefix}.{name} needs shape {old.shape}, not {value.shape}.")
            checked[name] = value.astype(old.dtype)
    return _changed(holder, checked)


def checked(holder: T, prefix: str) -> T:
    """`holder` with every declared setting checked, apart from those being traced."""
    concrete = {
        field.name: value
        for field, value in _settings(holder)
        if "rule" in field.metadata and not isinstance(value, jax.core.Tracer)
    }
    return replace(holder, prefix, concrete)


def _settings(holder: Any) -> Iterator[tuple[dataclasses.Field, Any]]:
    """The field and the value of each setting, those of groups included."""
    for field in _fields(holder.__class__):
        value = getattr(holder, field.name)
        yield from _settings(value) if "group" in field.metadata else [(field, value)]


def _changed(holder: Any, changes: Mapping[str, Any]) -> Any:
    own = {name: changes[name] for name in changes.keys() & _own_fields(holder.__class__).keys()}
    own |= {name: _changed(getattr(holder, name), changes) for name in _groups(holder.__class__)}
    return dataclasses.replace(holder, **own) if own else holder


@functools.cache
def _fields(cls: Any) -> tuple[dataclasses.Field, ...]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return tuple(field for field in fields if field.name != _CLASS)


@functools.cache
def _own_fields(cls: Any) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in _fields(cls) if "group" not in field.metadata}


@functools.cache
def _groups(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in _fields(cls) if "group" in field.metadata)


@functools.cache
def _loosely_spelled(cls: Any) -> tuple[tuple[str, Rule, bool], ...]:
    """The name and rule of each static setting or schedule, and whether it is traced."""
    declared = ((f.name, f.metadata) for f in _fields(cls) if "rule" in f.metadata)
    each = ((name, own["rule"], own["pytree_node"]) for name, own in declared)
    return tuple((name, rule, traced) for name, rule, traced in each if rule.schedule or not traced)


def _inferred(value: Any, annotation: Any) -> Rule:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if value.ndim:
            return Rule(np.ndarray)
        value = value.item()
    if isinstance(value, numbers.Real) and annotation in (float, "float"):
        return Rule(float)
    plain = isinstance(value, bool | int | float | str)
    return Rule(type(value)) if plain else Rule(object, optional=True)


def normalize(holder: Any, prefix: str) -> None:
    """Spell the settings of a holder under construction as `replace` would, or refuse them.

    Every pytree operation constructs one, so this reads only what is quick and never traced:
    words and lists in static fields, and schedules.
    """
    for name, rule, traced in _loosely_spelled(holder.__class__):
        value = getattr(holder, name)
        if traced:
            due = callable(value)
        else:
            due = isinstance(value, _LOOSE) and not (type(value) is str and value in rule.choices)
            due = due or (rule.kind is tuple and type(value) is not tuple)
        if due:
            object.__setattr__(holder, name, rule.read(f"{prefix}.{name}", value))


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables, as TOML gives for dotted keys, by their full paths."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat
