import dataclasses

import jax
import numpy as np
import pytest
from sweeping import interrupt

import espjax
from espjax import selfplay
from espjax.errors import InputError, StoreError

SMALL = {
    "agent.hidden": (),
    "agent.standardize": False,
    "loop.steps": 96,
    "loop.num_envs": 2,
    "loop.batch_size": 2,
    "loop.buffer_size": 32,
    "loop.steps_per_update": 2,
    "loop.evaluations": 3,
    "loop.eval_episodes": 2,
}


@pytest.fixture(scope="module")
def plain():
    return espjax.preset("dqn", "TugOfWar-v0", changes=SMALL)


@pytest.fixture(scope="module")
def league(plain):
    return selfplay.against_itself(plain).set({"loop.pool_size": 2, "loop.promote_at": 0})


@pytest.fixture(scope="module")
def trained(league):
    return espjax.train(league, progress=False)


def valuing(run, weights):
    """The run with a Q that is linear in the afterstate, with these weights by index."""

    def replace(leaf):
        leaf = np.zeros(leaf.shape, np.float32)
        if leaf.ndim == 2:
            leaf[list(weights), 0] = list(weights.values())
        return leaf

    state = run.state.replace(params=jax.tree.map(replace, run.state.params))
    return dataclasses.replace(run, state=state)


def test_stopped_self_play_resumes_to_the_same_agent(league, trained, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        espjax.train(league, out=tmp_path, callback=interrupt, progress=False)
    assert espjax.load(tmp_path, league).unfinished == [0]
    espjax.train(league, out=tmp_path, progress=False)

    resumed = espjax.load(tmp_path)  # by the name dqn_selfplay
    assert resumed.curves["promotions"].tolist() == [0, 0, 0, 1, 2, 3]  # none at the early ones
    jax.tree.map(np.testing.assert_array_equal, resumed[0].state.params, trained[0].state.params)


def test_self_play_has_a_name_for_the_command_line(plain):
    named = espjax.preset("DQN-selfplay", "TugOfWar-v0", changes=SMALL)
    assert named.settings == selfplay.against_itself(plain).settings
    assert named.name == selfplay.against_itself(plain).name == "dqn_selfplay"


def test_promotions_replace_the_oldest_member(league, tmp_path):
    experiment = league.set({"loop.snapshots": 2})
    runs = espjax.train(experiment, out=tmp_path, keep_buffer=True, progress=False)
    layer = "params.predictor.mlp.layer_0.kernel"
    pool = runs.waves[0].checkpoint(96)[f"goals.league.pool.state.{layer}"][0]
    third, second = (runs.waves[0].policy(step)[layer][0] for step in (96, 64))
    assert not np.array_equal(third, second)
    np.testing.assert_array_equal(pool, [third, second])


def test_frozen_opponents_play_their_own_weights(trained):
    # Observation 0 is the minerals, and 1 the marine buildings of the top lane.
    miser, rusher = valuing(trained[0], {0: 1}), valuing(trained[0], {1: 1})
    table = selfplay.match(miser, [miser, rusher], games=3)
    assert table.to_dict("list") == {"wins": [0, 0], "draws": [1, 0], "losses": [0, 1]}


def test_a_folder_is_tied_to_its_frozen_opponent(plain, trained, tmp_path):
    first, other = (selfplay.against(plain, valuing(trained[0], {n: 1})) for n in (0, 1))
    runs = espjax.train(first, out=tmp_path, progress=False)
    assert espjax.load(tmp_path, first)[0].step == runs[0].step == 96
    with pytest.raises(StoreError, match=r"env\.pool"):
        espjax.train(other, out=tmp_path, progress=False)
    with pytest.raises(StoreError, match=r"env\.pool"):
        espjax.load(tmp_path, other)


def test_bad_opponents_are_refused(plain):
    with pytest.raises(InputError, match="second player"):
        selfplay.against_itself(espjax.preset("dqn", "CartPole-v1"))
    with pytest.raises(InputError, match="list of runs"):
        selfplay.against(plain, [])
    with pytest.raises(InputError, match="scripted"):
        selfplay.against(plain, "scriptd")
