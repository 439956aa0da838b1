"""Exported policies give the run's actions, and need nothing of espjax."""

import dataclasses
import re
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from envs_for_tests import Treadmill

import espjax
from espjax.envs.tug_of_war import rules
from espjax.errors import InputError


class Sight(NamedTuple):
    z: jax.Array
    a: jax.Array


class Masked(Treadmill):
    def get_obs(self, state):
        return {"value": jnp.ones((2, 1)), "mask": jnp.ones(2, bool)}

    def legal_actions(self, observation):
        return observation["mask"]


class Guarded(Treadmill):
    def action_mask(self, state, params):
        return jnp.arange(2) == state.time % 2


class Named(Treadmill):
    def get_obs(self, state):
        return Sight(jnp.ones(2), jnp.ones(()))


def random_run(algorithm, env, **changes):
    """Every weight and statistic is random, so that leaving one out changes the actions."""
    changes = {f"agent.{name}": value for name, value in changes.items()}
    experiment, rng = espjax.preset(algorithm, env, changes=changes), np.random.default_rng(0)
    like = jax.eval_shape(lambda: experiment.agent.init(jax.random.key(0), experiment.env.spec))

    def draw(path, leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        name, numbers = jax.tree_util.keystr(path), rng.normal(size=leaf.shape)
        numbers = numbers / np.sqrt(np.prod(leaf.shape[:-1])) * ("excess" not in name)
        numbers = 0.5 + abs(numbers) if "statistics" in name or "high" in name else numbers
        return jnp.asarray(
            numbers * (0.1 if "bias" in name else 1) * ("low" not in name), leaf.dtype
        )

    return espjax.Run(0, 0, 0, experiment, jax.tree.map_with_path(draw, like))


def loaded(run):
    return jax.export.deserialize(bytearray(espjax.export(run)))


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("algorithm", "env", "changes", "observations"),
    [
        ("esp_dqn", "CartPole-v1", {"standardize": True}, 3 * normal(50, 4)),
        ("sac", "Pendulum-v1", {"normalize_observations": True}, normal(50, 3)),
        ("ppo", "Breakout-MinAtar", {}, np.float32(normal(50, 10, 10, 4) > 0)),
        ("q_learning", "GridWorld-v0", {}, normal(50, 2).clip(-1, 1)),
    ],
)
def test_an_export_acts_as_its_run_at_any_batch_size(algorithm, env, changes, observations):
    run = random_run(algorithm, env, **changes)
    policy, actions = loaded(run), run.act(observations)
    assert len(np.unique(actions)) > 1
    np.testing.assert_allclose(policy.call(observations), actions, atol=1e-5)
    np.testing.assert_allclose(policy.call(observations[:1]), actions[:1], atol=1e-5)
    assert {"cpu", "cuda", "tpu"} <= set(policy.platforms)


def test_an_export_scores_afterstates():
    run = random_run("dqn", "TugOfWar-v0", hidden=[8])
    empty, none = jnp.zeros(run.experiment.env.spec.observation_shape), jnp.zeros((2, 3), int)
    rich = jax.vmap(
        lambda purse: rules.with_holdings(empty, minerals=purse, buildings=none, pylons=none[0, 0])
    )
    observations = rich(jnp.array([0, 100, 300, 1500]))
    actions = run.act(observations)
    assert len(np.unique(actions)) > 1
    np.testing.assert_array_equal(loaded(run).call(observations), actions)


def test_an_export_reads_a_dictionary_and_keeps_to_its_mask():
    legal = np.arange(20) % 2
    observations = {"value": normal(20, 2, 1), "mask": np.eye(2, dtype=bool)[legal]}
    np.testing.assert_array_equal(loaded(random_run("dqn", Masked())).call(observations), legal)


def test_a_mask_from_the_state_is_a_second_argument():
    legal, policy = np.arange(20) % 2, loaded(random_run("ppo", Guarded()))
    np.testing.assert_array_equal(policy.call(normal(20, 1), np.eye(2, dtype=bool)[legal]), legal)


def test_an_observation_of_the_users_class_becomes_a_dictionary():
    run = espjax.from_policy(lambda sight: sight.z[1] > sight.a, Named())
    observations = {"a": normal(60)[40:], "z": normal(20, 2)}
    expected = observations["z"][:, 1] > observations["a"]
    np.testing.assert_array_equal(loaded(run).call(observations), expected)


def test_a_recurrent_export_remembers_until_an_episode_begins():
    run = random_run("ppo_rnn", "Pendulum-v1", memory_size=8)
    policy, memory, own = loaded(run), normal(2, 8), None
    for time, observations in enumerate(normal(4, 2, 3)):
        actions, memory = policy.call(observations, memory, np.array([time == 0, True]))
        remembering, own = run.act_and_remember(observations, own)
        expected = [remembering[0], run.act_and_remember(observations)[0][1]]
        np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_an_export_is_written_for_older_versions_of_jax():
    # The oldest JAX that espjax supports writes StableHLO 1.15, and newer ones write later ones.
    version = re.search(rb"StableHLO_v(\d+)\.(\d+)", espjax.export(random_run("dqn", Treadmill())))
    assert (int(version[1]), int(version[2])) < (1, 15)


def test_a_diverged_run_is_not_exported():
    run = random_run("dqn", Treadmill())
    state = run.state.replace(params=jax.tree.map(lambda x: x * np.nan, run.state.params))
    with pytest.raises(InputError, match="diverged"):
        espjax.export(dataclasses.replace(run, state=state))


ALONE = """
import sys
sys.modules.update(espjax=None, flax=None, gymnax=None)
import jax.export, numpy as np
policy = jax.export.deserialize(open("policy.bin", "rb").read())
np.save("actions.npy", policy.call(np.load("observations.npy")))
"""


def test_the_command_writes_a_policy_that_runs_without_espjax(tiny, cli, tmp_path):
    runs, out = espjax.train(tiny(), 8, out=tmp_path / "r", progress=False), tmp_path / "policy.bin"
    assert "takes float32[batch,4] and gives" in cli("export", tmp_path / "r", "--out", out).text
    assert not cli("export", tmp_path / "r", "--seed", 3, "--out", out).code  # over the first
    assert b".py" not in out.read_bytes()  # no paths of this machine
    np.save(tmp_path / "observations.npy", observations := normal(10_000, 4))
    subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "actions.npy"), runs[3].act(observations))
    assert (runs[0].act(observations) != runs[3].act(observations)).any()

    plan = (tmp_path / "r/plan.json").read_bytes()
    assert (
        "not an exported" in cli("export", tmp_path / "r", "--out", tmp_path / "r/plan.json").text
    )
    assert (tmp_path / "r/plan.json").read_bytes() == plan
