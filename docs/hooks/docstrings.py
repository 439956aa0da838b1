"""Completes the docstrings for the reference, from what the source says once elsewhere.

- A field is described by the comment beside or above it, and a setting by its help text.
- A method that overrides another has its arguments.
- The `Args:` of a module's or a package's docstring are those that its functions share.
"""

import dataclasses
import itertools
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from espjax.settings import Holder

_SETTINGS = runpy.run_path(str(Path(__file__).with_name("settings_page.py")))
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
_CODE_OR_SHAPE = re.compile(r"`[^`]*`|(?<![\w\]])(\[[\w\s,.*+×-]*\])(?![(\[])")


class Complete(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        objects = list(_walk(pkg))
        for each in objects:
            if each.docstring:  # Markdown would take a shape for a link, or its stars for emphasis
                each.docstring.value = _shapes_as_code(each.docstring.value)
        for each in objects:
            if each.is_function and each.docstring:
                _add_arguments(each)
            elif each.is_class and _imported(each, Holder):
                _add_settings(each)
            elif each.is_class:
                _add_fields(each)
        for module in (each for each in objects if each.is_module and each.docstring):
            shared = griffe.DocstringSectionParameters
            module.docstring.parsed[:] = [
                section for section in module.docstring.parsed if not isinstance(section, shared)
            ]


def described(item: Any) -> dict[str, str]:
    """What an object's docstring says of each argument or field."""
    kinds = griffe.DocstringSectionParameters, griffe.DocstringSectionOtherParameters
    sections = item.docstring.parsed if item.docstring else ()
    listed = (s for s in sections if isinstance(s, (*kinds, griffe.DocstringSectionAttributes)))
    return {entry.name.strip("*"): entry.description for s in listed for entry in s.value}


def arguments(function: griffe.Function) -> list[griffe.Parameter]:
    return [p for p in function.parameters if p.name.strip("_") not in ("self", "cls", "")]


def fields(cls: griffe.Class) -> list[griffe.Attribute]:
    """Those that the class itself declares, other than settings."""
    own = (m for m in cls.members.values() if m.is_attribute and m.annotation and m.name[0] != "_")
    declared = (m for m in own if "instance-attribute" in m.labels)
    return [] if _imported(cls, Holder) else list(declared)


def _add_arguments(function: griffe.Function) -> None:
    known: dict[str, str] = {}
    for source in _sources(function):
        known = described(source) | known
    entries = [
        griffe.DocstringParameter(
            _STARS.get(p.kind, "") + p.name,
            description=known[p.name],
            annotation=p.annotation,
            value=None if p.kind in _STARS else p.default,
        )
        for p in arguments(function)
        if p.name in known
    ]
    sections = function.docstring.parsed
    if {entry.name.strip("*") for entry in entries} - described(function).keys():
        sections[:] = [s for s in sections if not isinstance(s, griffe.DocstringSectionParameters)]
        sections.insert(1, griffe.DocstringSectionParameters(entries))


def _sources(function: griffe.Function) -> Iterator[Any]:
    """Where a function's arguments may be described, nearest first."""
    yield function
    if function.parent.is_class:
        parents = (parent.members.get(function.name) for parent in function.parent.mro())
        yield from filter(None, parents)
    yield function.module
    if function.module.parent:
        yield function.module.parent


def _add_fields(cls: griffe.Class) -> None:
    entries = [
        griffe.DocstringAttribute(field.name, description=comment, annotation=field.annotation)
        for field in fields(cls)
        if field.name not in described(cls) and (comment := _comment(field))
    ]
    if entries:
        sections = _docstring(cls).parsed
        own = next((s for s in sections if isinstance(s, griffe.DocstringSectionAttributes)), None)
        if own:
            own.value += entries
        else:
            sections.append(griffe.DocstringSectionAttributes(entries))


def _add_settings(cls: griffe.Class) -> None:
    rows = [
        f"    | `{field.name}` | {_SETTINGS['shown'](field.default)} "
        f"| {_SETTINGS['meaning'](field)} |"
        for field in dataclasses.fields(_imported(cls, Holder))
        if "rule" in field.metadata
    ]
    if rows:
        head = '??? note "Arguments"\n\n    | Name | Default | Meaning |\n    |---|---|---|'
        _docstring(cls).parsed.append(griffe.DocstringSectionText("\n".join([head, *rows])))


def _comment(field: griffe.Attribute) -> str:
    lines = field.module.lines
    beside = re.sub(r"\s*#\s*(type|noqa):.*", "", lines[field.endlineno - 1]).partition("  # ")[2]
    earlier = (line.strip() for line in reversed(lines[: field.lineno - 1]))
    above = [line[2:] for line in itertools.takewhile(lambda line: line[:1] == "#", earlier)]
    return _shapes_as_code(beside or " ".join(reversed(above)))


def _imported(cls: griffe.Class, parent: type) -> type | None:
    """The class itself, if it descends from `parent`."""
    if any(each.name == parent.__name__ for each in cls.mro()):
        return griffe.dynamic_import(cls.path)
    return None


def _docstring(cls: griffe.Class) -> griffe.Docstring:
    cls.docstring = cls.docstring or griffe.Docstring("", parent=cls)
    return cls.docstring


def _shapes_as_code(text: str) -> str:
    return _CODE_OR_SHAPE.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def _walk(item: Any) -> Iterator[Any]:
    yield item
    for member in item.members.values():
        if not member.is_alias and not item.is_function:
            yield from _walk(member)
