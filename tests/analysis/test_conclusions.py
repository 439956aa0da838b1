"""The sentence or two with which a report opens."""

import numpy as np
import pytest
from made_up import RATES, write

from espjax import analysis


@pytest.fixture
def folder(tmp_path):
    """Seeds score `level`, `level` + 1 and so on."""

    def make(algorithm, level, env="Pole", **options):
        path = tmp_path / f"{algorithm}-{env}"
        return write(path, lambda seed: level + seed, algorithm, env, **options)

    return make


@pytest.mark.parametrize(
    ("lead", "seeds", "expected"),
    [
        (100, 8, "On Pole, ppo is clearly best: ppo scores 103.5 and dqn 3.500 (IQM)."),
        (1, 8, "On Pole, no method is clearly best: ppo scores 4.500 and dqn 3.500 (IQM)."),
        (100, 3, "On Pole, ppo scores 101.0 and dqn 1.000 (IQM). It takes 5 seeds of each to tell"),
    ],
)
def test_a_method_is_best_only_if_the_seeds_show_it(cli, folder, lead, seeds, expected):
    folders = [folder("dqn", 0, seeds=range(seeds)), folder("ppo", lead, seeds=range(seeds))]
    assert analysis.conclusion(folders).startswith(expected)
    assert cli("report", *folders).text.startswith(expected)


def test_of_methods_that_end_alike_the_faster_is_named(folder):
    def solving(at):
        return {"at": [0, 250, 500, 1000], "eval_return": lambda step, _: 500.0 * (step >= at)}

    text = analysis.conclusion(
        [folder("dqn", 0, **solving(1000)), folder("ppo", 0, **solving(250))]
    )
    assert "no method is clearly best" in text
    assert text.endswith("But ppo learns fastest, and reaches 450.0 in a median of 250 steps.")


def test_each_environment_has_its_own_winner_or_none(folder):
    levels = {"A": (100, 0), "B": (0, 100), "C": (0, 1), "D": (50, 0)}
    pairs = ((env, zip(("dqn", "ppo"), both, strict=True)) for env, both in levels.items())
    assert analysis.conclusion([folder(*own, env) for env, both in pairs for own in both]) == (
        "The clearly best method is dqn on A and D, and ppo on B. "
        "On C, these seeds show no method to be clearly best."
    )


def test_without_a_rival_nothing_is_called_best(folder, tmp_path):
    alone = folder("dqn", 0)
    assert analysis.conclusion(alone).startswith("On Pole, dqn scores 3.500: the IQM of 8 seeds, ")
    assert "none is compared" in analysis.conclusion([alone, folder("ppo", 99, steps=2000)])
    assert "diverges in too many runs" in analysis.conclusion(folder("sac", np.nan))
    assert "too few finished" in analysis.conclusion(folder("pqn", 0, reached=lambda _: 500))
    sweep = write(tmp_path / "sweep", lambda seed, rate: seed + 10 * rate, grid=RATES)
    assert "3 settings, dqn rate=0.3, scores 8.500: the IQM of 4 held-out" in analysis.conclusion(
        sweep
    )


def test_an_ablation_is_compared_on_all_its_seeds(tmp_path):
    write(tmp_path, lambda seed, on: seed + 100 * on, grid={"agent.double_q": [True, False]})
    assert "dqn double_q=true is clearly best" in analysis.conclusion(tmp_path)
    assert analysis.improvement(tmp_path)["probability"].tolist() == [0]
