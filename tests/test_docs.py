"""The manual's code runs and does what its text says, and the generated pages are whole."""

import re
import runpy
import sys
import types
from pathlib import Path

import griffe
import jupytext
import pytest

import espjax
from espjax import analysis, presets

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    path.name: BLOCK.findall(path.read_text(encoding="utf-8"))
    for path in sorted(DOCS.glob("*.md"))
    if path.name != "tutorial.md"
}


def hook(name):
    return types.SimpleNamespace(**runpy.run_path(str(DOCS / "hooks" / f"{name}.py")))


@pytest.fixture
def run_code(tmp_path, monkeypatch):
    """Run blocks of code in an empty folder, as one module, and give that module."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)  # dataclasses look their module up

    def run(name, blocks):
        for block in blocks:
            exec(compile(block, name, "exec"), vars(module))
        return module

    return run


@pytest.mark.parametrize("page", [name for name, blocks in PAGES.items() if blocks])
def test_the_code_of_a_page_runs(page, run_code):
    run_code(page, PAGES[page])


def test_the_code_of_the_readme_runs_on_a_small_budget(run_code, monkeypatch):
    def brief(*arguments, **options):
        return presets.preset(*arguments, **options).set({"loop.steps": 2_000})

    monkeypatch.setitem(vars(espjax), "preset", brief)
    blocks = BLOCK.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    assert blocks
    run_code("README.md", blocks)


def test_the_citation_the_changelog_and_a_folder_have_the_packages_version(tiny, cli):
    version = espjax.__version__
    assert cli("--version").text == f"espjax {version}\n"
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert espjax.train(tiny(), progress=False).plan.versions["espjax"] == version


def cells(name):
    return [(cell.cell_type, cell.source) for cell in jupytext.read(DOCS / name).cells]


def test_the_notebook_is_the_tutorial():
    fix = "run: jupytext --to ipynb --update docs/tutorial.md"
    assert cells("tutorial.ipynb") == cells("tutorial.md"), fix


@pytest.mark.cpu_only
def test_the_tutorial_turns_out_as_it_says(run_code, cli):
    code = [source for kind, source in cells("tutorial.ipynb") if kind == "code"]
    seen = run_code("tutorial", code)

    table = analysis.summary([seen.esp, seen.ppo])
    assert len(table) == 2 and table[["iqm", "low", "high"]].notna().all(axis=None)
    assert seen.why.holds and seen.why.contributions.sum() == pytest.approx(seen.why.q_gap, 1e-3)
    assert seen.checked.performance.random.lead > 0

    why, flat = seen.nearly_flat, seen.nearly_flat.feature_names.index("flat batteries")
    assert (why.preferred_name, why.contributions.argmax()) == ("recharge", flat)
    assert (why.verdicts[flat], why.theta[flat]) == ("confirmed", pytest.approx(-5, abs=0.05))

    assert seen.good.verdict == "sound"
    assert "observation hides something that matters" in seen.bad.cause
    assert [worst.observation[0] for worst in seen.bad.worst] == [4] * 10
    assert sum(worst.state.charge < 4 for worst in seen.bad.worst) >= 3
    assert len(seen.swept) == 4 and (seen.swept.final["eval_return"] > 0).all()

    text = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    Path("sweep.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
    assert "288 runs" in cli("sweep", "sweep.toml", "--dry-run").text


@pytest.mark.parametrize("algorithm", presets.ALGORITHMS)
def test_the_settings_page_has_what_an_untuned_pair_gets(algorithm):
    page = hook("settings_page")
    rows = [row.split(" | ")[:2] for _, row in page.rows(algorithm)]
    env = "Reacher-misc" if algorithm == "sac" else "DeepSea-bsuite"
    assert not presets.is_tuned(algorithm, env)
    real = presets.preset(algorithm, env).settings.items()
    assert rows == [[f"| `{p}`", page.shown(v)] for p, v in real if not p.startswith("env.")]
    assert algorithm in page.TITLES


@pytest.fixture(scope="module")
def in_reference():
    reference = hook("reference")
    entries = [entry for _, *entries in reference.PAGES.values() for entry in entries]
    return [f"{module}.{n}" for module, names in map(reference.public, entries) for n in names]


def test_every_public_name_is_in_the_reference(in_reference):
    wanted = set()
    for name in (name for name in dir(espjax) if name[0] != "_"):
        if isinstance(part := getattr(espjax, name), types.ModuleType):
            assert any(path.startswith(f"espjax.{name}.") for path in in_reference), name
            wanted |= {f"espjax.{name}.{each}" for each in getattr(part, "__all__", ())}
        else:
            wanted.add(f"espjax.{name}")
    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        imports = re.findall(r"^from (espjax\S*) import (.*)", page.read_text("utf-8"), re.M)
        wanted |= {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    modules = {path.rpartition(".")[0] for path in in_reference}
    assert wanted - {*in_reference, *modules} == set()


def test_every_name_in_the_reference_has_a_docstring(in_reference):
    package = griffe.load("espjax", search_paths=[ROOT])
    items = {path: package.modules_collection[path] for path in in_reference}
    assert [path for path, item in items.items() if not item.docstring] == []
