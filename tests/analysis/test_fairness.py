"""What reports, `status` and the end of a sweep pool, rank and suggest."""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up import RATES, notes, write
from make_fixture import SETTINGS

import espjax
from espjax import analysis
from espjax.cli import output
from espjax.runs import Runs
from espjax.store.code import Code
from espjax.store.folder import Folder
from espjax.training import trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"


def ending(folder, capsys):
    """What the training command prints last."""
    stored = Folder(folder)
    output.print_summary(Runs(stored.plan(), stored.waves(), experiment=None), folder)
    return capsys.readouterr().out


def rows_of(text):
    return [line.split() for line in text.splitlines() if line.startswith("dqn")]


def follow(cli, *folders):
    """What the report prints with each step that it suggests."""
    steps = re.findall(r"--step (\d+)", cli("report", *folders).text)
    results = [cli("report", *folders, "--step", step) for step in steps]
    assert [result.code for result in results] == [0] * len(steps), results
    return [result.text for result in results]


@pytest.mark.parametrize("differing", ["eval_return", "loss"])
def test_runs_whose_curves_differ_are_not_repeats(tmp_path, differing):
    def folder(name, value, seeds):
        return write(tmp_path / name, seeds=seeds, **{differing: lambda step, seed: value})

    folders = [folder("a", 1.0, range(8)), folder("b", 0.0, range(7, 12))]
    for given in (folders, folders[::-1]):
        table = analysis.summary(given).sort_values("seeds")
        assert list(table["seeds"]) == [5, 8]
        assert differing == "loss" or list(table["iqm"]) == [0, 1]
        assert "not pooled" in notes(given) and "count once" not in notes(given)


def test_edited_code_is_another_setting_and_an_edited_environment_another_task(tmp_path):
    def folder(seeds, path, code, name="own:Thing", algorithm="dqn"):
        fixed = {path: {"object": name, "code": code}}
        return write(tmp_path / f"{path}{seeds}", algorithm=algorithm, seeds=seeds, fixed=fixed)

    first, moved = (
        folder(range(6), "agent.class", "1"),
        folder([6], "agent.class", "1", "new:Thing"),
    )
    table = analysis.summary([first, moved, folder([7, 8], "agent.class", "2")])
    assert list(table["seeds"]) == [7, 2] and table["setting"].is_unique
    worlds = [folder([0], "env.class", "1"), folder([1], "env.class", "2", algorithm="ppo")]
    assert analysis.improvement(worlds).empty
    shaped = folder([0], "env.shaping.class", "1", algorithm="ppo")
    assert len(analysis.improvement([first, shaped])) == 1


def test_a_setting_that_an_old_folder_lacks_has_its_default(tmp_path):
    stored = Folder(FIXTURES / "format-1").plan().settings(0)
    experiment = espjax.preset("esp_dqn", "CartPole-v1", changes=SETTINGS)
    same = experiment.set({path: stored[path] for path in experiment.settings if path in stored})
    espjax.train(same, seeds=[2, 3], out=tmp_path, progress=False)
    (row,) = analysis.summary([FIXTURES / "format-1", tmp_path]).itertuples()
    assert (row.setting, row.seeds) == ("esp_dqn", 4)


def test_lengthened_and_unbroken_runs_are_apart_everywhere(cli, capsys, tmp_path):
    mixed = write(tmp_path / "mixed", seeds=range(12), lengthened=lambda seed: (500,) * (seed < 5))
    table = analysis.summary(mixed)
    assert dict(zip(table["setting"], table["iqm"], strict=True)) == {
        "dqn lengthened_from=500": 2,
        "dqn": 8,
    }
    assert [row[2:4] for row in rows_of(ending(mixed, capsys))] == [["[500]", "5"], ["[]", "7"]]
    assert [row[-1] for row in rows_of(cli("status", mixed).text)] == ["2", "8"]
    # An old folder did not record it, but has the evaluations of both budgets.
    old = write(tmp_path / "old", seeds=[20], at=[125, 250, 375, 500, 750, 1000])
    assert list(analysis.summary([mixed, old])["seeds"]) == [5, 7, 1]


def test_the_order_of_the_arguments_changes_no_answer(tmp_path):
    def noisy(salt):
        return lambda seed, *_: np.random.default_rng([salt, seed]).normal()

    folders = [
        write(tmp_path / "a", noisy(0), seeds=range(10), fixed={"agent.a": 1, "agent.b": 1}),
        # It ties with the first on the seeds that choose.
        write(
            tmp_path / "b",
            lambda seed: noisy(seed // 5)(seed),
            seeds=range(10),
            fixed={"agent.b": 2, "agent.a": 2},
        ),
        write(tmp_path / "c", noisy(2), "ppo"),
        write(tmp_path / "d", noisy(3), env="Other"),
        write(tmp_path / "e", noisy(4), "ppo", env="Other"),
    ]
    makers = "summary", "comparison", "improvement", "speed", "area", "aggregate"

    def answers(given):
        results = analysis.collect(given)
        tables = (analysis.to_csv(getattr(analysis, name)(results)) for name in makers)
        return [*(sorted(text.splitlines()) for text in tables), sorted(analysis.notes(results))]

    assert answers(folders) == answers(folders[::-1])


def test_budgets_that_iterations_made_unequal_are_not_compared(cli, tmp_path):
    fine = write(tmp_path / "fine", steps=1999, at=[500, 999, 1500, 1999])
    coarse = write(tmp_path / "coarse", algorithm="monte_carlo", steps=1999, at=[1000])
    assert analysis.improvement([fine, coarse]).empty
    assert "not compared: Pole steps=1000; Pole steps=1999" in notes([fine, coarse])
    (text,) = follow(cli, fine, coarse)
    assert "Probability of improvement" in text


@pytest.mark.parametrize("other", ["loop.steps", "env.step_reward"])
def test_a_large_sweep_ends_with_the_best_of_each_task_on_other_seeds(capsys, tmp_path, other):
    def score(seed, rate, level):
        return level + (rate if seed < 2 else -rate)

    write(tmp_path, score, seeds=range(4), grid={"agent.rate": range(21), other: [300, 6000]})
    first, best = ending(tmp_path, capsys).split("Best setting")
    assert [row[2] for row in rows_of(first)][::2] == [str(rate) for rate in range(10)]
    assert re.findall(r"rate=(\d+) \S+=(\d+) .* (\S+) +too few", best) == [
        ("20", "300", "280.0"),
        ("20", "6000", "5,980"),
    ]


def test_returns_that_were_cut_at_different_lengths_are_not_compared(tmp_path):
    def folder(name, limit):
        cut = {"eval_cut": lambda step, seed: float(seed < 3 or step < 900)}
        return write(tmp_path / name, algorithm=name, fixed={"loop.eval_steps": limit}, **cut)

    folders = [folder("dqn", 100), folder("ppo", 200)]
    assert analysis.improvement(folders).empty
    assert "6 of 16 runs are scored on episodes that were cut short" in notes(folders)


def test_every_table_marks_the_returns_of_cut_episodes(cli, capsys, tmp_path):
    write(tmp_path, eval_cut=lambda step, seed: float(seed < 3))
    for text in (ending(tmp_path, capsys), cli("status", tmp_path).text):
        assert "cut short" in text.splitlines()[0] and rows_of(text)[0][-1] == "3"
    assert analysis.summary(tmp_path)["cut"].item() == 3
    assert "(episodes cut)" in analysis.to_latex(analysis.comparison(tmp_path))


def warm_start(path, label):
    """Runs that score 100 from their first step on."""
    curve = {"at": [0, 500, 1000], "eval_return": lambda step, seed: 100.0 + seed}
    return write(path, fixed={"loop.start_from": f"{label} (sha256 {'0' * 16})"}, **curve)


def test_a_warm_start_counts_the_steps_that_it_had_before(tmp_path):
    ours = warm_start(tmp_path / "ours", "source, trained for 996 steps")
    short = write(tmp_path / "short", lambda seed: 60, at=[0, 500, 1000])
    long = write(tmp_path / "long", lambda seed: 120, steps=2000, at=[0, 500, 1000, 1500, 2000])

    assert analysis.improvement({"Ours": ours, "DQN": short}).empty
    equal_budgets = analysis.collect({"Ours": ours, "DQN": long})
    assert analysis.improvement(equal_budgets)["probability"].tolist() == [1]
    assert analysis.speed(equal_budgets, threshold=80)["steps"].tolist() == [1000, 1500]
    table = analysis.summary(equal_budgets)
    assert table[["steps", "earlier_steps"]].to_numpy().tolist() == [[1996, 996], [2000, 0]]
    assert "Ours (996 steps)" in notes(equal_budgets)


def test_a_warm_start_of_unknown_length_meets_only_its_like(tmp_path):
    folders = {"Ours": warm_start(tmp_path / "ours", "source"), "DQN": write(tmp_path / "cold")}
    assert analysis.improvement(folders).empty
    assert analysis.speed(folders, threshold=1)["setting"].tolist() == ["DQN"]
    assert "| Ours | 1,000 | unknown |" in analysis.to_markdown(analysis.summary(folders))
    assert "do not say how long" in notes(folders)

    folders["Also"] = warm_start(tmp_path / "also", "moved")
    assert analysis.improvement(folders)[["method", "over"]].to_numpy().tolist() == [
        ["Also", "Ours"]
    ]
    folders["Newer"] = warm_start(tmp_path / "newer", "source, trained for 50 steps")
    assert analysis.summary(folders)["earlier_steps"].tolist() == [50, 0, 50, 50]


def test_status_gives_no_median_over_different_settings(cli, tmp_path):
    assert "median" not in cli("status", write(tmp_path, grid={"env.gravity": range(21)})).text


def test_medians_count_diverged_runs_as_the_worst(cli, capsys, tmp_path):
    write(tmp_path, lambda seed, lost: np.nan if seed < lost else seed, grid={"agent.lost": [3, 4]})
    assert [row[-1] for row in rows_of(cli("status", tmp_path).text)] == ["3.5", "-inf"]
    assert [row[5] for row in rows_of(ending(tmp_path, capsys))] == ["3.5", "-inf"]


def test_folders_tuned_by_hand_are_chosen_and_scored_on_different_seeds(tmp_path):
    def folder(rate, choosing, others):
        fixed = {"agent.rate": rate}
        return write(tmp_path / str(rate), lambda s: choosing if s < 4 else others, fixed=fixed)

    tuned = [folder(1, 5, 5), folder(2, 99, 1), folder(3, 2, 9)]
    rival = write(tmp_path / "rival", lambda seed: 3, "ppo")
    (row,) = analysis.best(tuned).itertuples()
    assert (row.setting, row.best_of, row.seeds, row.iqm) == ("dqn rate=2", 3, 4, 1)
    (row,) = analysis.improvement([*tuned, rival]).itertuples()
    assert (row.method, row.over, row.probability) == ("dqn", "ppo", 0)
    labelled = dict(zip("abc", tuned, strict=True))
    assert analysis.best(labelled).empty and len(analysis.improvement(labelled)) == 3


def test_no_setting_is_best_among_equals(cli, tmp_path):
    equal = write(tmp_path / "equal", grid=RATES)
    assert analysis.best(equal).empty
    assert "No setting is best" in cli("report", equal).text
    grid = RATES | {"agent.idle": [1, 2]}
    partly = write(tmp_path / "partly", lambda seed, rate, idle: seed + rate, grid=grid)
    (row,) = analysis.best(partly).itertuples()
    assert (row.setting, row.tied, row.best_of) == ("dqn idle=1|2 rate=0.3", 2, 6)


def test_of_settings_that_end_alike_the_quickest_is_scored(tmp_path):
    def folder(rate, start, others):
        def curve(step, seed):
            return start if step < 900 else 500 if seed < 4 else others

        return write(tmp_path / str(rate), fixed={"agent.rate": rate}, eval_return=curve)

    poor = write(tmp_path / "poor", fixed={"agent.rate": 3})
    (row,) = analysis.best([folder(1, 10, 490), folder(2, 90, 480), poor]).itertuples()
    assert (row.setting, row.iqm) == ("dqn rate=2|1", 480)


def test_seeds_that_have_not_run_do_not_take_away_the_best(tmp_path):
    def reached(seed):
        return np.inf if seed < 12 else 0

    write(tmp_path, lambda seed, rate: rate, seeds=range(120), grid=RATES, reached=reached)
    (row,) = analysis.best(tmp_path).itertuples()
    assert (row.setting, row.choosing_seeds, row.seeds) == ("dqn rate=0.3", 6, 6)


def test_only_a_clear_best_at_one_budget_is_bold(tmp_path):
    finals = {"A": (1, 2), "B": (500.01, 500.02), "C": (7, 3)}
    folders = [
        write(tmp_path / f"{env}{n}", lambda seed, at=at: at, algorithm, env, seeds=[0])
        for env, both in finals.items()
        for n, (algorithm, at) in enumerate(zip(("dqn", "ppo"), both, strict=True))
    ]
    folders.append(write(tmp_path / "long", lambda seed: 9, "sac", "C", seeds=[0], steps=2000))
    table = analysis.comparison(folders)
    assert analysis.to_latex(table).splitlines()[2:-2] == [
        r"method & A & B & C steps=1000 & C steps=2000 \\",
        r"\midrule",
        r"dqn & 1.000 & 500.0 & \textbf{7.000} & -- \\",
        r"ppo & \textbf{2.000} & 500.0 & 3.000 & -- \\",
        r"sac & -- & -- & -- & 9.000 \\",
    ]
    assert "| ppo | **2.000** | 500.0 |" in analysis.to_markdown(table)
    assert pd.api.types.is_float_dtype(table["iqm"])


def test_the_step_suggested_for_the_stock_cartpole_folders_works(cli, tmp_path):
    folders = []
    for name in ("dqn", "ppo", "esp_dqn"):
        loop = espjax.preset(name, "CartPole-v1").loop
        counts = loop.iterations, loop.evaluations
        at = sorted(
            loop.iteration_steps * n for n in trainer._spaced(*counts) | trainer._early(*counts)
        )
        folders.append(write(tmp_path / name, algorithm=name, steps=loop.steps, at=at))
    texts = follow(cli, *folders) or [cli("report", *folders).text]
    assert "Probability of improvement" in texts[0]


def test_every_suggested_step_works(cli, tmp_path):
    folders = [
        write(tmp_path / "a", at=[0, 62, 125, 250, 500, 750, 1000]),
        write(tmp_path / "b", algorithm="b", steps=1500, at=[0, 120, 480, 960, 1440]),
        write(tmp_path / "c", env="Other", steps=700, at=[350, 700]),
        write(tmp_path / "d", algorithm="d", reached=lambda seed: [0, 500, 750, 1000][seed % 4]),
    ]
    found = [len(follow(cli, *pair)) for pair in itertools.combinations(folders, 2)]
    assert found == [1, 0, 1, 0, 1, 0]
    assert "no step at which" in notes(folders)
    refusal = cli("report", *folders[:2], "--step", 750)
    assert refusal.code == 1 and "--step 500." in refusal.text


def test_code_is_compared_by_digest_or_else_by_probe_and_its_module_may_move(tmp_path):
    def folder(seed, env, digest, versions="jax 1", reward=1.0):
        stored = Folder(write(tmp_path / str(seed), env=env, seeds=[seed]))
        code = Code([0], {versions: {"step": digest}}, {"step": [[reward, 0, 0, 0]]})
        stored.save_plan(dataclasses.replace(stored.plan(), code=[code]))
        return stored.path

    same = [
        folder(0, "old:Toy", "a"),
        folder(1, "new:Toy", "a"),
        folder(2, "new:Toy", "b", "jax 2"),
    ]
    assert analysis.summary(same)["seeds"].tolist() == [3]
    for edited in folder(3, "new:Toy", "c"), folder(4, "new:Toy", "c", "jax 3", reward=2.0):
        table = analysis.summary([*same[:2], edited])
        assert sorted(table["seeds"]) == [1, 2] and analysis.improvement([same[1], edited]).empty
