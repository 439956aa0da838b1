"""Demonstrations: reading them, cloning them and replaying them."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import espjax
from espjax.errors import InputError
from espjax.loops import Demonstrations
from espjax.store import demonstrations

SEEDED = settings(derandomize=True, deadline=None, max_examples=40, database=None)
HEADER = (
    "observation_0,observation_1,action,reward,next_observation_0,next_observation_1,terminated"
)
CSV = f"{HEADER}\n-1,-1,1,0,-1,0,0\n-1,0,1,0.5,-1,1,1\n"  # two steps to the right in "S.G"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("demonstrations") / "shown.csv"

    def from_text(text):
        path.write_bytes(text.encode())
        return demonstrations.read(path)

    return from_text


def replaying(shown, algorithm="q_learning"):
    return espjax.preset(algorithm, "GridWorld-v0").set({"loop.demonstrations": shown})


def started(experiment):
    return jax.jit(experiment.loop.init)(experiment.agent, experiment.env, 0)


def test_columns_become_fields(read):
    assert {field: rows.tolist() for field, rows in read(CSV).arrays.items()} == {
        "observation": [[-1, -1], [-1, 0]],
        "action": [[1], [1]],
        "reward": [[0], [0.5]],
        "next_observation": [[-1, 0], [-1, 1]],
        "terminated": [[0], [1]],
    }


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
        "Two steps, by hand\n\n" + CSV.replace(",", "\t") + "\t\t\n# the end\n",
        CSV.replace("observation_", "Obs ").replace(",", ", ").replace("1\n", "TRUE\n"),
        "\n".join(",".join(["note", *line.split(",")[::-1]]) for line in CSV.splitlines()),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == read(CSV)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5", "half", "line 3: reward is 'half'"),
        ("0.5", "", "line 3: reward is empty"),
        ("0.5", "nan", "line 3: reward has nan"),
        ("0.5", "1e39", "line 3: reward has inf"),
        ("0.5", "0,5", "line 3 has 8 cells"),
        ("0.5", '"1,500"', "line 3: 1,500 may be 1500 or 1.500"),
        ("-1,-1,1,0,", '-1,-1,1,"1,500",', "line 2: 1,500 may be"),  # beside 0.5
        ("0.5,-1,1,1\n", '"0,5",-1,1.000,1\n', "line 3: 1.000 may be"),
        (HEADER, f"0,0,1,0,0,0,0\n{HEADER}", "line 1 is a row above the header"),
        ("-1,-1,1,", "-1,-1,4,", "line 2: action has 4, which is not a whole number from 0 to 3"),
        ("-1,-1,1,", "-1,-1,1.5,", "line 2: action has 1.5"),
        ("-1,0,1,0.5", "7,0,1,0.5", "line 3: observation has 7, which is not from -1 to 1"),
        (",1,1\n", ",1,2\n", "line 3: terminated has 2"),
        (",observation_1", ",observation_2", "columns of observation skip"),
        (",observation_1", ",note", "observation has 1 numbers a step, but GridWorld-v0 has 2"),
        ("reward", "action", "line 1: two columns are named action"),
        ("reward", "actions", "both action and actions"),
        ("terminated", "done", "has no terminated, which replay needs"),
        ("action", "move", "no header with a column named action"),
        (CSV, HEADER, "no steps"),
    ],
)
def test_a_malformed_table_is_refused_by_line_or_field(read, old, new, message):
    with pytest.raises(InputError, match=re.escape(message)):
        replaying(read(CSV.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "observations"),
    [
        ("obs_0;obs_1;action\n0,012;1,107;1\n", [[0.012, 1.107]]),
        ("obs_0;obs_1;action\n-2,250;1,107;1\n", [[-2.25, 1.107]]),
        ("obs\taction\n999,125\t1\n0,5\t0\n", [[999.125], [0.5]]),
        ('obs,action\n"1,107",1\n"1234,567",0\n', [[1.107], [1234.567]]),
        ("obs;action\n1.107;1\n", [[1.107]]),
        ('obs,action,note\n1,1,"two\nlines, by hand"\n2,0,"odd" one\n3,0\n', [[1], [2], [3]]),
        (",obs,action,return\n0,5,1,\n1,6,0,2.5\n", [[5], [6]]),  # as pandas writes it
    ],
)
def test_every_number_of_a_sound_table_is_read(read, text, observations):
    np.testing.assert_array_equal(read(text).arrays["observation"], np.float32(observations))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('obs,action,note\n1,1,"odd\n2,0,\n3,0,\n', "line 2: a quote"),
        ('obs,action,note\n1,1,\n2,0,"odd\n3,0,\n4,0,"fine"\n5,1,\n', "line 3: a quote"),
        pytest.param('obs,action,x\n1,1,"odd\n' + "2,0,\n" * 30_000, "line 2: a quote", id="long"),
        ("obs,action,episode\n1,1,0\n1,0\n", "line 3 has 2 cells and line 2 has 3"),
        ("obs,action,note\n1,1,\n0,1,0,\n", "line 3 has 4 cells and line 2 has 3"),
        ("episode,obs,action,\n0,5,1,\n,0,1,1\n", "line 3: 1 is under no heading"),
    ],
)
def test_a_table_that_would_lose_or_shift_a_row_is_refused(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


def test_the_steps_that_were_read_are_counted(read, capsys):
    read("Episode,obs,action\n0,1,1\n\n0,2,0\n# the last\n0,3,0\n")
    assert re.fullmatch(r"Read 3 steps from .*, leaving out episode\.\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"obs": np.zeros((2, 2))}, "has no action"),
        ({"obs": np.zeros((2, 2)), "actions": np.zeros(3)}, "observation has 2 steps"),
        ({"obs": np.zeros((2, 2)), "actions": np.array([0, np.inf])}, "action[1] has inf"),
        ({"obs": np.zeros((1, 2)), "actions": np.array(["up"])}, "action holds str"),
        ({"obs": np.zeros((1, 2)), "actions": np.array([print])}, "Cannot read actions in"),
    ],
)
def test_malformed_arrays_are_refused_by_field(tmp_path, fields, message):
    np.savez(tmp_path / "shown.npz", **fields)
    with pytest.raises(InputError, match=re.escape(message)):
        demonstrations.read(tmp_path / "shown.npz")


@SEEDED
@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 4), st.integers(2, 13)),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    st.sampled_from(["shown.csv", "shown.npz"]),
)
def test_what_is_written_reads_back_exactly(tmp_path_factory, table, name):
    path = tmp_path_factory.getbasetemp() / name
    shown = Demonstrations.of({"observation": table[:, 1:], "action": table[:, 0]}, name)
    demonstrations.write(path, shown)
    assert demonstrations.read(path) == shown


@SEEDED
@given(st.integers(0, len(CSV)), st.integers(0, 5), st.text(',;"\n\r\0 -.e1x', max_size=4))
def test_a_damaged_table_is_read_or_refused_by_name(read, place, cut, inserted):
    try:
        shown = read(CSV[:place] + inserted + CSV[place + cut :])
    except InputError as error:
        assert "shown.csv" in str(error)
    else:
        assert all(np.isfinite(rows).all() for rows in shown.arrays.values())


def test_a_stored_run_learns_from_the_file_refuses_a_change_and_opens_without_it(cli, tmp_path):
    path, out = tmp_path / "shown.csv", tmp_path / "runs"
    path.write_text(CSV)
    # The agent's own episodes end after one step, so only the file tells it of any reward.
    changes = ["env.map=S.G", "env.max_steps_in_episode=1", f"loop.demonstrations={path}"]
    command = ["train", "q_learning", "GridWorld-v0", "--steps", 200, "--seeds", 2, "--out", out]
    command += [word for change in changes for word in ("--set", change)]
    assert cli(*command).code == 0
    stored = json.loads((out / "plan.json").read_text())["experiments"][0]["settings"]
    assert stored["loop.demonstrations"].startswith("shown.csv (sha256 ")

    path.write_text(CSV.replace(",", ";"))
    assert "Nothing is left" in cli(*command).text
    path.write_text(CSV.replace("0.5", "0.6"))
    assert "loop.demonstrations: stored" in cli(*command).text

    path.unlink()
    for run in espjax.load(out):
        values = run.q_values([[-1, -1], [-1, 0]])[:, 1]
        np.testing.assert_allclose(values, [0.9 * 0.5, 0.5], atol=1e-3)
    with pytest.raises(InputError, match="give that file again"):
        espjax.train(run.experiment.set({"loop.batch_size": 2, "loop.buffer_size": 2}))


def test_a_sweep_file_names_demonstrations(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shown.csv").write_text(CSV.replace("-1,-1,1,", "-1,-1,7,"))
    (tmp_path / "sweep.toml").write_text(
        'algorithm = "dqn"\nenv = "GridWorld-v0"\n[set]\nloop.demonstrations = "shown.csv"\n'
    )
    assert "line 2: action has 7" in cli("sweep", "sweep.toml", "--out", "runs").text


@pytest.mark.parametrize(
    ("algorithm", "env"), [("esp_table", "GridWorld-v0"), ("dqn", "Catch-bsuite")]
)
def test_demonstrations_join_a_prioritised_batch_of_any_agent(tiny, algorithm, env):
    experiment = tiny(algorithm, env)
    shown = Demonstrations.record(experiment.env, lambda *_: jnp.ones(1, int), 10)
    experiment = experiment.set({"loop.demonstrations": shown, "loop.replay": "prioritized"})
    agent, loop, key = experiment.agent, experiment.loop, jax.random.key(0)
    carry = jax.eval_shape(loop.init, agent, experiment.env, 0)
    after = jax.eval_shape(loop.advance, agent, experiment.env, 0, carry, 0, 1)
    assert jax.tree.structure(after) == jax.tree.structure(carry)

    like = jax.eval_shape(lambda buffer: buffer.sample(key, 1, 16), carry.memory.buffer)
    own = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like).replace(weight=np.zeros(16))
    batch = jax.device_get(jax.jit(loop.goals.imitation.mixed)(key, own))
    assert batch.action.tolist() == batch.weight.tolist() == [0] * 16 + [1] * 4
    for seen in batch.next_observation[16:]:
        assert seen.ravel().tolist() in shown.arrays["next_observation"].tolist()


def test_an_agent_with_features_needs_them_and_cannot_be_cloned(read):
    with pytest.raises(InputError, match="has no features"):
        replaying(read(CSV), "esp_table")
    changes = {"loop.demonstrations": read(CSV), "loop.cloning_updates": 1}
    with pytest.raises(InputError, match="GVFs"):
        espjax.preset("esp_table", "GridWorld-v0").set(changes)


def test_demonstrated_steps_stand_alone_beside_n_step_ones(tiny):
    experiment = tiny("dqn").set({"loop.lookahead": 3})
    push = lambda key, observations: np.ones(len(observations), int)  # noqa: E731
    shown = Demonstrations.record(experiment.env, push, steps=20)
    loop = experiment.set({"loop.demonstrations": shown}).loop
    buffer = started(experiment).memory.buffer
    batch = jax.jit(loop.goals.imitation.mixed)(jax.random.key(0), buffer.get(np.arange(16), 64, 3))
    exists = np.array([later.exists for later in batch.ahead])
    assert exists.tolist() == [[True] * 16 + [False] * 4] * 2
    np.testing.assert_array_equal(batch.ahead[-1].step.observation[16:], batch.observation[16:])


def test_cloning_copies_discrete_actions_into_q_values_and_their_target(tiny):
    seen = np.random.default_rng(0).normal(size=(200, 4))
    shown = Demonstrations.of({"observation": seen, "action": seen[:, 2] > 0})
    changes = {
        "loop.cloning_updates": 300,
        "loop.cloning_rate": 0.01,
        "loop.demonstration_ratio": 0,
    }
    experiment = tiny("dqn").set({"loop.demonstrations": shown, **changes})
    state = started(experiment).agent

    actions = jax.jit(experiment.agent.greedy)(state, seen)
    assert np.mean(actions == (seen[:, 2] > 0)) > 0.97
    jax.tree.map(np.testing.assert_array_equal, state.target_params, state.params)


def test_cloning_copies_continuous_actions(tiny):
    seen = np.random.default_rng(0).normal(size=(200, 3))
    shown = Demonstrations.of({"observation": seen, "action": seen[:, 0] / 2})
    changes = {"loop.cloning_rate": 0.003, "agent.normalize_observations": True}
    experiment = tiny("ppo", "Pendulum-v1").set({"loop.demonstrations": shown, **changes})

    actions = jax.jit(experiment.agent.greedy)(started(experiment).agent, seen)
    assert np.abs(actions[:, 0] - seen[:, 0] / 2).mean() < 0.05


def test_a_demonstrated_action_must_be_one_that_its_mask_allows():
    steps = {"observation": np.zeros((2, 4)), "action": [0, 1], "action_mask": [[1, 0], [1, 0]]}
    with pytest.raises(InputError, match=r"action\[1\] has 1, which is not allowed by its"):
        espjax.preset("ppo", "CartPole-v1").set({"loop.demonstrations": Demonstrations.of(steps)})
