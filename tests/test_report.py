"""Reports over folders whose returns are made up, so that every answer is known."""

import collections
import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from browser import browser  # noqa: F401

from espjax import analysis, figures
from espjax.errors import InputError
from espjax.runs import Runs
from espjax.store.folder import Folder
from espjax.store.plan import Base, Config, Plan

RATES = {"agent.rate": [0.1, 0.2, 0.3]}
ODD = r"=<b>$\oops_{$ & ../x"


def write(
    path,
    score=lambda seed, *values: seed,
    algorithm="dqn",
    env="Pole",
    seeds=range(8),
    steps=1000,
    evaluations=4,
    reached=lambda seed: np.inf,
    fixed=None,
    grid=None,
):
    """A folder whose returns rise in a line to `score`. With NaN, a run diverges half way."""
    grid = grid or {}
    settings = {"loop.steps": steps, "loop.evaluations": evaluations, **(fixed or {})}
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    plan, _ = Plan(versions={"jax": "9.8.7"}, device="abacus").including(
        [Base(algorithm, env, settings)], [Config(0, point) for point in points], seeds
    )
    waves = collections.defaultdict(list)  # runs that stop at the same step share one
    for run, (config, seed) in enumerate(plan.runs):
        final = score(seed, *points[config].values())
        # As on-policy loops do, these fall a little short of their budget.
        for step in np.arange(1, evaluations + 1) * (steps - 4) // evaluations:
            value = 0 if np.isnan(final) and step < steps / 3 else final * step / (steps - 4)
            if step <= reached(seed):
                waves[reached(seed)].append([step, run, value, np.isnan(value), 1 / step])
    folder = Folder(path)
    folder.save_plan(plan)
    for stop, rows in waves.items():
        table = pd.DataFrame(
            sorted(rows), columns=["step", "run", "eval_return", "diverged", "loss"]
        )
        wave = folder.new_wave(table["run"].unique().tolist())
        wave.save_curves(table)
        if stop >= steps:
            wave.finish(plan)
    return path


def notes(runs):
    return " ".join(analysis.notes(runs))


def test_runs_and_their_slices_are_read_like_folders(tmp_path):
    folder = Folder(write(tmp_path, score=lambda seed: seed**2))
    runs = Runs(folder.plan(), folder.waves(), experiment=None)
    pd.testing.assert_frame_equal(analysis.summary(runs), analysis.summary(tmp_path))
    assert analysis.summary(runs).loc[0, "iqm"] == (4 + 9 + 16 + 25) / 4
    assert analysis.summary(runs[:3]).loc[0, "seeds"] == 3
    assert "too few seeds" in notes(runs[:3])
    with pytest.raises(InputError, match="DataFrame is not runs"):
        analysis.summary(runs.curves)


def test_folders_pool_their_seeds_and_count_each_once(tmp_path):
    stopped = write(tmp_path / "a", seeds=range(6), reached=lambda seed: 500 if seed > 3 else 1000)
    folders = [stopped, write(tmp_path / "b", seeds=range(4, 12)), stopped]
    (row,) = analysis.summary(folders).itertuples()
    assert (row.seeds, row.unfinished, row.iqm) == (12, 0, 5.5)
    assert "8 runs repeat" in notes(folders)


def test_one_algorithm_with_other_settings_gets_other_labels(tmp_path):
    folders = [
        write(tmp_path / str(n), lambda seed, n=n: seed + n, fixed={"agent.hidden": [n, n]})
        for n in (16, 64)
    ]
    names = ["dqn hidden=[16,16]", "dqn hidden=[64,64]"]
    assert list(analysis.summary(folders)["setting"]) == names
    (row,) = analysis.improvement(folders).itertuples()
    assert [row.method, row.over, row.probability] == [*names, 0]


def test_diverged_runs_rank_last_and_are_listed(tmp_path):
    write(tmp_path, score=lambda seed: np.nan if seed > 5 else seed)
    (row,) = analysis.summary(tmp_path).itertuples()
    assert (row.seeds, row.diverged, row.iqm, row.low) == (8, 2, 1.5, -np.inf)
    assert analysis.diverged(tmp_path)[["seed", "step"]].to_numpy().tolist() == [[6, 498], [7, 498]]
    assert "2 of 8 runs diverged" in notes(tmp_path)
    assert analysis.diverged(analysis.collect(tmp_path, step=250)).empty


def test_unfinished_runs_are_counted_and_not_scored(tmp_path):
    write(tmp_path, reached=lambda seed: {0: 0, 1: 750}.get(seed, 1000))
    (row,) = analysis.summary(tmp_path).itertuples()
    assert (row.seeds, row.unfinished, row.iqm) == (6, 2, 4.5)
    assert analysis.unfinished(tmp_path)[["seed", "step"]].to_numpy().tolist() == [[0, 0], [1, 747]]
    assert "2 of 8 runs are unfinished" in notes(tmp_path)
    curve = figures.learning_curves(tmp_path).axes[0].lines[0].get_ydata()
    assert curve == pytest.approx([1, 2, 3, 4.5])  # of seeds 1 to 7, and at the end of 2 to 7


def test_different_budgets_are_compared_only_at_a_shared_step(tmp_path):
    short = write(tmp_path / "short", lambda seed: 10 + seed / 10)
    long = write(tmp_path / "long", lambda seed: 15, "ppo", steps=2000, evaluations=6)
    assert analysis.improvement([short, long]).empty
    assert "not compared: Pole steps=1000; Pole steps=2000" in notes([short, long])
    with pytest.raises(InputError, match="same budget"):
        figures.profiles([short, long])

    cut = analysis.collect([short, long], step=1000)
    assert list(analysis.summary(cut)["iqm"]) == pytest.approx([10.35, 7.5])
    assert list(analysis.improvement(cut)["probability"]) == [1]
    with pytest.raises(InputError, match=r"ppo on Pole.* no evaluation at step 500 .*332 or 665"):
        analysis.collect([short, long], step=500)
    with pytest.raises(InputError, match="dqn on Pole, with a budget of 1,000"):
        analysis.collect([short, long], step=2000)


def test_each_curve_keeps_its_own_evaluation_points(tmp_path):
    folders = [write(tmp_path / str(n), evaluations=n) for n in (2, 3)]
    lines = figures.learning_curves(folders).axes[0].lines
    assert [list(line.get_xdata()) for line in lines] == [[498, 996], [332, 664, 996]]


def test_the_best_setting_is_scored_on_seeds_that_did_not_choose_it(tmp_path):
    def score(seed, rate):
        return {0.1: (5, 5), 0.2: (9, 1), 0.3: (2, 99)}[rate][seed >= 5]

    sweep = write(tmp_path / "sweep", score, seeds=range(10), grid=RATES)
    (row,) = analysis.best(sweep).itertuples()
    assert (row.setting, row.best_of, row.seeds, row.iqm) == ("dqn rate=0.2", 3, 5, 1)
    (row,) = analysis.best(analysis.collect(sweep, choose_on=[8, 9])).itertuples()
    assert (row.setting, row.seeds) == ("dqn rate=0.3", 8)
    rival = write(tmp_path / "rival", lambda seed: 3, "ppo")
    assert list(analysis.improvement([sweep, rival])["probability"]) == [0]


def test_no_best_is_chosen_from_one_seed_or_among_different_worlds(tmp_path):
    single = write(tmp_path / "single", seeds=[0], grid=RATES)
    assert analysis.best(single).empty
    assert "no best setting yet" in notes(single)
    assert analysis.best(write(tmp_path / "worlds", grid={"env.gravity": [1, 9]})).empty


def test_environments_are_normalised_before_they_are_pooled(tmp_path):
    finals = {("dqn", "A"): 2, ("ppo", "A"): 4, ("dqn", "B"): 600, ("ppo", "B"): 1000}
    folders = [
        write(tmp_path / "".join(pair), lambda seed, final=final: final, *pair)
        for pair, final in finals.items()
    ]
    table = analysis.aggregate(folders, ranges={"A": (0, 10), "B": (0, 1000)})
    assert list(table["iqm"]) == pytest.approx([0.4, 0.7])
    # By default from the first evaluation of the worse method to the last of the better.
    assert list(analysis.aggregate(folders)["iqm"]) == pytest.approx([(3 / 7 + 9 / 17) / 2, 1])
    assert list(analysis.improvement(folders)["task"]) == ["A", "B", "mean of 2"]


def test_sensitivity_puts_each_setting_in_its_place(tmp_path):
    grid = {"agent.rate": [3, 1, 2], "agent.size": [20, 10]}
    cells = write(tmp_path / "two", lambda seed, rate, size: rate + size, grid=grid)
    image = figures.sensitivity(cells).axes[0].images[0]
    assert image.get_array().tolist() == [[11, 12, 13], [21, 22, 23]]
    line = write(tmp_path / "one", lambda seed, rate: -rate, grid={"agent.rate": [3, 1, 2]})
    assert list(figures.sensitivity(line).axes[0].lines[0].get_ydata()) == [-1, -2, -3]
    three = write(tmp_path / "three", grid=grid | {"agent.kind": ["a", None]}, seeds=[0])
    assert [ax.get_xlabel() for ax in figures.sensitivity(three).axes] == [*grid, "agent.kind"]


@pytest.mark.parametrize(
    "options", [{"score": lambda *_: np.nan, "evaluations": 1}, {"reached": lambda seed: 300}]
)
def test_a_page_is_made_when_no_run_has_a_return(tmp_path, options):
    html = figures.Report(write(tmp_path, grid=RATES, **options)).html()
    assert "24 of 24 runs" in html


def test_bad_commands_are_refused_with_the_reason(cli, tmp_path):
    empty = write(tmp_path / "empty", reached=lambda seed: 0)
    for arguments, reason in [
        ([tmp_path / "none"], "does not exist"),
        ([empty], "No run has been evaluated"),
        ([empty, "--out", empty / "plan.json"], "not an HTML file"),
        ([empty, "--export", empty / "plan.json"], "is a file"),
    ]:
        result = cli("report", *arguments)
        assert result.code == 1
        assert reason in result.text


def test_a_report_imports_no_environment_and_none_of_the_users_code(tmp_path):
    write(tmp_path, algorithm="this:factory", fixed={"agent.network": {"object": "this:Net"}})
    code = (
        "import sys, espjax.figures as f; assert 'matplotlib' not in sys.modules; "
        "f.Report(sys.argv[1]).items; "
        "assert not {'gymnax', 'this', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 0


@pytest.fixture(scope="module")
def written(cli, tmp_path_factory):
    """The page and the files for a sweep with a diverged run, and a rival with an odd name."""
    root = tmp_path_factory.mktemp("report")

    def score(seed, rate):
        return np.nan if (seed, rate) == (0, 0.3) else seed + 10 * rate

    sweep = write(root / "sweep", score, env=ODD, seeds=range(10), grid=RATES)
    rival = write(root / "rival", algorithm=ODD, env=ODD)
    result = cli("report", sweep, rival, "--out", root / "page.html", "--export", root / "files")
    assert result.code == 0
    return root, result.text


def test_the_command_prints_tables_and_exports_every_format(written):
    root, printed = written
    assert all(text in printed for text in ("dqn rate=0.2", "6.500", ODD, "1 of 38 runs diverged"))
    for kind in ("curves", "spread", "sensitivity", "losses", "profiles"):
        for suffix, start in {"pdf": b"%PDF", "svg": b"<?xml", "png": b"\x89PNG"}.items():
            (path,) = root.glob(f"files/{kind}*.{suffix}")
            assert path.read_bytes().startswith(start)
    assert b"Type3" not in (root / "files/profiles.pdf").read_bytes()
    assert {path.suffix for path in root.glob("files/best.*")} == {".csv", ".md", ".tex"}
    assert list(pd.read_csv(root / "files/summary.csv")["iqm"]) == [5.5, 6.5, 7.5, 3.5]


def test_the_page_shows_everything_in_a_browser_with_no_other_file(written, browser):  # noqa: F811
    page, requests, messages = browser.new_page(viewport={"width": 400, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    address = (written[0] / "page.html").as_uri()
    page.goto(address)

    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert not messages
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 5
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.locator("b").count() == 0
    assert page.locator("#summary tbody tr").last.locator("td").nth(1).inner_text() == ODD
    assert "0.1; 0.2; 0.3" in page.locator("#settings").inner_text()
    assert "9.8.7" in page.locator("#versions").inner_text()
    page.get_by_role("link", name="Diverged runs").click()
    assert "dqn rate=0.3" in page.locator(":target").inner_text()
