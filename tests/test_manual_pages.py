"""The built manual, opened from a disk in a browser."""

import subprocess
import sys
from pathlib import Path

import pytest
from browser import browser  # noqa: F401

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def visit(site, browser):  # noqa: F811
    """Open a page, which must need no network and cause no error."""
    problems = []

    def open_page(name, width):
        page = browser.new_page(viewport={"width": width, "height": 700})
        page.on("pageerror", lambda error: problems.append(error))
        page.route("http*://**", lambda route: (problems.append(route.request.url), route.abort()))
        page.goto((site / name).as_uri())
        return page

    yield open_page
    assert not problems


def test_the_search_the_sidebar_and_the_logo_work(site, visit):
    page = visit("docs/tuning.html", 1300)

    page.mouse.move(150, 400)
    page.mouse.wheel(0, 5000)
    last_link = "[...document.querySelectorAll('.md-nav--primary > ul > li')].at(-1)"
    page.wait_for_function(f"{last_link}.getBoundingClientRect().bottom <= innerHeight")

    page.get_by_role("textbox", name="Search").press_sequentially("flatbuffers")
    page.locator(".md-search-result__link[href*='policies.html']").first.click()
    assert page.locator("h1").inner_text().startswith("Using a trained policy")

    page.locator("header .md-logo").click()
    assert page.url == (site / "index.html").as_uri()


def test_a_phone_shows_every_cell_of_a_table_with_its_heading(visit):
    page = visit("docs/performance.html", 390)
    table = page.locator("table:has(td[data-label])").first
    headings = table.locator("th").all_text_contents()
    cells = table.locator("tbody tr").first.locator("td").all()

    assert len(headings) >= 3
    for heading, cell in zip(headings, cells, strict=True):
        box = cell.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390
        assert heading in cell.evaluate("cell => getComputedStyle(cell, '::before').content")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_commands_usage_is_as_one_types_it(visit):
    text = visit("docs/reference/commands.html", 1300).locator("article").inner_text()
    assert "espjax report [OPTIONS] DIR...\n" in text
