"""Adds the reference to the site: pages of public names for mkdocstrings, and the command line."""

import importlib
import inspect
import re
from typing import Any

import typer.cli
from mkdocs.structure.files import File, Files

import espjax
from espjax.cli.commands import app

# Each page's title and modules. A module without `__all__` lists its public names after a colon.
PAGES = {
    "training": (
        "Training and explaining",
        "espjax",
        "tuning.halving: Tuned",
        "errors: InputError StoreError",
    ),
    "explanations": (
        "Explanations and audits",
        "explanations.explanation: Explanation",
        "explanations.audit: Audit FeatureAudit WorstState measure",
        "explanations.findings: Finding",
        "explanations.performance: Performance Rival",
        "explanations.counterfactual: Counterfactual",
        "explanations.summary: Summary PolicyMap Imitation",
        "explanations.comparison: Comparison",
        "explanations.situations: Situation",
        "explanations.episode: Episode play",
        "explanations.review: Review",
        "analysis.decisions: table",
        "figures.decision: decision_figure",
        "figures.episode_page: episode_page",
        "figures.overview: overview_page overview_figure",
    ),
    "analysis": ("Tables and figures", "analysis", "figures"),
    "environments": (
        "Environments and features",
        "envs",
        "envs.features: Feature Step terminal indicator regions delta reward each",
        "envs.classic_control:",
        "envs.suites: names",
        "envs.shaping: ShapedReward PotentialShaping",
    ),
    "tasks": (
        "Built-in environments",
        "envs.grid_world: GridWorld GridParams",
        "envs.grid_map: load_map",
        "figures.drawings.grid_world: draw draw_values draw_policy",
        "envs.lunar_lander",
        "figures.drawings.lunar_lander: draw",
        "envs.tug_of_war",
        "figures.drawings.tug_of_war: draw",
        "selfplay: against against_itself match",
    ),
    "agents": ("Agents", "agents"),
    "networks": (
        "Networks",
        "networks",
        "networks.reward: RewardEnsemble Segments",
        "networks.fused:",
    ),
    "loops": (
        "Loops and replay",
        "loops",
        "types: Branches",
        "goals.preferences:",
        "replay",
        "rollout: Policy acting greedy start step unroll evaluate",
    ),
    "ops": (
        "Losses and other mathematics",
        "ops",
        "ops.planning: Solution GVFSolution",
        "mdp: FiniteMDP",
    ),
    "tools": (
        "Presets, files and trackers",
        "presets: defaults tuned_settings",
        "store.demonstrations: read write",
        "store.answers: read",
        "sweeps.tracking: TensorBoard WandB",
        "repeatable: jit",
    ),
}


def public(entry: str) -> tuple[str, list[str]]:
    """The module of one of a page's entries, and its public names."""
    name, colon, listed = entry.partition(":")
    module = espjax if name == "espjax" else importlib.import_module(f"espjax.{name}")
    names = listed.split() if colon else getattr(module, "__all__", dir(module))
    names = [n for n in names if n[0] != "_" and not inspect.ismodule(getattr(module, n))]
    if not colon:  # functions first, and each kind by the alphabet
        names.sort(key=lambda n: (not n[0].islower(), n.lower()))
    return module.__name__, names


def on_config(config: Any) -> None:
    section = next(item["Reference"] for item in config.nav if "Reference" in item)
    pages = [{title: f"docs/reference/{name}.md"} for name, (title, *_) in PAGES.items()]
    section += [{"Command line": "docs/reference/commands.md"}, {"Python API": pages}]


def on_files(files: Files, config: Any) -> None:
    pages = {name: _page(*page) for name, page in PAGES.items()} | {"commands": _commands()}
    for name, text in pages.items():
        files.append(File.generated(config, f"docs/reference/{name}.md", content=text))


def _page(title: str, *entries: str) -> str:
    blocks = [f"# {title}"]
    for entry in entries:
        module, names = public(entry)
        blocks.append(f"::: {module}\n    options: {{members: false, heading_level: 2}}")
        blocks += [f"::: {module}.{name}" for name in names]
    return "\n\n".join(blocks)


def _commands() -> str:
    group: Any = typer.main.get_command(app)
    context = typer.Context(group)
    sections = [
        typer.cli.get_docs_for_click(obj=command, ctx=context, indent=1, call_prefix="espjax")
        for command in group.commands.values()
    ]
    page = "\n".join(["# Command line", *sections])
    page = re.sub(r"(?m)^\$ espjax .*", lambda usage: re.sub("[{}]", "", usage[0]), page)
    return page.replace("* `--help`: Show this message and exit.\n", "")
