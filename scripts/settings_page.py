"""Write docs/settings.md from the settings that the code declares."""

import dataclasses
from pathlib import Path

from espjax import presets, settings
from espjax.store.values import to_data

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
INTRODUCTION = """# Settings

`scripts/settings_page.py` writes this page from the code. The defaults here are the classes' own:
`espjax list ALGORITHM ENV` shows the values after tuning, and the environment's `env.*` settings.
Sweeping a static setting compiles a program for each value.
"""


def fields(holder):
    """Each setting, with the object that holds it."""
    for field in dataclasses.fields(holder) if holder else ():
        if not field.metadata.keys() & {"group", "rule"}:
            continue
        grouped = "group" in field.metadata
        yield from fields(getattr(holder, field.name)) if grouped else [(holder, field)]


def declarations():
    """For each class that first declares settings: their rows, and the algorithms with them."""
    found = {}
    for algorithm, holders in presets.ALGORITHMS.items():
        for part, outermost in zip(("agent", "loop"), holders, strict=True):
            for holder, field in fields(outermost):
                lineage = reversed(type(holder).__mro__)
                owner = next(c for c in lineage if field.name in vars(c).get("__annotations__", ()))
                rows, users = found.setdefault((part, owner), ({}, {}))
                rows[field.name] = row(part, owner.__dataclass_fields__[field.name])
                users[algorithm] = None
    return sorted(found.items(), key=lambda item: item[0][0])


def row(part, field):
    rule: settings.Rule = field.metadata["rule"]
    kind = "traced" if field.metadata["pytree_node"] else "static"
    cells = [f"`{part}.{field.name}`", f"`{to_data(field.default)}`", kind, rule.doc, rule.wanted]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page():
    lines = [INTRODUCTION]
    for (_, owner), (rows, users) in declarations():
        names = "every algorithm" if len(users) == len(presets.ALGORITHMS) else ", ".join(users)
        lines += [f"## {owner.__name__}\n\nFor {names}.\n"]
        lines += ["| Setting | Default | Kind | Meaning | Values |", "|---|---|---|---|---|"]
        lines += [*rows.values(), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
