import fnmatch

import pytest

import espjax
from espjax.errors import InputError


@pytest.fixture(scope="module")
def dqn():
    return espjax.preset("dqn", "CartPole-v1")


@pytest.mark.parametrize(
    ("path", "typed", "value"),
    [
        ("agent.learning_rate", "3e-4", 3e-4),
        ("loop.steps", "1e5", 100_000),
        ("loop.steps", "100_000", 100_000),
        ("loop.steps", 2e5, 200_000),
        ("agent.hidden", "[32, 16]", (32, 16)),
        ("agent.hidden", "32,16", (32, 16)),
        ("agent.hidden", "64,128", (64, 128)),
        ("agent.hidden", "[1,500]", (1, 500)),
        ("agent.hidden", "[]", ()),
        ("agent.hidden", 8, (8,)),
        ("env.gravity", "\N{MINUS SIGN}1.000", -1.0),
        ("agent.double_q", "True", True),
        ("agent.huber", "none", None),
        ("agent.activation", "TanH", "tanh"),
        ("env.gravity", "5", 5.0),
    ],
)
def test_values_read_as_typed(dqn, path, typed, value):
    found = dqn.set({path: typed}).settings[path]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.discount": 1.5}, r"agent\.discount=1\.5 .* at most 1"),
        ({"agent.learning_rate": -1}, r"agent\.learning_rate=-1 .* at least 0"),
        ({"agent.learning_rate": "nan"}, r"agent\.learning_rate='nan'"),
        ({"agent.dicount": 0.9}, r"did you mean 'agent\.discount'"),
        ({"discount": 0.9}, r"did you mean 'agent\.discount'"),
        ({"env.gravty": 9}, r"did you mean 'env\.gravity'"),
        ({"agent.activation": "rellu"}, "did you mean 'relu'"),
        ({"agent.hidden": [64, 0]}, r"agent\.hidden=0"),
        ({"agent.hidden": [[], 0]}, r"agent\.hidden=\[\]"),
        *(
            ({"agent.hidden": typed}, "no thousands separator")
            for typed in ("1,024", "[64, 1,024]", "1 024", "1\u202f024", "1,536", "1.000")
        ),
        ({"agent.hidden": "64,,64"}, "lacks an item"),
        ({"agent.hidden": ""}, "lacks an item"),
        ({"loop.steps": "100.000"}, "no thousands separator"),
        ({"loop.steps": "100,000"}, "no thousands separator"),
        ({"agent.discount": "0,9"}, "a point for any decimals"),
        ({"agent.double_q": "maybe"}, "true or false"),
        ({"loop.steps": 2.5}, "whole number"),
        ({"loop.steps": 1e12}, "the limit is 2,147,483,647"),
        ({"loop.batch_size": 512, "loop.buffer_size": 256}, "lower the first or raise the second"),
        ({"loop.steps": 500, "loop.warmup_steps": 1000}, "warm-up of 1000"),
        ({"env.max_steps_in_episode": 0}, "at least 1"),
    ],
)
def test_invalid_settings_are_refused_by_name(dqn, changes, message):
    with pytest.raises(InputError, match=message):
        dqn.set(changes)


def test_set_leaves_the_original_alone(dqn):
    before = dqn.settings
    assert dqn.set({"agent.discount": 0.5}).agent.discount == 0.5
    assert dqn.settings == before


def test_names_forgive_case_and_hyphens():
    experiment = espjax.preset("ESP-DQN", "cartpole-v1")
    assert (experiment.algorithm, experiment.env.name) == ("esp_dqn", "CartPole-v1")
    with pytest.raises(InputError, match="did you mean 'CartPole-v1'"):
        espjax.preset("dqn", "CartPole")


def test_every_preset_is_valid():
    names = [*espjax.envs.names(), *espjax.envs.suites.EXAMPLES.values()]
    for algorithm in espjax.presets.ALGORITHMS:
        for pattern, variant, settings in espjax.presets.tables(algorithm):
            for name in pattern.split("|") if pattern != "*" else ():
                env = fnmatch.filter(names, name)[0] if "*" in name else name
                experiment = espjax.preset(algorithm, env, variant=variant or None)
                assert settings.keys() <= experiment.settings.keys()
