"""Evaluating trained runs, and starting others from them."""

import dataclasses
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from envs_for_tests import Treadmill
from sweeping import contents, weights, write_sweep

import espjax
from espjax import analysis
from espjax.errors import InputError, StoreError

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    """A folder of eight runs."""
    folder = tmp_path_factory.mktemp("stored") / "source"
    espjax.train(tiny(), seeds=8, out=folder, progress=False)
    return folder


def untrained(experiment, seed=0):
    state = jax.jit(experiment.agent.init, static_argnums=1)(
        jax.random.key(seed), experiment.env.spec
    )
    return espjax.Run(seed, seed, 0, experiment, state)


class Coin(Treadmill):
    """Each step pays `pay` or nothing, by a fair coin."""

    def step_env(self, key, state, action, params):
        observation, state, reward, *rest = super().step_env(key, state, action, params)
        return observation, state, reward * jax.random.bernoulli(key), *rest


def test_returns_and_their_errors_are_those_of_the_changed_environment():
    run = espjax.from_policy(lambda observation: 0, Coin())
    changes = {"env.pay": 3.0, "env.max_steps_in_episode": 16}
    table = espjax.evaluate([run, dataclasses.replace(run, id=1, seed=1)], changes, episodes=1001)
    error = 3 * np.sqrt(16 / 4 / 1001)  # of a binomial's mean
    assert table["eval_error"].to_numpy() == pytest.approx(error, rel=0.1)
    assert table["eval_return"].to_numpy() == pytest.approx(3 * 16 / 2, abs=4 * error)
    assert table["eval_return"].nunique() == 2
    assert table["eval_length"].tolist() == [16, 16]


class Endless(Treadmill):
    def step_env(self, key, state, action, params):
        return *super().step_env(key, state, action, params)[:-1], {"speed": params.pay}


def test_endless_episodes_are_cut_and_info_is_reported():
    run, changes = espjax.from_policy(lambda _: 0, Endless()), {"env.max_steps_in_episode": 10**9}
    changes |= {"env.pay": 2, "env.fatal_time": -1}
    (row,) = espjax.evaluate(run, changes, 2, eval_steps=2500).itertuples()
    assert (row.eval_return, row.eval_cut, row.info_speed_per_step) == (5000, 1, 2)


class Guarded(Treadmill):
    def action_mask(self, state, params):
        return jnp.array([True, state.time != 2])


class Masked(Treadmill):
    def legal_actions(self, observation):
        return jnp.array([True, False])


@pytest.mark.parametrize(
    ("env", "action", "message"),
    [
        (Treadmill, 7, "does not have, in 100% .* 0 to 1"),
        (Treadmill, -1, "does not have"),
        (Guarded, 1, "mask of Guarded forbids, in 20% of its steps"),
        (Masked, 1, "mask of Masked forbids"),
    ],
)
def test_an_action_that_is_not_allowed_gets_no_score(env, action, message):
    with pytest.raises(InputError, match=message):
        espjax.evaluate(espjax.from_policy(lambda _: action, env()), episodes=2)


def test_a_legal_policy_is_scored_under_a_mask():
    table = espjax.evaluate(espjax.from_policy(lambda _: 0, Guarded()), episodes=2)
    assert table["eval_return"].item() == 5 and not table.filter(like="info").size


def test_each_run_of_mixed_kinds_plays_its_own_policy():
    def walker(action, seed):
        table = np.tile(np.eye(4)[action], (3, 1))
        changes = {"env.map": "S.G", "env.step_reward": -0.25, "agent.initial_table": table}
        return untrained(espjax.preset("q_learning", "GridWorld-v0", changes=changes), seed)

    names = [name.lower() for name in walker(0, 0).experiment.env.traits.action_names]
    right, left = walker(names.index("right"), 0), walker(names.index("left"), 1)
    recurrent = untrained(espjax.preset("ppo_rnn", Treadmill()), 2)
    broken = dataclasses.replace(
        left, state=left.state.replace(params={"table": jnp.full((3, 4), jnp.nan)})
    )
    runs = [left, recurrent, right, broken]
    table = espjax.evaluate(runs, {"env.max_steps_in_episode": 8}, episodes=2)
    np.testing.assert_array_equal(table["eval_length"], [8, 8, 2, np.nan])
    np.testing.assert_array_equal(table["eval_return"][:2], [-2, 8])
    assert table["diverged"].tolist() == [False, False, False, True]
    with pytest.raises(InputError, match=r"env\.map changes the number of states from 3 to 4"):
        espjax.evaluate(right, {"env.map": "S..G"})
    with pytest.raises(InputError, match=r"env\.map changes the numbering of states"):
        espjax.evaluate(right, {"env.map": "S\n.\nG"})


def test_a_sweep_keeps_its_diverged_and_unfinished_runs(tiny, cli, tmp_path):
    out, rates = tmp_path / "out", {"agent.learning_rate": [1e-3, 1e30]}
    espjax.sweep(tiny(), rates, seeds=4, out=out, progress=False)
    espjax.sweep(tiny(), rates, seeds=8, out=out, progress=False)
    shutil.rmtree(out / "waves" / "000008")  # as if it had not begun
    (out / "curves.csv").unlink()
    before, short = contents(out), {"env.max_steps_in_episode": 3}

    table = espjax.evaluate(out, short, episodes=2)
    assert table["agent.learning_rate"].tolist() == ([1e-3] * 4 + [1e30] * 4) * 2
    np.testing.assert_array_equal(table["eval_return"], [3] * 4 + [np.nan] * 12)  # no pole falls
    assert table["diverged"].tolist() == [False] * 4 + [True] * 4 + [False] * 8
    assert table["unfinished"].tolist() == [False] * 8 + [True] * 8

    arguments = "--set", "env.max_steps_in_episode=3", "--episodes", 2, "--out", tmp_path / "e.csv"
    text = cli("evaluate", out, *arguments).text
    assert "4 of 16 runs diverged" in text
    assert "8 of 16 runs are unfinished" in text
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "e.csv"), table)
    assert contents(out) == before


def test_episodes_are_fresh_and_repeatable_whatever_the_other_runs(source):
    runs = espjax.load(source)
    table = espjax.evaluate(runs, episodes=2)
    assert not table["eval_return"].equals(runs.final["eval_return"])  # which also had two
    assert espjax.evaluate(runs[3:7], episodes=2).equals(table[3:7].reset_index(drop=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set agent.discount=0.5", "agent.discount is not a parameter of the environment"),
        ("--set env.lenght=1", "did you mean 'env.length'"),
        ("--set env.length=long", "env.length='long' is not a number"),
        ("--set env.total_mass=1", "follows from other parameters"),
        ("--episodes 0", "at least 1"),
        ("--out curves.csv", "a run folder's own"),
    ],
)
def test_evaluate_refuses_by_name(source, cli, arguments, message):
    result = cli("evaluate", source, *arguments.split())
    assert result.code == 1
    assert message in result.text


def test_each_seed_starts_from_the_stored_run_with_that_seed(source, cli, tmp_path):
    shutil.copytree(source, own := tmp_path / "source")

    def sweep(path):
        lines = f'loop.start_from = "{path}"\nagent.learning_rate = 0\nenv.length = 1.0'
        file = write_sweep(tmp_path / "s.toml", top="seeds = [5, 2]", tables=lines)
        return cli("sweep", file, "--out", tmp_path / "out")

    assert not sweep(own).code
    stored, started = weights(espjax.load(source)), weights(espjax.load(tmp_path / "out"))
    names = [name for name in stored if name.startswith("params.predictor")]
    assert len(names) == 4  # of two layers; the running statistics have moved on
    for name in names:
        np.testing.assert_array_equal(started[name], stored[name][[5, 2]])
        np.testing.assert_array_equal(started[f"target_{name}"], stored[name][[5, 2]])

    (tmp_path / "elsewhere").mkdir()
    moved = own.rename(tmp_path / "elsewhere" / "source")
    assert "A resume needs it too" in sweep(own).text
    assert "Nothing is left" in sweep(moved).text
    assert "loop.start_from: stored" in sweep(f"{moved}:0-6").text


def test_a_warm_start_records_all_earlier_steps(source, tiny, tmp_path):
    def train():
        start = {"loop.start_from": espjax.stored_policies(f"{source}:0")}
        return espjax.train(tiny().set(start), 8, out=tmp_path, progress=False)

    runs = train()
    assert analysis.summary(tmp_path)[["steps", "earlier_steps"]].to_numpy().tolist() == [
        [800, 400]
    ]
    for again in (tmp_path, runs[0]):
        assert "trained for 800 steps" in espjax.stored_policies(again).label

    plan = tmp_path / "plan.json"
    plan.write_text(plan.read_text().replace(", trained for 400 steps", ""))  # as it once was
    assert analysis.summary(tmp_path)["earlier_steps"].isna().all()
    assert "trained for" not in espjax.stored_policies(tmp_path).label
    train()
    assert analysis.summary(tmp_path)["earlier_steps"].item() == 400


def first_params(experiment, seed):
    return jax.jit(
        lambda: experiment.loop.init(experiment.agent, experiment.env, seed)
    )().agent.params


def test_one_run_starts_every_seed_and_counts_by_its_contents(source, tiny):
    runs = espjax.load(source)
    other = dataclasses.replace(runs[4], id=3)
    read = [espjax.stored_policies(each) for each in (runs[3], f"{source}:3", other)]
    digests = [each.label.removeprefix(each.name) for each in read]
    assert digests[0] == digests[1] != digests[2]
    params = first_params(tiny().set({"loop.start_from": read[1]}), seed=77)
    jax.tree.map(np.testing.assert_array_equal, params, runs[3].state.params)


def test_a_run_starts_from_a_folder_of_format_1():
    folder = FIXTURES / "format-1"
    run = espjax.load(folder)[0]
    experiment = run.experiment.set({"loop.start_from": espjax.stored_policies(f"{folder}:0")})
    jax.tree.map(np.testing.assert_array_equal, first_params(experiment, 9), run.state.params)


@pytest.mark.parametrize(
    ("algorithm", "env", "changes", "seeds", "message"),
    [
        ("dqn", "Acrobot-v1", {}, 1, "trained on CartPole-v1, not on Acrobot-v1"),
        ("dqn", "CartPole-v1", {"agent.hidden": [8]}, 1, r"hidden: stored \[16\], asked \[8\]"),
        ("dqn", "CartPole-v1", {"agent.activation": "tanh"}, 1, "agent.activation: stored"),
        ("ppo", "CartPole-v1", {"agent.activation": "relu"}, 1, "holds dqn"),
        ("dqn", "CartPole-v1", {}, 9, "has no run with seed 8"),
    ],
)
def test_a_start_that_does_not_fit_is_refused_before_any_folder(
    source, tiny, tmp_path, algorithm, env, changes, seeds, message
):
    changes = {**changes, "loop.start_from": espjax.stored_policies(source)}
    with pytest.raises(InputError, match=message):
        espjax.train(tiny(algorithm, env).set(changes), seeds, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_table_serves_only_where_states_keep_their_numbers():
    wide, alike, tall = "S..\n..G", "S.#\n..G", "S.\n..\n.G"
    run = untrained(espjax.preset("q_learning", "GridWorld-v0").set({"env.map": wide}))
    start = {"loop.start_from": espjax.stored_policies(run)}
    run.experiment.set(start | {"env.map": alike, "env.slip": 0.1}).checked()
    with pytest.raises(InputError, match="changes the numbering of states"):
        run.experiment.set(start | {"env.map": tall}).checked()

    class Numbered(Treadmill):
        def num_states(self, params):
            return 2

        def state_index(self, params):
            return lambda observation: observation[0].astype(int)  # a new function each time

    run = untrained(espjax.preset("q_learning", Numbered()))
    assert espjax.evaluate(run, {"env.pay": 2}, 1)["eval_return"][0] == 10


def test_a_source_must_be_one_finished_and_sound_setting(source, tiny, tmp_path):
    runs = espjax.sweep(tiny(), {"agent.learning_rate": [1e-3, 1e30]}, seeds=4, progress=False)
    with pytest.raises(InputError, match="holds 2 settings"):
        espjax.stored_policies(runs)
    with pytest.raises(InputError, match="has diverged"):
        espjax.stored_policies(runs[4:])
    with pytest.raises(InputError, match="has runs 0 to 7"):
        espjax.stored_policies(f"{source}:8")
    with pytest.raises(StoreError, match="does not exist"):
        espjax.stored_policies(tmp_path / "none")
    shutil.copytree(source, tmp_path / "cut", ignore=shutil.ignore_patterns("finished.json"))
    with pytest.raises(InputError, match="8 unfinished runs"):
        espjax.stored_policies(tmp_path / "cut")
