"""Reports over folders whose returns are made up, so that every answer is known."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from browser import browser  # noqa: F401
from made_up import ODD, RATES, notes, write
from matplotlib.figure import Figure

from espjax import analysis, figures
from espjax.errors import InputError
from espjax.runs import Runs
from espjax.store.folder import Folder

UNEVEN = [0, 10, 100, 500, 1000]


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
    assert "8 runs are copies" in notes(folders)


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
    with pytest.raises(InputError, match=r"ppo on Pole.* no evaluation at step 500 .*--step 998"):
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
    empty = write(tmp_path / "empty", at=UNEVEN, reached=lambda seed: 0)
    full = write(tmp_path / "full")
    for arguments, reason in [
        ([tmp_path / "none"], "does not exist"),
        ([empty], "No run has been evaluated"),
        ([empty, "--out", empty / "plan.json"], "not an HTML file"),
        ([empty, "--export", empty / "plan.json"], "is a file"),
        ([full, "--step", "1" * 23], "longest budget, which is 1,000"),
        ([full, "--step", "1" * 400], "longest budget, which is 1,000"),
        ([full, "--label", "Ours"], "not NAME=TEXT"),
        ([full, "--label", "dqm=Ours"], "did you mean 'dqn'"),
        ([full, "--label", "dqn= "], "not a name"),
        ([full, "--label", "dqn=A", "--label", "dqn=B"], "twice for dqn"),
        ([full, "--threshold", "1,000"], "not a return"),
        ([full, "--threshold", "nan"], "not a return"),
        ([full, "--threshold", "Pale=3"], "did you mean 'Pole'"),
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


def test_status_loads_no_jax(tmp_path):
    code = (
        "import sys; from espjax.cli.status import status; status(sys.argv[1]); "
        "assert not {'jax', 'scipy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, write(tmp_path)]).returncode == 0


def test_runs_that_never_reach_the_threshold_count_as_the_slowest(tmp_path):
    # Seed s has the return 100 s at the end, half of that at step 500, and a tenth at step 100.
    def score(seed):
        return np.nan if seed == 0 else 100 * seed

    write(tmp_path, score, seeds=range(9), at=UNEVEN, seconds=lambda step, seed: 3 + step / 100)
    (row,) = analysis.speed(tmp_path, threshold=65).itertuples()  # 100, 100, 500 × 5, 1000, never
    assert (row.seeds, row.reached, row.steps_low, row.steps, row.steps_high) == (
        9,
        8,
        100,
        500,
        1000,
    )
    assert (row.seconds, row.runs_at_once) == (5, 9)  # without the 3 seconds before step 0
    assert not hasattr(row, "seconds_low")  # its seeds share one clock
    table = analysis.speed(tmp_path, {"Pole": 550})
    assert table[["reached", "steps_low", "steps"]].to_numpy().tolist() == [[3, 1000, np.inf]]
    assert "| not reached | [1,000, not reached] |" in analysis.to_markdown(table)


@pytest.mark.parametrize("evaluations", [20, 7, 5])
def test_more_evaluations_make_no_method_look_faster(tmp_path, evaluations):
    def folder(name, count):
        at = np.linspace(0, 1000, count + 1).astype(int).tolist()
        return write(tmp_path / name, lambda seed: 100, name, at=at)

    fine, coarse = folder("fine", evaluations), folder("coarse", 4)
    assert analysis.speed([fine, coarse], threshold=27)["steps"].tolist() == [500, 500]
    assert analysis.speed(fine, threshold=27)["steps"].item() < 500


def test_a_large_sweep_lists_its_best_settings_first(cli, tmp_path):
    timed = {"at": UNEVEN, "seconds": lambda step, seed: step / 100, "seeds": range(2)}
    write(tmp_path, lambda seed, rate: rate, grid={"agent.rate": range(41)}, **timed)
    speeds = cli("report", tmp_path).text.partition("Median time")[2].splitlines()
    assert " ".join(speeds[3].split()) == "dqn rate=40 2 2 1,000 too few seeds 10.00 82"


def test_a_spike_between_the_shared_evaluations_does_not_count(tmp_path):
    def spiky(step, seed):
        return 100.0 * (step in (100, 1000))

    fine = write(tmp_path / "fine", at=[0, 100, 490, 1000], eval_return=spiky)
    coarse = write(tmp_path / "coarse", algorithm="ppo", at=[0, 500, 1000], eval_return=spiky)
    assert analysis.speed([fine, coarse], threshold=100)["steps"].tolist() == [1000, 1000]


def test_small_returns_keep_their_digits_in_every_table(cli, tmp_path):
    folders = [write(tmp_path / str(n), lambda _, n=n: n / 1e4, f"m{n}") for n in (1, 2)]
    for text in (cli("report", *folders).text, analysis.to_latex(analysis.comparison(folders))):
        assert "0.0001000" in text and "0.0002000" in text
    assert analysis.comparison(folders)["best"].tolist() == [False, True]


def test_each_seed_has_its_own_curve_and_tied_scores_a_plain_axis(tmp_path):
    one = write(tmp_path / "one", lambda seed: np.nan if seed == 0 else seed)
    (panel,) = figures.seed_curves(one).axes
    assert [line.get_ydata()[-1] for line in panel.lines] == list(range(8))
    assert [line.get_marker() == "x" for line in panel.lines] == [True] + [False] * 7

    tied = [write(tmp_path / name, lambda _: 500, name) for name in ("dqn", "ppo")]
    (figure := figures.profiles(tied)).to_bytes("svg")
    assert figure.axes[0].xaxis.get_offset_text().get_text() == ""
    assert "500" in [tick.get_text() for tick in figure.axes[0].get_xticklabels()]


def test_the_default_threshold_is_near_the_best_of_each_world(tmp_path):
    def folder(name, final, **options):
        return write(tmp_path / name, lambda seed: final, name, at=UNEVEN, **options)

    folders = [folder("a", 200), folder("b", 100), folder("c", 10, fixed={"env.gravity": 1})]
    table = analysis.speed([*folders, folder("flat", 0, env="Other")])
    assert list(table["threshold"]) == pytest.approx([180, 180, 9])
    assert list(table["steps"]) == [1000, np.inf, 1000] and "seconds" not in table


def test_the_area_weighs_steps_and_is_over_the_same_ones_for_all(tmp_path):
    def late(step, seed):
        return {0: 0, 10: 100, 100: 100, 500: 0, 1000: 0}[step] + seed

    early = write(tmp_path / "early", at=UNEVEN, eval_return=late)
    long = write(tmp_path / "long", lambda seed: 30, "ppo", steps=3000, at=[0, 800, 1600, 3000])
    table = analysis.area([early, long])
    assert list(table["iqm"]) == pytest.approx([(500 + 9000 + 20000) / 1000 + 3.5, 5])
    assert table.loc[0, "low"] < table.loc[0, "iqm"] < table.loc[0, "high"]
    assert table[["from_step", "to_step"]].to_numpy().tolist() == [[0, 1000]] * 2
    # An old folder starts late, and nothing is made up for it.
    old = write(tmp_path / "old", lambda seed: np.nan if seed < 3 else 1, "sac", at=[500, 1000])
    assert list(analysis.area([long, old])["iqm"]) == pytest.approx([7.5, -np.inf])


def test_labels_name_folders_algorithms_and_environments(cli, tmp_path):
    folders = [write(tmp_path / f"rate={n}", fixed={"agent.rate": n}) for n in (1, 2)]
    rival = write(tmp_path / "rival", algorithm="ppo")
    names = [f"{folders[0]}/=λ=1", f"{folders[1]}=λ=2", "ppo=PPO", "Pole=The pole"]
    options = [word for name in names for word in ("--label", name)]
    text = cli("report", *folders, rival, *options, "--threshold", "Pole=2.25").text
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert any(row.startswith("The pole λ=1 λ=2 0.500") for row in rows)
    assert "threshold 2.250:" in text and any(row.startswith("PPO 8 5 ") for row in rows)
    table = analysis.summary({"Ours": folders, "Theirs": rival})
    assert list(table["setting"]) == ["Ours rate=1", "Ours rate=2", "Theirs"]


def test_figures_draw_any_metric_on_the_users_axes(tmp_path):
    def sold(step, seed):
        return seed + step if step else np.nan

    sweep = write(tmp_path / "sweep", grid=RATES, at=UNEVEN, info_sold=sold)
    runs = analysis.collect({"_a $x$": sweep, "without": write(tmp_path / "other", at=UNEVEN)})
    figure = Figure()
    curves, dots, line, profile, panel = figure.subplots(5)
    assert figures.learning_curves(runs, "info_sold", ax=curves) is figure
    figures.spread(runs, "info_sold", ax=dots)
    figures.sensitivity(runs, "info_sold", ax=line)
    figures.profiles(runs, metric="info_sold", ax=profile)
    figures.losses(runs, metric="info_sold", ax=panel)
    figure.savefig(tmp_path / "figure.png")

    assert [list(own.get_ydata()) for own in curves.lines] == [[13.5, 103.5, 503.5, 1003.5]] * 3
    assert list(panel.lines[0].get_ydata()) == [13.5, 103.5, 503.5, 1003.5]
    assert list(dots.lines[0].get_xdata()) == list(range(1000, 1008))
    assert list(line.lines[0].get_ydata()) == [1003.5] * 3
    assert profile.get_xlim() == pytest.approx((1004, 1007), abs=0.1)  # the seeds held out
    assert curves.get_legend().texts[0].get_text() == r"_a \$x\$ rate=0.1"
    assert len(figure.axes) == 5 and not figure.legends
    assert [ax.get_title() for ax in figures.losses(runs).axes] == ["loss", "info_sold"]
    with pytest.raises(InputError, match="did you mean 'info_sold'"):
        figures.spread(runs, "info_sol")
    with pytest.raises(InputError, match="one for each environment: here 1"):
        figures.learning_curves(runs, ax=[curves, dots])


def test_an_export_removes_what_is_left_of_the_last_one_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(figures.paper.PaperFigure, "to_bytes", lambda *_: b"quickly")
    first = write(tmp_path / "first", lambda seed: np.nan if seed == 0 else 1, env="brax/ant")
    second, out = figures.Report(write(tmp_path / "second")), tmp_path / "paper"
    assert out / "curves-brax-ant.pdf" in figures.Report(first).export(out)
    own = {out / "diverged.md", out / "curves-mine.pdf"}
    for path in own:
        path.write_text("My own work")

    assert {*second.export(out), *own} == set(out.glob("[!.]*"))

    next(out.glob(".*")).unlink()  # as an earlier version left it
    with pytest.raises(InputError, match=r"earlier report.*diverged\.md"):
        second.export(out)


@pytest.fixture(scope="module")
def written(cli, tmp_path_factory):
    """The page and the files for a sweep with a diverged run, and a rival with an odd name."""
    root = tmp_path_factory.mktemp("report")

    def score(seed, rate):
        return np.nan if (seed, rate) == (0, 0.3) else seed + 10 * rate

    sweep = write(root / "sweep", score, env=ODD, seeds=range(10), grid=RATES)
    rival = write(root / "rival", algorithm=ODD, env=ODD, fixed={"agent.wide": "w" * 99})
    result = cli("report", sweep, rival, "--out", root / "page.html", "--export", root / "files")
    assert result.code == 0
    return root, result.text


def test_the_command_prints_tables_and_exports_every_format(written):
    root, printed = written
    assert all(text in printed for text in ("dqn rate=0.2", "6.500", ODD, "1 of 38 runs diverged"))
    for kind in ("curves", "seed-curves", "spread", "sensitivity", "losses", "profiles"):
        for suffix, start in {"pdf": b"%PDF", "svg": b"<?xml", "png": b"\x89PNG"}.items():
            (path,) = root.glob(f"files/{kind}*.{suffix}")
            assert path.read_bytes().startswith(start)
    assert b"Type3" not in (root / "files/profiles.pdf").read_bytes()
    assert {path.suffix for path in root.glob("files/best.*")} == {".csv", ".md", ".tex"}
    assert list(pd.read_csv(root / "files/summary.csv")["iqm"]) == [5.5, 6.5, 7.5, 3.5]
    each_seed = pd.read_csv(root / "files/seeds.csv").query("setting == 'dqn rate=0.3'")
    assert list(each_seed["score"]) == [-np.inf, *range(4, 13)]


def test_every_exported_table_compiles(written, tmp_path):
    if shutil.which("pdflatex") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pdflatex is not on the PATH")
    names = [r"\input{x} 5% #1 ~^", '[a] -- `b` "c"', "*ε-greedy, Δ ≤ 1, naïve"]
    folders = {
        name: write(tmp_path / str(n), lambda seed, n=n: -seed - n) for n, name in enumerate(names)
    }
    tables = [path.read_text() for path in written[0].glob("files/*.tex")]
    tables.append(analysis.to_latex(analysis.comparison(folders)))
    tables.append(analysis.to_latex(pd.DataFrame({"iqm": [-2e-7, 3e12]})))
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n\n".join([start, *tables, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout
    assert len(tables) == 12 and r"\textbf{$-$3.500" in tables[-2]


def test_the_page_shows_everything_in_a_browser_with_no_other_file(written, browser):  # noqa: F811
    page, requests, messages = browser.new_page(viewport={"width": 400, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    address = (written[0] / "page.html").as_uri()
    page.goto(address)

    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert not messages
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 6
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.locator("b").count() == 0
    assert page.locator("h1 + p").inner_text().startswith(f"On {ODD}, dqn is clearly best")
    assert "--export" in page.locator("body > p").nth(1).inner_text()
    # Figures have text of 8 points, which a phone must show at 9 pixels or more.
    scales = page.evaluate("[...document.images].map(i => i.width / i.naturalWidth)")
    assert 8 * 96 / 72 * min(scales) >= 9
    for cell in page.locator("#speed tbody tr").first.locator("td").all():
        assert cell.evaluate("c => c.getBoundingClientRect().right") <= 400
    assert "95% interval" in page.locator("#summary td").nth(5).evaluate(
        "cell => getComputedStyle(cell, '::before').content"
    )
    assert page.locator("#summary tbody tr").last.locator("td").nth(1).inner_text() == ODD
    assert "0.1; 0.2; 0.3" in page.locator("#settings").inner_text()
    assert "9.8.7" in page.locator("#versions").inner_text()
    assert page.locator("#comparison strong").all_inner_texts()[0].startswith("10.00")
    first = page.locator("#settings td").first
    before = first.bounding_box()["x"]
    assert page.locator("#settings .table").evaluate("e => (e.scrollLeft = 999, e.scrollLeft)") > 0
    assert first.bounding_box()["x"] == pytest.approx(before, abs=1)
    page.get_by_role("link", name="Diverged runs").click()
    assert "dqn rate=0.3" in page.locator(":target").inner_text()
