"""`espjax explain` and `espjax watch`: what they print and write, and the page in a browser."""

import csv
import dataclasses
import json
import os
import shutil

import jax
import numpy as np
import pytest
from gymnax.environments.classic_control import CartPole
from matplotlib.figure import Figure
from PIL import Image

import espjax
from espjax import api
from espjax.analysis import decisions
from espjax.envs import Env, EnvBatch, features
from espjax.explanations.episode import Episode, play
from espjax.explanations.review import Review
from espjax.explanations.text import number
from espjax.figures import drawings
from espjax.figures.decision import decision_figure, picture
from espjax.figures.episode_page import episode_page
from espjax.store import files
from espjax.training.request import Request

HOSTILE = ("</script><b>", "=1+1", r"$\frac$", "<img src=x onerror=alert(1)>", "{{ 7 * 7 }}")
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """Runs 0 and 1 diverge. Runs 2 and 3 are sound."""
    out = tmp_path_factory.mktemp("explained") / "runs"
    rates = [(0, {"agent.learning_rate": rate}) for rate in (1e30, 1e-3)]
    api.run_request(Request([tiny("esp_dqn")], rates, [0, 1]), out, progress=False)
    return out


@pytest.fixture(scope="module")
def written(cli, folder):
    outs = [f"--out={folder.parent / f'why.{kind}'}" for kind in ("html", "json", "csv", "png")]
    result = cli("explain", folder, "--every-step", *outs)
    assert result.code == 0, result.text
    return " ".join(result.text.split()), json.loads((folder.parent / "why.json").read_text())


@pytest.fixture(scope="module")
def hostile(tiny):
    """A review with three actions and twenty features, some of whose names look like code."""
    names = [*HOSTILE, *(f"feature {index}" for index in range(15))]
    chosen = features.each(names, lambda step: step.reward * np.ones(20))
    experiment = tiny("esp_dqn", "MountainCar-v0", features=chosen)
    state = jax.jit(experiment.agent.init, static_argnums=1)(jax.random.key(0), experiment.env.spec)
    observations = np.random.default_rng(0).uniform(-0.07, 0.07, (4, 2)).astype(np.float32)
    return Review(espjax.Run(0, 0, 0, experiment, state), Episode(EnvBatch(observations, None)))


@pytest.fixture(scope="module")
def visit():
    """Open a file in Chromium. Any error, dialog or request for another file fails the tests."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    trouble = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(offline=True)
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))

        def open_file(path):
            page.goto(path.as_uri())
            page.wait_for_selector("#rows tr")
            return page

        yield open_file
        browser.close()
    assert not trouble


def test_the_command_prints_the_widest_gap_of_the_first_sound_run(written):
    text, records = written
    widest = max(records, key=lambda record: record["q_gap"])
    assert "leaving out 2 that diverged" in text and widest["run"] == 2
    assert f"Step {widest['time']}, where the Q gap is widest" in text
    assert widest["sentence"] in text
    assert all(name in text for name in widest["feature_names"])
    assert widest["measured_error"] == [0] * 8 and widest["gvf_discounts"] == [0.9] * 8
    assert len(widest["verdicts"]) == 8 and widest["post_hoc"] is False


def test_the_exports_hold_what_explain_returns(written, folder):
    _, records = written
    why = espjax.explain(espjax.load(folder)[2], [record["observation"] for record in records])
    assert [record["contributions"] for record in records] == why.contributions.tolist()
    assert [record["msx"] for record in records] == why.msx.tolist()
    table = files.from_csv((folder.parent / "why.csv").read_text())
    assert table["contributions"].to_numpy() == pytest.approx(why.contributions.ravel())
    assert table["feature"].tolist() == list(why.feature_names) * len(records)
    assert table["time"].unique().tolist() == list(range(len(records)))
    assert Image.open(folder.parent / "why.png").width > 1000


def test_measured_differences_follow_the_order_of_the_actions(written, cli, folder, tmp_path):
    first, out = written[1][1], tmp_path / "one.json"
    swapped = ["--preferred", first["other_name"], "--other", first["preferred"]]
    result = cli("explain", folder, "--at", 1, *swapped, "--measure", "--out", out)
    assert "does not prefer" in result.text and np.any(first["measured_delta"])
    measured = json.loads(out.read_text())["measured_delta"]
    assert measured == pytest.approx(-np.array(first["measured_delta"]), abs=1e-4)


def test_an_observation_is_explained_alone(cli, folder):
    result = cli("explain", folder, "--run", 3, "--observation", "-0.5,0,0.1,1")
    assert repr(espjax.explain(espjax.load(folder)[3], [-0.5, 0, 0.1, 1])) in result.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain --seed 1", "2 runs have seed 1; pick one:\n  --run 1: esp_dqn"),
        ("explain --seed 7", "no seed 7, only 0, 1"),
        ("explain --run 9", "runs 0 to 3"),
        ("explain --run 0", "diverged by step 100"),
        ("explain --step 7", "no policy at step 7"),
        ("explain --at 9999", "outside steps 0 to"),
        ("explain --preferred 1 --other 1", "the same action"),
        ("explain --preferred 2", "actions 0 to 1"),
        ("explain --observation 1,2", "shape (2,), but this agent reads (4,)"),
        ("explain --observation 0,nan,0,0", "holds nan at index [1]"),
        ("explain --observation left", "not a list of numbers"),
        ("explain --observation 0,0,0,0 --measure", "environment's state"),
        ("explain --observation 100,0,50,0", '"cart position" is 100'),
        ("explain --worst 1", "not in a stored audit"),
        ("explain --features nonsense", "Unknown env.features"),
        ("explain --opponent scripted", "no second player"),
        ("explain --out why.docx", "end it in .html"),
        ("explain --vary x", "add --what-if"),
        ("explain --what-if jump", "Unknown action 'jump'"),
        ("summarize --out all.csv", "end it in .html"),
        ("watch --out why.mp4", "end it in .gif"),
        ("watch --run 1", "diverged"),
    ],
)
def test_a_bad_request_gets_a_message(cli, folder, arguments, message):
    result = cli(*arguments.split(), folder)
    assert result.code == 1 and message in result.text


def test_what_if_gives_a_change_that_the_agent_acts_on(cli, folder, tmp_path):
    run, out = espjax.load(folder)[2], tmp_path / "why.json"
    result = cli("explain", folder, "--at", 0, "--what-if", 1 - play(run).action[0], "--out", out)
    record = json.loads(out.read_text())
    assert run.act(record["what_if"]["observation"]) == record["other"] != record["preferred"]
    assert record["what_if"]["sentence"] in " ".join(result.text.split())


@pytest.mark.parametrize(
    ("command", "states"),
    [("summarize {0}", "critical"), ("compare {0} {0} --run 2 --run 3", "worst")],
)
def test_a_report_is_one_page_for_a_keyboard_and_a_phone(
    cli, visit, folder, tmp_path, command, states
):
    outs = [f"--out={tmp_path / f'all.{kind}'}" for kind in ("html", "json", "png")]
    result = cli(*command.format(folder).split(), *outs)
    assert result.code == 0, result.text
    found = json.loads((tmp_path / "all.json").read_text())[states]
    page = visit(tmp_path / "all.html")
    assert page.text_content("#report p") in " ".join(result.text.split())
    assert page.text_content("#sentence") == found[0]["sentence"]
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    assert page.evaluate("document.activeElement.textContent") == "state 1"
    assert page.text_content("#sentence") == found[1]["sentence"]
    page.keyboard.press("Enter")
    assert page.text_content("#sentence") == found[0]["sentence"]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1280, "height": 720})
    assert Image.open(tmp_path / "all.png").height > 400


def test_a_policy_is_not_compared_with_itself(cli, folder):
    assert "the same policy" in cli("compare", folder, folder).text


def test_watch_writes_a_frame_for_each_step(cli, folder, tmp_path):
    result = cli("watch", folder, "--out", tmp_path / "run.gif", "--fps", 10)
    animation = Image.open(tmp_path / "run.gif")
    assert f"A greedy episode: {animation.n_frames} steps" in result.text
    assert animation.info["duration"] == 100


def test_the_page_is_driven_by_keyboard(visit, written, folder):
    records = written[1]
    widest = sorted(records, key=lambda record: -record["q_gap"])
    page = visit(folder.parent / "why.html")
    assert page.text_content("#sentence") == widest[0]["sentence"]
    opening = page.get_attribute("#scene", "src")

    page.keyboard.press("2")
    assert page.text_content("#clock") == f"step {widest[1]['time']}"
    assert page.get_attribute("#scene", "src") != opening
    page.wait_for_function("scene.complete && scene.naturalWidth > 0")
    page.focus("#time")
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    page.focus("#other")  # a list leaves the shortcuts alone
    page.keyboard.press("ArrowRight")
    assert page.text_content("#sentence") == records[2]["sentence"]
    marked = page.locator("[data-role=MSX] th").all_text_contents()
    expected = np.array(records[2]["feature_names"])[records[2]["msx"]].tolist()
    assert [name.rpartition(" (")[0] for name in marked] == expected
    assert page.locator("#rows .verdict").all_text_contents() == records[2]["verdicts"]

    page.keyboard.press("s")
    assert page.text_content("#sentence").startswith("The agent does not prefer")
    measured = page.locator("#rows td:nth-child(4)").all_text_contents()
    assert measured == [number(-value, signed=True) for value in records[2]["measured_delta"]]
    page.keyboard.press("s")  # a second swap leaves no pair pinned
    assert page.get_attribute("#reset", "aria-disabled") == "true"
    page.keyboard.press("s")
    page.focus("#reset")
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.id") == "reset"
    assert page.text_content("#sentence") == records[2]["sentence"]
    page.keyboard.press("p")
    page.wait_for_function("clock.value != 'step 2'")


def test_the_page_links_exports_and_fits_a_phone(visit, written, folder):
    records, page = written[1], visit(folder.parent / "why.html")

    def doubt(record):
        wrong = np.subtract(record["delta"], record["measured_delta"])
        return np.abs(wrong * record["theta"]).sum()

    page.keyboard.press("d")
    assert page.text_content("#clock") == f"step {max(records, key=doubt)['time']}"
    page.evaluate("location.hash = 'step=3'")
    page.wait_for_function("clock.value == 'step 3'")
    assert page.locator("#values dd").all_text_contents() == [
        *map(number, records[3]["observation"])
    ]
    with page.expect_download() as download:
        page.click("#csv")
    table = files.from_csv(download.value.path().read_text())
    exact = np.ravel([record["contributions"] for record in records])
    assert table["contributions"].to_numpy() == pytest.approx(exact, rel=0.05)

    page.set_viewport_size({"width": 360, "height": 700})
    page.click("#next")
    page.click("#link")
    assert page.locator("#address input").is_visible()
    assert page.input_value("#address input").endswith("why.html#step=4")
    unlabelled = """[...document.querySelectorAll("#rows td:not(.verdict):not(:empty)")]
        .filter((cell) => getComputedStyle(cell, "::before").content === "none").length"""
    assert page.evaluate(unlabelled) == 0 and page.locator("#rows .side").first.is_visible()
    assert page.locator("#rows .timeline").count() == np.count_nonzero(records[4]["measured_delta"])
    assert (
        page.locator("#total b").first.is_visible()
        and page.locator("#rows .bar").first.is_visible()
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1280, "height": 720})


def test_the_page_compares_any_two_actions_and_keeps_names_as_text(visit, hostile, tmp_path):
    html = episode_page(hostile, opening=3, title=HOSTILE[0])
    assert HOSTILE[0] not in html and HOSTILE[3] not in html
    files.write(tmp_path / "page.html", html)
    page = visit(tmp_path / "page.html")
    worth = page.locator("#rows .worth > :first-child").all_text_contents()
    gap = float(page.text_content("#total .worth b"))
    assert page.locator("#rows th").last.text_content() == "4 others" and len(worth) == 17
    assert sum(map(float, worth)) == pytest.approx(gap, rel=0.02)
    page.click("#more")
    for pair in [(0, 1), (1, 0), (2, 0), (1, 2)]:
        page.select_option("#preferred", str(pair[0]))
        page.select_option("#other", str(pair[1]))
        why = espjax.explain(hostile.run, hostile.episode.position.observation[3], *pair)
        assert page.text_content("#sentence") == why.sentence
        names = page.locator("#rows th").all_text_contents()
        worth = page.locator("#rows .worth > :first-child").all_text_contents()
        expected = dict(zip(why.feature_names, why.contributions.tolist(), strict=True))
        assert dict(zip(names, map(float, worth), strict=True)) == pytest.approx(expected, 6e-3)
    assert HOSTILE[0] in page.text_content("header") and page.locator("img").count() == 1


def test_names_stay_text_in_the_csv_and_the_figure(hostile):
    why = hostile.decisions().why[0]
    rows = csv.DictReader(files.to_csv(decisions.table(why)).splitlines())
    assert [row["feature"] for row in rows][:2] == ["</script><b>", "'=1+1"]

    why = dataclasses.replace(why, feature_names=HOSTILE * 4)
    figure = decision_figure(why, hostile.run.experiment.env, hostile.episode.at(0))
    assert picture(figure, "pdf").startswith(b"%PDF")
    svg = picture(figure, "svg").decode()
    assert "</script>" not in svg and "4 other features" in svg
    hatched = [bar.get_width() for bar in figure.axes[2].patches if bar.get_hatch() == "////"]
    assert hatched == pytest.approx(sorted(why.contributions[why.msx], reverse=True))


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("CartPole-v1", "theta"),
        ("Acrobot-v1", "joint_angle2"),
        ("MountainCar-v0", "position"),
        ("MountainCarContinuous-v0", "position"),
        ("Pendulum-v1", "theta"),
    ],
)
def test_a_drawing_follows_the_state(name, field):
    env = Env.create(name)
    shapes = jax.eval_shape(env.gymnax.reset, jax.random.key(0), env.params)[1]
    rest = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def pixels(state):
        figure = Figure((2, 1.5))
        drawings.draw_position(figure.add_subplot(), env, EnvBatch(None, state))
        return picture(figure, "raw")

    assert pixels(rest) == pixels(rest) != pixels(rest.replace(**{field: 0.3}))


def test_an_environments_own_drawing_comes_first_and_the_observation_last():
    class Drawn(CartPole):
        def draw(self, ax, state, params):
            ax.text(0, 0, f"{state} at {params.gravity:g}")

    def drawn(env, observation, state):
        ax = Figure().add_subplot()
        drawings.draw_position(ax, Env.create(env), EnvBatch(observation, state))
        return [text.get_text().strip() for text in ax.texts], ax.images

    assert drawn(Drawn(), None, "rest")[0] == ["rest at 9.8"]
    assert drawn(Drawn(), np.arange(4.0), None)[0][-2:] == ["pole spin", "3"]
    board = np.zeros((10, 10, 4), bool)
    board[1, 2, 0] = board[3, 4, 1] = True
    colours = drawn("Breakout-MinAtar", board, "any")[1][0].get_array()
    assert len({tuple(colours[place]) for place in [(0, 0), (9, 9), (1, 2), (3, 4)]}) == 3
