"""Tuning. Its runs are `tiny` ones, in groups of eight or more, so that they share one program."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import numpy as np
import optax
import optuna
import pandas as pd
import pytest
from sweeping import assert_same_bits, contents, write_sweep

import espjax
from espjax import analysis
from espjax.errors import InputError, StoreError
from espjax.store.folder import Folder, Shard
from espjax.store.tuning import TuningFolder
from espjax.sweeps.api import Subject, SweepFile
from espjax.training import programs
from espjax.training.request import settings_data
from espjax.tuning import halving
from espjax.tuning.api import TuningFile, run_study
from espjax.tuning.ranking import ranked
from espjax.tuning.search import Search
from espjax.tuning.study import Study

TOP = "seeds = 4\ntrials = 9\nfresh_seeds = 8"
RATE = "agent.learning_rate = { low = 1e-5, high = 0.1, log = true }"
RANGES = f"[tune]\n{RATE}\nagent.discount = [0.9, 0.99]"
STAGES = ("rung-0", "rung-1", "rung-2", "best")


def write(path, top=TOP, tables=RANGES):
    return write_sweep(path / "tune.toml", top=top, tables=tables)


def study(path, *texts, **named):
    return TuningFile.read(write(path, *texts, **named)).study()


def assert_same_tuning(folder, other):
    for name in ("best.toml", "trials.csv", *(f"{stage}/curves.csv" for stage in STAGES)):
        assert (folder / name).read_bytes() == (other / name).read_bytes()


@pytest.fixture(scope="module")
def whole(cli, tmp_path_factory):
    """A folder that was tuned without a break."""
    path = tmp_path_factory.mktemp("tuning")
    result = cli("tune", write(path), "--out", path / "out")
    assert result.code == 0, result.text
    return path / "out"


def test_each_rung_takes_the_best_of_the_one_before(whole):
    def order(stage):
        curves = pd.read_csv(whole / stage / "curves.csv")
        spaced = curves[curves["step"] > 100] if stage == STAGES[2] else curves
        merits = {
            rate: (rows["eval_return"][rows["step"] == rows["step"].max()].mean(), area)
            for rate, rows in spaced.groupby("agent.learning_rate")
            for area in [rows["eval_return"].mean()]
        }
        return merits, curves["step"].max()

    (first, a), (second, b), (last, c) = map(order, STAGES[:3])

    assert [len(first), len(second), len(last), a, b, c] == [9, 3, 2, 44, 132, 400]
    assert sorted(first[rate] for rate in second) == sorted(first.values())[-3:]
    assert sorted(second[rate] for rate in last) == sorted(second.values())[-2:]
    best = tomllib.loads((whole / "best.toml").read_text())
    assert last[best["set"]["agent"]["learning_rate"]] == max(last.values())


@pytest.mark.cpu_only
def test_the_sweep_file_repeats_the_winner_on_its_fresh_seeds(cli, whole, tmp_path):
    assert cli("sweep", whole / "best.toml", "--out", tmp_path / "again").code == 0

    assert_same_bits(tmp_path / "again", whole / "best")
    assert [run.seed for run in espjax.load(whole)] == list(range(4, 12))


def test_status_and_report_give_the_fresh_score(cli, whole):
    fresh = np.sort(espjax.load(whole / "best").final["eval_return"])
    score = analysis.formatting.number(fresh[2:6].mean())

    for command in ("status", "report"):
        assert score in cli(command, whole).text
    assert "rung-2" in cli("status", whole).text


def test_a_finished_tuning_is_left_as_it_is(cli, whole, tmp_path):
    before = contents(whole)
    assert cli("tune", write(tmp_path), "--out", whole).code == 0
    assert contents(whole) == before


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("trials = 9", "trials = 8", "trials: stored 9, asked 8"),
        ("fresh_seeds = 8", "fresh_seeds = 7", "fresh_seeds: stored 8, asked 7"),
        ("high = 0.1", "high = 0.2", "tune.agent.learning_rate: stored"),
        ("[tune]", "[tune]\nagent.polyak = [0.5, 1]", "tune.agent.polyak: stored null"),
        ("agent.discount = [0.9, 0.99]", "", "tune.agent.discount: stored"),
        ("loop.steps = 400", "loop.steps = 800", "loop.steps: stored 400, asked 800"),
        ("seeds = 4", "seeds = 2", "seeds: stored [0, 1, 2, 3], asked [0, 1]"),
    ],
)
def test_a_changed_file_is_refused_by_its_difference(cli, whole, tmp_path, old, new, named):
    file, before = write(tmp_path), contents(whole)
    file.write_text(file.read_text().replace(old, new))

    result = cli("tune", file, "--out", whole)

    assert result.code == 1 and named in result.text
    assert contents(whole) == before


def test_sweeps_and_tunings_keep_to_their_own_folders_and_files(cli, whole, tmp_path):
    assert "holds a tuning" in cli("sweep", whole / "best.toml", "--out", whole).text
    assert "holds the runs" in cli("tune", write(tmp_path), "--out", whole / "best").text
    assert "espjax tune" in cli("sweep", write(tmp_path), "--out", tmp_path / "out").text


@pytest.mark.cpu_only
def test_after_a_kill_it_resumes_to_the_same_winner(cli, spawn, whole, tmp_path):
    command = "tune", write(tmp_path), "--out", tmp_path / "out", "--checkpoint-seconds", 0
    with spawn(*command) as process:
        for line in process.stdout:
            if line.startswith("Training 12 runs"):  # the second rung
                os.kill(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert "Repeat the tuning command" in cli("status", tmp_path / "out").text
    assert "no winner yet" in cli("report", tmp_path / "out").text

    assert cli(*command).code == 0

    assert_same_tuning(tmp_path / "out", whole)


@pytest.mark.cpu_only
def test_a_shard_does_the_shares_of_those_that_never_start(whole, tmp_path):
    run_study(study(tmp_path), tmp_path / "out", shard="2/3")
    assert_same_tuning(tmp_path / "out", whole)


@pytest.mark.cpu_only
def test_a_shard_waits_for_a_live_one_and_takes_over_when_it_dies(whole, tmp_path, monkeypatch):
    rung = Folder(tmp_path / "out/rung-0")
    own = study(tmp_path)
    own.store(TuningFolder(tmp_path / "out"))
    held, waiting = contextlib.ExitStack(), Event()
    held.enter_context(rung.claim(Shard(1, 2)))
    monkeypatch.setattr(halving.time, "sleep", lambda _: waiting.set())

    with ThreadPoolExecutor(1) as pool:
        tuned = pool.submit(run_study, own, tmp_path / "out", shard="0/2")
        try:
            assert waiting.wait(120) and not (tmp_path / "out/rung-1").exists()
            with pytest.raises(StoreError, match="Shard 0/2 is training"):
                run_study(study(tmp_path), tmp_path / "out")
        finally:
            held.close()
        tuned.result()

    assert_same_tuning(tmp_path / "out", whole)


@pytest.mark.cpu_only
def test_a_local_slurm_task_finds_the_same_winner(cli, whole, tmp_path):
    import submitit  # noqa: F401  Its import resets logging, which `cli` would not survive.

    result = cli("slurm", write(tmp_path), "--out", tmp_path / "out", "--local")

    assert result.code == 0 and "on fresh seeds" in result.text
    assert_same_tuning(tmp_path / "out", whole)


@pytest.mark.cpu_only
def test_tpe_learns_in_rounds_and_resumes_with_no_new_program(whole, tmp_path):
    def stop(rows):
        if rows["run"].max() >= 12:  # the second round
            raise ZeroDivisionError

    def tpe(out=None, **options):
        return run_study(study(tmp_path, f'{TOP}\nsampler = "tpe"'), out, **options)

    compiled, unbroken = programs._compiled.cache_info().misses, tpe()
    with pytest.raises(ZeroDivisionError):
        tpe(tmp_path / "out", callback=stop)

    pd.testing.assert_frame_equal(tpe(tmp_path / "out").trials, unbroken.trials)
    rounds = json.loads((tmp_path / "out/tuning.json").read_text())["rounds"]
    assert list(map(len, rounds)) == [3, 3, 3]
    assert programs._compiled.cache_info().misses - compiled <= 1  # a round's narrower vmap


def test_tpe_draws_near_the_best(tmp_path):
    own = study(tmp_path, 'trials = 60\nsampler = "tpe"')

    def misses(draws):
        return np.array([abs(np.log10(draw["agent.learning_rate"]) + 4) for draw in draws])

    own.draw_round(dict(enumerate(misses(own.draws).argsort().argsort())))

    first, second = map(misses, own.record.rounds)
    assert np.median(second) < np.median(first) / 2


def test_tpe_gets_the_trials_in_the_order_of_their_age(tmp_path, monkeypatch):
    own, given = study(tmp_path, 'trials = 12\nsampler = "tpe"'), []
    monkeypatch.setattr(optuna.Study, "add_trials", lambda _, trials: given.extend(trials))
    first = own.draws

    own.draw_round({0: 3, 1: 1, 2: 4, 3: 1})

    assert [trial.params for trial in given] == first
    assert [trial.value for trial in given] == [3, 1, 4, 1]


@pytest.fixture
def scoring(monkeypatch):
    """`scoring(f)` gives each trial the return `f(steps, discount)`, and trains nothing."""

    def use(score):
        def train(self, stage, what, request):
            rows = [
                {"run": run, "step": e.loop.steps, **e.settings}
                | {"eval_return": score(e.loop.steps, e.agent.discount), "diverged": False}
                for run, e in enumerate(request.resolved)
            ]
            return SimpleNamespace(curves=pd.DataFrame(rows)), [[row["run"]] for row in rows]

        monkeypatch.setattr(halving._Halving, "_train", train)

    return use


DISCOUNTS = [n / 20 for n in range(1, 21)]


@pytest.mark.parametrize("best", [[0.65], [0.3, 0.65]])
def test_tied_trials_go_on_together_whatever_their_order(tiny, scoring, best):
    scoring(lambda steps, discount: 0.0 if steps < 400 else 1.0 + (discount in best))
    for values in (DISCOUNTS, DISCOUNTS[::-1]):
        tuned = espjax.tune(tiny(), {"agent.discount": values}, progress=False)
        assert tuned.settings == {"agent.discount": best[0]}
        assert tuned.trials.groupby("rung").size().tolist() == [20, 20, 20]
        assert tuned.trials.query("rung == 2 and place == 1")["agent.discount"].tolist() == best


@pytest.mark.parametrize(("score", "reason"), [(0.0, "the same return"), (np.nan, "that diverged")])
def test_a_tuning_without_a_winner_says_so_in_its_status(
    cli, tiny, scoring, tmp_path, score, reason
):
    scoring(lambda *_: score)
    with pytest.raises(InputError, match=f"{reason}.* none wins"):
        espjax.tune(tiny(), {"agent.discount": DISCOUNTS}, out=tmp_path, progress=False)
    text = cli("status", tmp_path).text
    assert reason in text and "resume" not in text and not (tmp_path / "best.toml").exists()


@pytest.mark.parametrize("sizes", [[512, 64], [64, 512]])
def test_invalid_combinations_are_skipped(tiny, sizes):
    ranges = {"loop.batch_size": sizes, "loop.buffer_size": [128, 1024]}
    own = Study(Subject(tiny(), tiny().set), {}, Search.read(ranges, {}), [0])
    assert {tuple(own.point(draw).values()) for draw in own.draws} == {
        (64, 128),
        (64, 1024),
        (512, 1024),
    }
    assert ["loop.batch_size=512" in reason for reason in own.skipped.values()] == [True]
    with pytest.raises(InputError, match=r"loop\.batch_size=512"):
        espjax.tune(tiny(), {"loop.batch_size": [512, 1024]})


@pytest.mark.cpu_only
def test_more_trials_and_fresh_seeds_give_what_a_new_tuning_would(cli, tmp_path):
    def tune(trials, fresh_seeds):
        top = f"seeds = 4\ntrials = {trials}\nfresh_seeds = {fresh_seeds}\nrungs = [1]"
        result = cli("tune", write(tmp_path, top), "--out", out)
        assert result.code == 0, result.text
        return [(out / name).read_text() for name in ("best.toml", "trials.csv", "best/curves.csv")]

    out = tmp_path / "new"
    expected = tune(8, 16)
    out = tmp_path / "extended"
    former = tune(1, 8)
    tune(8, 8)

    assert tune(8, 16) == expected
    assert (out / "former-best-1/best.toml").read_text() == former[0]
    assert (out / "former-best-1/curves.csv").read_text() == former[2]
    assert " won. " in cli("status", out).text


def test_a_stored_winner_stays_if_another_only_ties_with_it(cli, whole, scoring, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    before, discount = contents(out / "best"), espjax.load(whole)[0].experiment.agent.discount
    scoring(lambda _, own: float(own == discount))

    tuned = run_study(study(tmp_path), out, progress=False)

    assert len(tuned.trials.query("rung == 2 and place == 1")) > 1
    assert contents(out / "best") == before and not list(out.glob("former*"))
    assert " tied, and trial " in cli("status", out).text


def test_a_diverged_trial_is_last_and_listed(tiny, tmp_path):
    ranges = {"agent.learning_rate": [1e30, 1e-3]}

    tuned = espjax.tune(tiny(), ranges, seeds=4, fresh_seeds=8, out=tmp_path / "out")

    assert tuned.settings == {"agent.learning_rate": 1e-3}
    assert tuned.trials[["trial", "diverged"]].to_numpy().tolist() == [[1, 0], [0, 4]]
    (written,) = SweepFile.read(tmp_path / "out/best.toml").request().resolved
    assert settings_data(written) == settings_data(tiny().set(tuned.settings))
    with pytest.raises(InputError, match="diverged, so none wins"):
        espjax.tune(tiny(), {"agent.learning_rate": [1e30, 1e31]}, seeds=4)


@pytest.mark.parametrize(
    ("objective", "order"), [("final", [2, 7, 1, 3, 5, 4]), ("area", [3, 2, 7, 1, 5, 4])]
)
def test_ties_go_to_the_other_objective_and_then_to_the_rung_before(objective, order):
    returns = {  # by trial: two evaluations of each of two seeds
        4: [[500, np.nan], [np.nan, np.nan]],
        5: [[500, 500], [500, np.inf]],
        7: [[100, 500], [100, 500]],
        1: [[100, 500], [100, 500]],
        2: [[100, 500], [300, 500]],
        3: [[500, 500], [500, 400]],
    }
    rows = [
        {"run": 2 * trial + seed, "step": step, "eval_return": value, "diverged": np.isnan(value)}
        for trial, seeds in returns.items()
        for seed, curve in enumerate(seeds)
        for step, value in enumerate(curve)
    ]
    runs = {trial: [2 * trial, 2 * trial + 1] for trial in returns}

    earlier = dict.fromkeys(returns, 2) | {7: 1}

    table = ranked(pd.DataFrame(rows), runs, [], objective, earlier).set_index("trial")

    assert list(table.index) == order
    assert table.loc[3, ["final", "area"]].tolist() == [450, 475]
    assert table["diverged"].tolist() == [0, 0, 0, 0, 1, 2]


def test_draws_fill_their_ranges_and_never_repeat(tmp_path):
    def points(trials, ranges):
        own = study(tmp_path, f"trials = {trials}", f"[tune]\n{ranges}")
        return [tuple(own.point(draw).values()) for draw in own.draws]

    decades = np.floor(np.log10(points(33, RATE)))
    assert np.unique(decades[1:], return_counts=True)[1].tolist() == [8, 8, 8, 8]
    small = "agent.target_period = { low = 1, high = 3 }\nagent.double_q = [true, false]"
    grid = [(period, double) for period in (1, 2, 3) for double in (True, False)]
    assert points(27, small) == grid
    assert len(set(points(5, small)) & set(grid)) == 5


def test_rungs_that_are_too_short_or_drop_nothing_are_left_out(tmp_path):
    late = f"loop.warmup_steps = 100\n{RANGES}"
    assert study(tmp_path, tables=late).record.rungs == [133, 400]
    assert study(tmp_path, "trials = 4").record.rungs == [133, 400]
    assert study(tmp_path, "trials = 2").record.rungs == [400]
    with pytest.raises(InputError, match="rung of 40 steps is too short"):
        study(tmp_path, "rungs = [0.1, 1]", late)


def test_text_stays_text_in_the_sweep_file(tmp_path):
    text = '; "\\ é \x7f\n; [grid]\nS . G\n'
    (tmp_path / "map.txt").write_text(text, encoding="utf-8")
    file = tmp_path / "tune.toml"
    file.write_text(
        'algorithm = "q_learning"\nenv = "GridWorld-v0"\nvariant = "replay"\n'
        f'[set]\nenv.map = "@map.txt"\nloop.warmup_steps = "none"\n[tune]\n{RATE}'
    )
    own = TuningFile.read(file).study()
    best = own.experiment.set(point := own.point(own.draws[0]))

    TuningFolder(tmp_path / "out").save_winner(halving.sweep_file(own, best, point))

    (written,) = SweepFile.read(tmp_path / "out/best.toml").request().resolved
    assert written.env.params.map == text and settings_data(written) == settings_data(best)


def test_your_own_objects_and_classes_get_no_sweep_file(tmp_path):
    class DQN(espjax.agents.DQN):
        """It has the name and the settings of ours."""

    own = study(tmp_path)
    for best in (
        own.experiment.set({"agent.optimizer": optax.sgd}),
        own.experiment.replace(agent=DQN()),
    ):
        with pytest.raises(InputError, match=r"object of your own|no preset"):
            halving.sweep_file(own, best, {})


@pytest.mark.parametrize(
    ("top", "ranges", "cause"),
    [
        ("", "", "nothing to tune"),
        ("", "agent.discount = { low = 0.9, high = 0.5 }", "not below high"),
        ("", "agent.discount = { low = 0, high = 1, log = true }", "must be above 0"),
        ("", "agent.discount = { low = 0.5, high = 2 }", "agent.discount=2.0 is not"),
        ("", "agent.discount = { low = 0.5, high = nan }", "agent.discount.high=nan"),
        ("", "agent.discount = { low = 0.5 }", "has no high"),
        ("", "agent.discount = { low = 0.5, hihg = 1 }", "did you mean 'high'"),
        ("", "agent.discount = { uniform = [0.5, 1] }", "A range is { low"),
        ("", "agent.discount = 0.9", "not a list"),
        ("", "agent.discount = []", "empty list"),
        ("", "agent.discount = [0.9, 0.9]", "twice"),
        ("", "learning_rate = { low = 0.1, high = 1 }", "did you mean 'agent.learning_rate'"),
        ("", "agent.target_period = { low = 0.5, high = 9 }", "not a whole number"),
        ("", "agent.activation = { low = 0, high = 1 }", "choose from elu"),
        ("", "agent.hidden = [[8], [16]]", "both set and swept"),
        ("", "loop.steps = [400, 800]", "cannot be tuned"),
        ("", "env.gravity = { low = 1, high = 9 }", "env.gravity cannot be tuned"),
        ("", "loop.eval_steps = [10, 500]", "loop.eval_steps cannot be tuned"),
        ("", f"{RATE}\ntrials = 3", "above the first [table]"),
        ("", f"{RATE}\n[grid]\nagent.discount = [0.9]", "ranges under [tune]"),
        ("trials = 0", RATE, "trials=0"),
        ("trails = 9", RATE, "did you mean 'trials'"),
        ('objective = "speed"', RATE, "choose from area, final"),
        ("rungs = [0.5, 0.25]", RATE, "rising shares"),
        ("keep = 1", RATE, "at most 0.5"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(cli, tmp_path, top, ranges, cause):
    result = cli("tune", write(tmp_path, top, f"[tune]\n{ranges}"), "--out", tmp_path / "out")
    assert result.code == 1 and cause in result.text
    assert not (tmp_path / "out").exists()


def test_a_missing_extra_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "espjax[tune]" in cli("tune", write(tmp_path), "--out", tmp_path / "out").text


def test_the_best_of_a_sweep_comes_with_its_experiment(whole):
    for source in (whole / "rung-1", espjax.load(whole / "rung-1")):
        table = analysis.best(source)
        (row,) = table.itertuples()
        assert f"learning_rate={row.experiment.agent.learning_rate:g}" in row.setting
        for export in (analysis.to_csv, analysis.to_latex, analysis.to_markdown):
            assert "experiment" not in export(table).lower()
