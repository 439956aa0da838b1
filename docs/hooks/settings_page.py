"""Fills the settings page from the code, when the site is built."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from espjax import presets, settings
from espjax.goals import Imitation, Preferences, SelfPlay
from espjax.store.values import to_data

MARK = "<!-- settings -->"
TITLES = {
    "dqn": "DQN",
    "esp_dqn": "ESP-DQN",
    "dqn_full": "DQN-full",
    "pqn": "PQN",
    "esp_pqn": "ESP-PQN",
    "esp_vine": "ESP on vines",
    "ppo": "PPO",
    "ppo_kl": "PPO with a KL penalty",
    "ppo_rnn": "Recurrent PPO",
    "sac": "SAC",
    "trpo": "TRPO",
    "reinforce": "REINFORCE",
    "actor_critic": "Actor-critic",
    "q_learning": "Q-learning",
    "sarsa": "Sarsa",
    "monte_carlo": "Monte Carlo",
    "esp_table": "ESP-Table",
}
# Settings that many algorithms share, and that stand once.
GOALS = {Imitation: "Demonstrations", Preferences: "Preferences", SelfPlay: "Self-play"}
_HEAD = "| Setting | Default | In the class | Meaning |\n|---|---|---|---|"


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace(MARK, tables()) if MARK in markdown else markdown


def tables() -> str:
    sections: dict[str, dict[str, list[str]]] = {}  # a heading's tables, and who has each
    for algorithm, (agent, loop) in presets.WITH_SELF_PLAY.items():
        title = f"{TITLES.get(algorithm, algorithm)} (`{algorithm}`)"
        found: dict[str, list[str]] = {}
        for holder, row in rows(algorithm):
            heading = next((name for kind, name in GOALS.items() if isinstance(holder, kind)), None)
            if heading or algorithm in presets.ALGORITHMS:
                found.setdefault(heading or title, []).append(row)
        for heading, own in found.items():
            table = "\n".join([_HEAD, *own])
            users = sections.setdefault(heading, {}).setdefault(table, [])
            classes = f"{_link('agents', agent)} with {_link('loops', loop)}"
            users.append(classes if heading == title else f"`{algorithm}`")
    lines = []
    for heading in sorted(sections, key=lambda heading: heading in GOALS.values()):
        lines.append(f"## {heading}")
        for table, users in sections[heading].items():
            everyone = len(users) == len(presets.WITH_SELF_PLAY)
            lines += [f"For {'every algorithm' if everyone else ', '.join(users)}.", table]
    return "\n\n".join(lines)


def rows(algorithm: str) -> Iterator[tuple[Any, str]]:
    """A table row for each of an algorithm's settings, and the object that holds it."""
    untuned = presets.tuned_settings(algorithm, env="")
    for part, outermost in zip(("agent", "loop"), presets.WITH_SELF_PLAY[algorithm], strict=True):
        for holder, field in declared(outermost):
            path, value = f"{part}.{field.name}", getattr(holder, field.name)
            value = field.metadata["rule"].read(path, untuned.get(path, value))
            default, own = shown(value), shown(field.default)
            yield holder, f"| `{path}` | {default} | {own * (own != default)} | {meaning(field)} |"


def declared(holder: Any) -> Iterator[tuple[Any, dataclasses.Field]]:
    """Each setting's field, with the object that holds it."""
    for field in dataclasses.fields(holder) if holder else ():
        if "group" in field.metadata:
            yield from declared(getattr(holder, field.name))
        elif "rule" in field.metadata:
            yield holder, field


def shown(value: Any) -> str:
    """A value as `--set` takes it."""
    return f"`{str(to_data(value)).lower()}`"


def meaning(field: dataclasses.Field) -> str:
    rule: settings.Rule = field.metadata["rule"]
    limits = rule.wanted[0].upper() + rule.wanted[1:]
    static = "" if field.metadata["pytree_node"] else " Static."
    return f"{rule.doc} <small>{limits}.{static}</small>".replace("|", "&#124;")


def _link(package: str, holder: Any) -> str:
    name = f"{package}.{type(holder).__name__}"
    return f"[`{name}`][espjax.{name}]"
