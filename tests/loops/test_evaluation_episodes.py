"""Evaluations end, say what they cut short, and report the scalars of `info`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from envs_for_tests import KEY, Params, Treadmill
from gymnax import wrappers

import espjax
from espjax import rollout
from espjax.envs import Env


class Reporting(Treadmill):
    def step_env(self, key, state, action, params):
        observation, state, reward, ended, _ = super().step_env(key, state, action, params)
        info = {"success": ended, "cost": {"fuel": state.time}, "map": jnp.ones(3), "discount": 1.0}
        return observation, state, reward, ended, info


REPORTING = Reporting()


def still(key, observations):
    return jnp.zeros(len(observations), int)


def test_an_episode_is_allowed_its_time_limit_unless_that_stands_for_none():
    length = jax.jit(lambda env: rollout.evaluate(env, still, KEY, 1)[0, 1])
    for limit, steps in {5: 5, 10_001: 10_001, 100_001: 10_000, 2**31 - 1: 10_000}.items():
        params = Params(max_steps_in_episode=limit, fatal_time=-1)
        assert length(Env.create(REPORTING, params)) == steps


def test_scalars_of_info_are_averaged_at_the_end_and_over_steps():
    env = Env.create(wrappers.LogWrapper(REPORTING), Params(fatal_time=4))
    played = jax.jit(lambda: rollout.assess(env, still, KEY, 3))()
    assert played.info == {
        "info_success": 1,
        "info_success_per_step": 1 / 4,
        "info_cost_fuel": 4,
        "info_cost_fuel_per_step": (1 + 2 + 3 + 4) / 4,
    }
    snake = Env.create("Snake-misc")  # whose own `info` has its length
    assert jax.eval_shape(lambda: rollout.assess(snake, still, KEY, 1)).info == {}


def test_the_curves_say_what_was_cut_short(tiny, caplog):
    changes = {"env.max_steps_in_episode": 10**9, "loop.eval_steps": 1001}
    endless = tiny("dqn", REPORTING).set(changes)
    runs = espjax.sweep(endless, {"env.fatal_time": [-1, 1001, 1002]}, progress=False)
    final = runs.final
    assert final["eval_return"].tolist() == [1001] * 3
    assert final["eval_cut"].tolist() == [1, 0, 1]
    np.testing.assert_array_equal(final["info_success"], [np.nan, 1, np.nan])
    assert not runs.diverged
    assert "2 of 3 runs cut episodes short" in caplog.text


@pytest.mark.parametrize(("algorithm", "warned"), [("ppo", True), ("ppo_rnn", False)])
def test_a_task_that_needs_memory_warns_of_an_agent_without(algorithm, warned, caplog, monkeypatch):
    monkeypatch.setattr("espjax.api.execute", lambda *_: 1 / 0)  # there is no need to train
    with pytest.raises(ZeroDivisionError):
        espjax.train(espjax.preset(algorithm, "MemoryChain-bsuite"))
    assert ("memory" in caplog.text) == warned
