"""The manual's code runs, and its generated page is current."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest

from espjax import presets

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    path.name: BLOCK.findall(path.read_text(encoding="utf-8"))
    for path in sorted(ROOT.glob("docs/*.md"))
}


@pytest.mark.parametrize("page", [name for name, blocks in PAGES.items() if blocks])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)  # dataclasses look their module up
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), vars(module))


@pytest.mark.parametrize("algorithm", presets.ALGORITHMS)
def test_the_settings_page_has_what_an_untuned_pair_gets(algorithm):
    hook = runpy.run_path(str(ROOT / "docs" / "hooks" / "settings_page.py"))
    rows = [row.split(" | ")[:2] for _, row in hook["rows"](algorithm)]
    env = "Reacher-misc" if algorithm == "sac" else "DeepSea-bsuite"
    assert not presets.is_tuned(algorithm, env)
    real = presets.preset(algorithm, env).settings.items()
    assert rows == [[f"| `{p}`", hook["shown"](v)] for p, v in real if not p.startswith("env.")]
    assert algorithm in hook["TITLES"]
