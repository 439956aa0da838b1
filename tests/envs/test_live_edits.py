"""Environments that are edited or registered again while Python keeps running."""

import gymnax
import jax
import jax.numpy as jnp
import pytest
from envs_for_tests import Clock, Params, play
from gymnax.wrappers import LogWrapper

import espjax
from espjax.envs import Env, features
from espjax.envs.shaping import ShapedReward

pytestmark = pytest.mark.filterwarnings("ignore:Brax System", "ignore::DeprecationWarning")


class Wide(Clock):
    def __init__(self, sizes):
        self.sizes = sizes

    def get_obs(self, state):
        return jnp.ones(self.sizes[0])


def test_an_attribute_changed_in_place_is_seen():
    inner = Wide([2])
    wrapped = LogWrapper(inner)
    env = Env.create(wrapped)
    assert env.refreshed() is env
    inner.sizes = [3]
    assert env.set({"pay": 2}).spec.observation_shape == (3,)
    inner.sizes[0] = 4
    assert Env.create(wrapped).spec.observation_shape == (4,)


def test_an_experiment_sees_the_methods_that_were_replaced_since_it_was_made():
    class Edited(Clock):
        def legal_actions(self, observation):
            return jnp.array([True, False])

    def with_limit_in_flag(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return self.get_obs(state), state, 7.0, state.time >= params.max_steps_in_episode, {}

    shaped = ShapedReward(Edited(), lambda _: 0.0)
    experiment = espjax.preset("dqn", shaped, Params(max_steps_in_episode=2))
    assert play(experiment.env, 2).reward.tolist() == [1, 1]
    Edited.step_env = with_limit_in_flag
    Edited.legal_actions = lambda self, observation: jnp.array([False, True])

    env = experiment.checked().env
    steps = play(env, 2)
    assert (steps.reward.tolist(), steps.truncated.tolist()) == ([7, 7], [False, True])
    assert env.spec.legal_actions(jnp.zeros(1)).tolist() == [False, True]


def test_a_new_trace_runs_the_code_as_it_is_now():
    inner = Clock()
    env = Env.create(LogWrapper(inner)).set({"features": [features.reward()]})
    assert play(env, 1).next_observation == 1
    inner.get_obs = lambda state: jnp.array([10.0 + state.time])
    with jax.make_user_context(0)(1):
        steps = play(env, 1)
    assert (steps.observation, steps.next_observation) == (10, 11)


def in_gymnax(patch, version):
    patch.setitem(gymnax.registration._registry, "Again-v0", lambda: Wide([version]))
    patch.setattr(gymnax, "registered_envs", list(gymnax.registration._registry))
    return "Again-v0", lambda env: env.sizes[0]


def in_brax(patch, version):
    import brax.envs

    patch.setitem(brax.envs._envs, "again", lambda: version)
    return "brax/again", lambda env: env.native(env.default_params)


def in_navix(patch, version):
    import navix

    room = navix.registry()["Navix-Empty-5x5-v0"]
    patch.setitem(navix.registry(), "Again-v0", lambda **named: room(gamma=version, **named))
    return "navix/Again-v0", lambda env: env.native(env.default_params).gamma


def in_jumanji(patch, version):
    from jumanji import registration

    entry = registration.EnvSpec("Again-v0", "jumanji.environments:Game2048")
    entry.kwargs["board_size"] = version
    patch.setitem(registration._REGISTRY, "Again-v0", entry)
    return "jumanji/Again-v0", lambda env: env.native(env.default_params).board_size


@pytest.mark.parametrize("register", [in_gymnax, in_brax, in_navix, in_jumanji])
def test_a_name_gives_what_is_registered_under_it_now(monkeypatch, register):
    for version in (2, 3):
        name, version_of = register(monkeypatch, version)
        env = espjax.envs.make(name)[0]
        assert version_of(env) == version
        assert espjax.envs.make(name)[0] is env
