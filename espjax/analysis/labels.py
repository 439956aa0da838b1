"""Short labels that distinguish one set of settings from the others."""

import collections
import json
import zlib
from collections.abc import Collection, Mapping, Sequence

from espjax.store.settings_data import Data, Settings, essence

_MOST_PATHS = 3  # if more settings differ, a label shows only as many as make it unique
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
    """A stored value, shortened for a label. Two different values may give the same text."""
    if isinstance(value, float):
        return f"{value:g}"
    full = text(value)
    return full if len(full) <= _LONGEST else f"{full[: _LONGEST - 1]}…"


def differing(settings: Sequence[Settings]) -> list[str]:
    """The paths whose values are not all the same."""

    def differs(path: str) -> bool:
        values = [own.get(path) for own in settings]
        if values.count(values[0]) == len(values):  # the usual case, and much quicker to see
            return False
        return len({repr(essence(value)) for value in values}) > 1

    return list(filter(differs, dict.fromkeys(path for own in settings for path in own)))


def distinct(settings: Sequence[Settings], always: Collection[str] = ()) -> list[dict[str, str]]:
    """For each item, the names and values that distinguish it from the others.

    The paths in `always` are shown whenever they differ, even if the label is unique without them.
    """
    every = {path: _short_values(settings, path) for path in sorted(differing(settings))}
    shown = list(every) if len(every) <= _MOST_PATHS else _sufficient_paths(every, always)
    names = [(path.partition(".")[2] or path).removesuffix(".class") for path in shown]
    if len(set(names)) < len(names):
        names = shown
    more = {"…": ""} if len(shown) < len(every) else {}
    return [
        {name: every[p][row] for name, p in zip(names, shown, strict=True) if p in own} | more
        for row, own in enumerate(settings)
    ]


def joined(name: str, parts: Mapping[str, str]) -> str:
    """A label such as `dqn rate=0.1`, from a name and one item of `distinct`."""
    words = (key if key == "…" else f"{key}={value}" for key, value in parts.items())
    return " ".join([name, *words])


def _short_values(settings: Sequence[Settings], path: str) -> list[str]:
    """Each value in brief. A hash is added where two would read the same, as edited code does."""
    values = [(brief(own.get(path)), repr(essence(own.get(path)))) for own in settings]
    counts = collections.Counter(short for short, _ in set(values))
    return [
        f"{short.partition('(')[0]}#{zlib.crc32(whole.encode()):08x}"
        if counts[short] > 1
        else short
        for short, whole in values
    ]


def _sufficient_paths(values: Mapping[str, list[str]], always: Collection[str]) -> list[str]:
    """A few paths whose values distinguish all rows, chosen greedily."""

    def distinct_rows(paths: list[str]) -> int:
        return len(set(zip(*(values[path] for path in paths), strict=True))) or 1

    shown = [path for path in values if path in always]
    for path in values:
        if distinct_rows([*shown, path]) > distinct_rows(shown):
            shown.append(path)
    return shown
