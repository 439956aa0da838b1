"""Observations that are not what their environment declares."""

import jax.numpy as jnp
import numpy as np
import pytest
from envs_for_tests import Clock, Params, play
from gymnax.environments import spaces

import espjax
from espjax.envs import Env
from espjax.errors import InputError


class Numbered(Clock):
    """It declares three states, and observes a function of its time."""

    def __init__(self, number):
        self.number = number

    def observation_space(self, params):
        return spaces.Discrete(3)

    def get_obs(self, state):
        return self.number(jnp.int32(state.time))


class Indexed(Clock):
    def num_states(self, params):
        return 3

    def state_index(self, params):
        return lambda observation: observation[0].astype(int)


class Bits(Clock):
    binary_observations = True


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Numbered(lambda time: 1 + time % 3), "state number 3, but declares the states 0 to 2"),
        (Numbered(lambda time: time % 3 - 1), "state number -1,"),
        (Numbered(lambda time: time % 3 / 2), r"state number 0\.5,"),
        (Indexed(), "state number 3,"),
        (Bits(), "declares binary_observations, but gives values other than 0 and 1"),
    ],
)
def test_training_on_undeclared_observations_is_refused(tiny, env, message):
    experiment = tiny("dqn", env)  # so a stored run can still be opened
    with pytest.raises(InputError, match=message):
        espjax.train(experiment)


def test_a_terminal_observation_may_be_anything():
    env = Env.create(Numbered(lambda time: time), Params(fatal_time=3))
    env.check_observations()
    assert play(env, 6).reward.tolist() == [1] * 6


def test_a_late_undeclared_observation_flags_the_run(tiny):
    late, params = Numbered(lambda time: 3 * (time == 50)), Params(max_steps_in_episode=60)
    experiment = tiny("q_learning", late, params=params)
    assert np.flatnonzero(np.isnan(play(experiment.env, 60).reward)).tolist() == [49, 50]
    assert espjax.train(experiment, progress=False).diverged == [0]
