import subprocess
import sys

import gymnax
import jax
import numpy as np
import pytest
from envs_for_tests import Clock, OldClock, Params, play
from gymnax import wrappers

import espjax
from espjax.envs import Env, features, probes
from espjax.errors import InputError
from espjax.training import programs, tracing

NAMES = [name for name in espjax.envs.names() if name != "MNISTBandit-bsuite"]
TIMES = [features.delta("time", lambda state: state.time), features.terminal("fell")]


@pytest.mark.parametrize(
    "env", [Clock(), OldClock(), wrappers.LogWrapper(wrappers.FlattenObservationWrapper(Clock()))]
)
@pytest.mark.parametrize("fatal", [False, True])
def test_an_ending_shows_the_final_observation_and_state(env, fatal):
    params = Params(max_steps_in_episode=3, fatal_time=3 if fatal else 99)
    steps = play(Env.create(env, params).set({"features": TIMES}), 5)
    ends = [False, False, True, False, False]
    assert steps.observation.ravel().tolist() == [0, 1, 2, 0, 1]
    assert steps.next_observation.ravel().tolist() == [1, 2, 3, 1, 2]
    assert (steps.terminated if fatal else steps.truncated).tolist() == ends
    assert not (steps.truncated if fatal else steps.terminated).any()
    assert steps.features.tolist() == [[1, fatal and end] for end in ends]


def test_a_wrapper_shapes_the_observations():
    env = Env.create(wrappers.FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0]))
    assert env.spec.observation_shape == (50,)
    assert play(env, 12).next_observation.shape == (12, 50)
    assert env.name not in espjax.envs.names()


def test_a_horizon_that_is_part_of_the_task_terminates():
    steps = play(Env.create("DiscountingChain-bsuite"), 100)
    assert steps.terminated.nonzero()[0].tolist() == [99]
    assert not steps.truncated.any()


def test_cart_pole_derives_its_masses():
    params = Env.create("CartPole-v1").set({"masspole": 0.5, "length": 2.0}).params
    assert (params.total_mass, params.polemass_length) == (1.5, 1.0)
    with pytest.raises(InputError, match="follows from"):
        Env.create("CartPole-v1").set({"total_mass": 3})


def test_cart_pole_has_the_papers_indicators():
    steps = play(Env.create("CartPole-v1").set({"features": "indicator"}), 30, action=1)
    beyond = steps.next_observation[..., None] * [1, -1] > np.array([1, 1, 0.07, 0.7])[:, None]
    assert (steps.features == np.where(beyond, -1, 1).reshape(30, 8)).all()
    assert beyond.any()


def test_regions_partition_a_value():
    parts = features.regions(["early", "middle", "late"], lambda state: state.time, [2, 4])
    steps = play(Env.create(Clock()).set({"features": parts}), 5)
    assert (steps.features == np.eye(3)[[0, 1, 1, 2, 2]]).all()


class Selling(Clock):
    def step_env(self, key, state, action, params):
        *rest, _ = super().step_env(key, state, action, params)
        return *rest, {"sold": 2.0 * state.time, "noise": jax.random.uniform(key)}


def from_info(env, name):
    feature = features.Feature(name, lambda step: step.info[name])
    return Env.create(env, Params(max_steps_in_episode=3)).set({"features": [feature]})


@pytest.mark.parametrize("env", [Selling(), wrappers.LogWrapper(Selling())])
def test_a_feature_reads_the_info_of_its_step(env):
    assert play(from_info(env, "sold"), 5).features.ravel().tolist() == [0, 2, 4, 0, 2]
    assert probes.is_deterministic(from_info(env, "sold"))
    assert not probes.is_deterministic(from_info(env, "noise"))
    with pytest.raises(InputError, match=r"KeyError\('bought'\).* info has .*'sold'"):
        play(from_info(env, "bought"), 1)


def test_features_need_distinct_names():
    with pytest.raises(InputError, match="Two features are named 'time'"):
        Env.create(Clock()).set({"features": TIMES + TIMES})


@pytest.mark.parametrize("name", NAMES)
def test_every_environment_traces_a_training_step(name):
    """Tracing finds any mismatch of shape or type. The script every_pair.py trains them all."""
    discrete = Env.create(name).spec.discrete
    experiment = espjax.preset("esp_dqn" if discrete else "ppo", name)
    carry, inputs = (
        tracing.of(experiment).carry,
        programs.Inputs(experiment.agent, experiment.env, 0),
    )
    after = jax.eval_shape(tracing.advance, carry, inputs, experiment.loop, 0, 1)
    assert tracing.size_in_bytes(after) == tracing.size_in_bytes(carry)
    if not discrete:
        with pytest.raises(InputError, match="continuous; use ppo"):
            espjax.preset("dqn", name)


@pytest.mark.parametrize("name", ["Breakout-MinAtar", "FrozenLake-misc"])
def test_images_and_integer_observations_train(tiny, name):
    runs = espjax.train(tiny("esp_dqn", name), progress=False)
    assert np.isfinite(runs.final[["eval_return", "loss", "gvf_loss"]]).all(axis=None)
    assert ("convolution_0" in runs[0].state.params["predictor"]) == ("MinAtar" in name)


def test_sticky_actions_repeat_the_last_one_taken_with_their_chance():
    plain = espjax.preset("dqn", "Breakout-MinAtar")
    env = plain.set({"env.sticky_actions": 0.25}).env
    assert env.set({"sticky_actions": 0}) == plain.env
    assert (env.spec, env.truncation_gap) == (plain.env.spec, plain.env.truncation_gap)
    assert env.set({"max_steps_in_episode": 50}).settings["sticky_actions"] == 0.25

    keys, left, right = jax.random.split(jax.random.key(0), 3), 1, 2
    envs = env.reset(keys[0], 4000)
    places = [env.inner_state(envs.state).pos]
    for key, action in zip(keys[1:], (left, right), strict=True):
        envs, step = env.step(key, envs, np.full(4000, action))
        places.append(env.inner_state(envs.state).pos)
    first, second = np.diff(places, axis=0)
    assert (step.action == right).all()
    assert [np.mean(first == move) for move in (-1, 0)] == pytest.approx([0.75, 0.25], abs=0.02)
    shares = [np.mean(second == move) for move in (-1, 0, 1)]
    assert shares == pytest.approx([3 / 16, 1 / 16, 0.75], abs=0.02)

    with pytest.raises(InputError, match=r"env\.sticky_actions=2 is not"):
        plain.set({"env.sticky_actions": 2})
    with pytest.raises(InputError, match=r"env\.sticky_actions"):
        espjax.preset("dqn", "CartPole-v1").set({"env.sticky_actions": 0.1})


def test_breakouts_features_agree_with_its_rewards_and_its_pictures():
    env = Env.create("Breakout-MinAtar").set({"features": "rally"})
    position, totals = env.reset(jax.random.key(0), 32), np.zeros(6)
    for time, actions in enumerate(np.random.default_rng(0).integers(3, size=(80, 32))):
        position, step = env.step(jax.random.key(time), position, actions)
        features = np.asarray(step.features)
        row, next_row = (
            np.asarray(seen)[..., 1].any(axis=2).argmax(axis=1)  # of the ball
            for seen in (step.observation, step.next_observation)
        )
        np.testing.assert_array_equal(features[:, :3].sum(axis=1), step.reward)
        np.testing.assert_array_equal(features[:, 3], (row == 8) & (next_row == 8))
        np.testing.assert_array_equal(features[:, 4], next_row == 9)
        np.testing.assert_array_equal(features[:, 5], next_row == 0)
        totals += features.sum(axis=0)
    assert totals[2:5].all()


def test_importing_loads_neither_plotting_nor_our_own_environments():
    code = """if True:
        import builtins, sys
        original = builtins.__import__
        import espjax.envs
        unneeded = {"matplotlib", "seaborn", "espjax.envs.tug_of_war", "espjax.envs.lunar_lander"}
        assert not unneeded & set(sys.modules)
        assert builtins.__import__ is original
        assert espjax.envs.lunar_lander.LunarLander().name == "LunarLander-v3"
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
