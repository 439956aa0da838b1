"""Telling apart runs that have the same settings and other code, and joining those that moved."""

import collections
import json
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from espjax.store.code import OF_THE_TASK, PROGRAMS, Code
from espjax.store.plan import Plan
from espjax.store.settings_data import Settings, unshaped

Place = tuple[int, int]  # a plan's index, and one of its configs


class _Record(NamedTuple):
    code: Code | None
    probed: str  # the settings for which its probes were taken


def corrections(plans: Sequence[Plan]) -> dict[Place, Settings]:
    """What a report must add to the settings of each config.

    `env.code` and `code` tell edited code from the original. `env` and `algorithm` give one name to
    the same code in several modules.
    """
    found: dict[Place, Settings] = collections.defaultdict(dict)
    if len(plans) > 1:  # A single plan never holds two versions of its code.
        _compare(plans, "env", "env.code", OF_THE_TASK, _is_of_task, found)
        _compare(plans, "algorithm", "code", PROGRAMS, lambda path: True, found)
    return found


def _is_of_task(path: str) -> bool:
    return path.partition(".")[0] == "env" and path not in ("env.features", "env.shaping.class")


def _compare(
    plans: Sequence[Plan],
    name: str,
    path: str,
    programs: Collection[str],
    counts: Callable[[str], bool],
    found: dict[Place, Settings],
) -> None:
    """Compare these programs among the configs that agree in the settings that count."""

    def key(number: int, config: int) -> str:
        identity = plans[number].identity(config)
        identity["mark"] = found[number, config].get("env.code")
        identity["env"] = unshaped(identity["env"])
        return json.dumps({p: v for p, v in identity.items() if counts(p)}, sort_keys=True)

    groups: dict[str, dict[Place, _Record]] = collections.defaultdict(dict)
    for number, plan in enumerate(plans):
        for config in range(len(plan.configs)):
            code = plan.code_of(config)
            probed = key(number, code.configs[0]) if code else ""
            groups[key(number, config)][number, config] = _Record(code, probed)
    for group in groups.values():
        versions = _versions(group, programs)
        for mark, places in versions.items():
            known = [place for place in places if group[place].code]
            names = (getattr(plans[n].bases[plans[n].configs[c].base], name) for n, c in known)
            shared = {name: min(names)} if known else {}
            for place in places:
                found[place] |= shared if place in known else {}
                found[place] |= {path: mark} if len(versions) > 1 else {}


def _versions(group: dict[Place, _Record], programs: Collection[str]) -> dict[str, list[Place]]:
    """The places of each version of the code, by a short mark."""

    def mark(code: Code) -> str:
        digests = [code.digests[min(code.digests)].get(name) for name in programs]
        return f"{zlib.crc32(repr(digests).encode()):08x}"

    def agree(one: _Record, other: _Record) -> bool:
        assert one.code and other.code
        code = one.code if one.probed == other.probed else one.code._replace(probes={})
        return code.first_difference(other.code, programs) is None

    marks = {place: mark(record.code) for place, record in group.items() if record.code}
    examples = {own: group[place] for place, own in marks.items()}
    joined: dict[str, list[str]] = {}
    for own in sorted(examples):
        fits = (k for k, of in joined.items() if all(agree(examples[own], examples[m]) for m in of))
        joined.setdefault(next(fits, own), []).append(own)
    versions = {key: [p for p in marks if marks[p] in members] for key, members in joined.items()}
    # An older folder has no record. It goes with the others, unless they disagree themselves.
    if unknown := [place for place in group if place not in marks]:
        versions.setdefault(min(versions) if len(versions) == 1 else "unknown", []).extend(unknown)
    return versions
