"""Short names that tell settings apart."""

import collections
import json
import zlib
from collections.abc import Collection, Mapping, Sequence

from espjax.store.settings_data import Data, Settings, essence

_MOST_PATHS = 3
_LONGEST = 32


def text(value: Data) -> str:
    """A stored value in full, on one line and without control characters."""
    if isinstance(value, dict):
        value = value["object"]
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, separators=(",", ":"))


def exact(value: Data) -> str:
    """As `text`, with the digest of an object's code."""
    coded = isinstance(value, dict) and "code" in value
    return f"{text(value)} (code {value['code']})" if coded else text(value)


def brief(value: Data) -> str:
    """A stored value for a label, in which two values may read the same."""
    if isinstance(value, float):
        return f"{value:g}"
    full = text(value)
    return full if len(full) <= _LONGEST else f"{full[: _LONGEST - 1]}…"


def differing(settings: Sequence[Settings]) -> list[str]:
    """The paths that do not have one value throughout."""
    paths = dict.fromkeys(path for own in settings for path in own)
    values = ((path, [own.get(path) for own in settings]) for path in paths)
    unequal = ((path, own) for path, own in values if own.count(own[0]) < len(own))  # quickly
    return [path for path, own in unequal if len({repr(essence(value)) for value in own}) > 1]


def distinct(settings: Sequence[Settings], first: Collection[str] = ()) -> list[dict[str, str]]:
    """For each of `settings`, what tells it from the others. Paths in `first` are always shown."""
    every = {path: _told_apart(settings, path) for path in sorted(differing(settings))}
    shown = list(every) if len(every) <= _MOST_PATHS else _enough(every, first)
    names = [(path.partition(".")[2] or path).removesuffix(".class") for path in shown]
    if len(set(names)) < len(names):
        names = shown
    more = {"…": ""} if len(shown) < len(every) else {}
    return [
        {name: every[p][row] for name, p in zip(names, shown, strict=True) if p in own} | more
        for row, own in enumerate(settings)
    ]


def joined(name: str, parts: Mapping[str, str]) -> str:
    """A label from a name and what `distinct` gave."""
    words = (key if key == "…" else f"{key}={value}" for key, value in parts.items())
    return " ".join([name, *words])


def _told_apart(settings: Sequence[Settings], path: str) -> list[str]:
    """Each value in brief. Different ones that read the same, such as edited code, get a digest."""
    values = [(brief(own.get(path)), repr(essence(own.get(path)))) for own in settings]
    counts = collections.Counter(short for short, _ in set(values))
    return [
        f"{short.partition('(')[0]}#{zlib.crc32(whole.encode()):08x}"
        if counts[short] > 1
        else short
        for short, whole in values
    ]


def _enough(values: Mapping[str, list[str]], first: Collection[str]) -> list[str]:
    def kinds(chosen: list[str]) -> int:
        return len(set(zip(*(values[path] for path in chosen), strict=True))) or 1

    shown = [path for path in values if path in first]
    for path in values:
        if kinds([*shown, path]) > kinds(shown):
            shown.append(path)
    return shown
