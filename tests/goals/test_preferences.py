"""Learning from preferences: the mathematics, the oracle's rounds, and a person's answers."""

import math
import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import espjax
from espjax import ops
from espjax.errors import InputError
from espjax.goals.preferences import draw_pairs
from espjax.store import answers

PAYS_RIGHT = "S.+\n+ = floor 1"
SMALL = {"loop.reward_hidden": "8", "loop.reward_updates": "300"}


def test_the_loss_is_the_cross_entropy_of_bradley_terry_with_lapses():
    rewards = np.array([[1.0, 2.0, 50.0], [0.5, 0.0, 0.5]])
    logit = ops.preference_logits(rewards, np.array([[1, 1, 0], [1, 1, 1]], bool))
    chance = 0.9 * math.exp(3) / (math.exp(3) + math.exp(1)) + 0.05
    first, second = -math.log(chance), -math.log(1 - chance)

    losses = jax.jit(ops.preference_loss)(logit, np.array([1, 0, 0.5]), 0.1)
    np.testing.assert_allclose(losses, [first, second, (first + second) / 2], rtol=1e-5)


def test_the_loss_of_a_confident_mistake_stays_finite():
    loss, slope = jax.jit(jax.value_and_grad(ops.preference_loss))(-200.0, 1.0)
    assert (loss, slope) == pytest.approx((200, -1))


def test_the_oracle_prefers_the_higher_return_and_sees_a_tie_through_rounding():
    rewards = np.float32(
        [[[1, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 1]], [[1e8, 3, 3], [3, 3, 1e8]]]
    )
    labels = jax.jit(ops.oracle_preferences)(rewards, np.ones((3, 2, 3), bool))
    assert labels.tolist() == [1, 0, 0.5]


def test_disagreement_is_the_variance_of_the_members_chances():
    logits = np.log([[3, 3], [3, 1 / 3]])
    np.testing.assert_allclose(jax.jit(ops.preference_disagreement)(logits), [0, 1 / 16], atol=1e-6)


@pytest.mark.parametrize("written", [2, 7, 23])
def test_segments_stay_within_an_episode_and_within_what_the_ring_holds(written):
    times, done = np.full((10, 1), -1), np.zeros((10, 1), bool)
    for time in range(written):
        times[time % 10], done[time % 10] = time, time % 5 == 4
    draw = jax.jit(draw_pairs, static_argnums=(2, 3))
    index, valid = jax.device_get(draw(jax.random.key(0), done, 100, 3, written))

    drawn = {tuple(t[v]) for t, v in zip(times[index][:, 0], valid[:, 0], strict=True)}
    starts = range(max(written - 10, 0), max(written - 2, 1))
    assert drawn == {tuple(range(t, min(t + 3, t // 5 * 5 + 5, written))) for t in starts}


@pytest.fixture(scope="module")
def taught():
    changes = {"env.map": PAYS_RIGHT, "env.max_steps_in_episode": 10, "loop.steps": 2000}
    changes |= {"loop.preferences": 62, "loop.preference_rounds": 3, "loop.segment_length": 4}
    return espjax.preset("q_learning", "GridWorld-v0").set(changes | SMALL)


def test_an_agent_learns_the_task_from_the_oracle_however_training_is_cut_up(taught):
    often, once = (
        espjax.train(taught.set({"loop.evaluations": count}), 2, progress=False) for count in (4, 1)
    )
    assert often.final["eval_return"].tolist() == [8, 8]
    spaced = often.curves.query("seed == 0").tail(4)
    assert spaced["answers"].tolist() == [0, 20, 40, 60]
    assert spaced["q_value"].iloc[0] == 0  # it was paid by then, and saw none of it
    np.testing.assert_array_equal(often[1].state.params["table"], once[1].state.params["table"])


@pytest.mark.parametrize("algorithm", ["sarsa", "monte_carlo"])
def test_the_oracle_watches_whole_rollouts(algorithm):
    changes = {"env.map": PAYS_RIGHT, "env.step_reward": 1, "loop.rollout_length": 5}
    experiment = espjax.preset(algorithm, "GridWorld-v0").set(changes | {"loop.preferences": 20})
    agent, loop, env = experiment.agent, experiment.loop, experiment.env

    @jax.jit
    def watched():
        carry = loop.advance(agent, env, 0, loop.init(agent, env, 0), 1, 2)
        return carry.goals.reward_learner.oracle.recent

    recent = jax.device_get(watched())
    assert np.flatnonzero(recent.reward).tolist() == [5, 6, 7, 8, 9]
    assert recent.done[9, 0] == (algorithm == "monte_carlo")  # whose next rollout starts afresh


def test_too_few_steps_for_the_rounds_are_refused(taught):
    with pytest.raises(InputError, match="too few for 3 rounds"):
        taught.set({"loop.steps": 3})


@pytest.fixture(scope="module")
def asked(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("asked") / "questions"
    options = ["--pairs", 8, "--length", 1, "--set", f"env.map={PAYS_RIGHT}"]
    result = cli("ask", "GridWorld-v0", "--out", folder, *options)
    assert result.code == 0, result.text
    return folder


@pytest.fixture
def folder(asked, tmp_path):
    return shutil.copytree(asked, tmp_path / "questions")


def test_answers_alone_teach_an_agent_and_lead_to_another_round(cli, folder, tmp_path):
    assert Image.open(folder / "pair-0008.png").width > 300
    # Against the environment's own reward, this judge likes the left.
    columns = answers.Questions.read(folder).pairs.observation[:, :, 0, 1]
    words = np.array(["A", "same", "B"])[np.sign(columns[:, 0] - columns[:, 1]).astype(int) + 1]
    sheet = "pair,answer\n" + "".join(f"{n},{word}\n" for n, word in enumerate(words, 1))
    (folder / "answers-1.csv").write_text(sheet)

    changes = {"env.map": PAYS_RIGHT, "loop.steps": 2000, "loop.answers": folder, **SMALL}
    experiment = espjax.preset("q_learning", "GridWorld-v0", changes=changes)
    runs = espjax.train(experiment, out=tmp_path / "runs", progress=False)
    assert runs[0].act([[-1, 0], [-1, 1]]).tolist() == [3, 3]

    result = cli("ask", tmp_path / "runs", "--out", folder, "--pairs", 1, "--length", 1)
    assert result.code == 0, result.text
    assert (folder / "answers-1.csv").read_text() == sheet
    assert (folder / "answers-2.csv").read_text() == "pair,picture,answer\n9,pair-0009.png,\n"
    assert answers.read(folder) == experiment.setting("loop.answers")
    with pytest.raises(InputError, match="not of CartPole-v1"):
        espjax.preset("dqn", "CartPole-v1", changes={"loop.answers": folder})


def test_answers_are_matched_by_number_as_a_spreadsheet_saves_them(folder, capsys):
    text = "\ufeffMy answers\r\nAnswer;Pair;Ann;\r\n b ;3;A;x\r\nSkip;2;\r\n;4\r\n;;\r\nTie;1;\r\n"
    (folder / "answers-1.csv").write_bytes(text.encode())
    arrays, pairs = answers.read(folder).arrays, answers.Questions.read(folder).pairs

    assert arrays["label"].tolist() == [0.5, 0]
    np.testing.assert_array_equal(arrays["action"], pairs.action[[0, 2]])
    assert "Read answers to 2 of the 8 pairs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pair,answer\n1,A\n\n2,left\n", "line 4: the answer 'left' is not A, B, same or skip"),
        ("pair,answer\n9,A\n", "line 2: pair '9' is not in this round"),
        ("pair,answer\n#REF!,A\n", "line 2: pair '#REF!'"),
        ("pair,answer\n1,A\n1,B\n", "line 3: pair 1 is in line 2 too"),
        ("pair,answer\n1,A,B\n", "line 2 has 3 cells"),
        ('pair,picture,answer,note\n1,p,A,"odd\n2,p,B,\n3,p,A,\n', "line 2: a quote"),
        ("pair,picture,answer\n1,p,A\n2,B\n", "line 3: 'B' is under picture"),
        ("pair,picture,answer,\n1,p,A,\n2,p,,B\n", "line 3: 'B' is under no heading"),
        ("pair,answer,note\n1,A,\n2,,same\n", "line 3: 'same' is under note"),
        ("pair,picture,answer\n1,p,A\n2,pair-0002.png B,\n", "line 3: 'pair-0002.png B' is under"),
        ("pair,picture,answer\n1,pair-0002.png,A\n", "line 2: pair 1 stands beside pair-0002.png"),
        ("2,B\npair,answer\n1,A\n", "line 1 is a row above the header"),
        ("number,answer\n1,A\n", "no column named pair"),
        ("1,A\n", "no header with a column named answer"),
        ("pair,answer\n1,\n", "no answer yet"),
    ],
)
def test_malformed_answers_are_refused_by_line(folder, text, message):
    (folder / "answers-1.csv").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        answers.read(folder)


def test_answers_without_their_pairs_are_refused(folder):
    for number in 1, 2:
        (folder / f"answers-{number}.csv").write_text("pair,answer\n1,A\n")
    with pytest.raises(InputError, match=r"answers-2\.csv exists without pairs-2\.npz"):
        answers.read(folder)


def test_damaged_pairs_are_refused_by_field(folder):
    np.savez(folder / "pairs-1.npz", valid=np.ones((8, 2, 1)), observation=np.ones((8, 2, 1, 2)))
    with pytest.raises(InputError, match=r"pairs-1\.npz: action"):
        answers.read(folder)
