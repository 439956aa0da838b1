"""The grid world: its maps, its rules, its model and its pictures."""

import re

import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from espjax.envs.grid_map import MAX_SIDE, Kind, load_map
from espjax.envs.grid_world import EVENTS, GridParams, GridState, GridWorld
from espjax.errors import InputError
from espjax.figures.drawings.grid_world import draw, draw_policy, draw_values
from espjax.ops.planning import gvf_fixed_point, policy_iteration, value_iteration

ENV = GridWorld()
UP, RIGHT, DOWN, LEFT = range(4)
SMALL = GridParams(map="S+#T\n-..G\n.C#.\n+ = 2\n- = -3\nG = 10", slip=0.3, step_reward=-0.5)
DISTANCES = 28 - np.add.outer(np.arange(15), np.arange(15)).ravel()
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def state_at(row, column):
    return GridState(time=0, position=jax.numpy.array([row, column]), entered=0, blocked=False)


def test_value_iteration_reproduces_the_lectures_table():
    values = np.asarray(value_iteration(ENV.model(ENV.default_params), 0.9).values)
    assert values == pytest.approx(26.24 * 0.9**DISTANCES, rel=0.01)
    assert values == pytest.approx(5 / 0.19 * 0.9**DISTANCES, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sparse", 5 * 0.9**27),
        ("shaped", 5 * 0.9**27 - sum(0.9**step * (28 - step) / 100 for step in range(28))),
        ("misleading", 0.9**6 * 0.5 / 0.19),  # pacing over the bonus beats the goal
    ],
)
def test_the_reward_maps_have_their_closed_form_values(name, value):
    solution = value_iteration(ENV.model(GridParams(map=name)), 0.9)
    assert np.asarray(solution.values)[0] == pytest.approx(value, rel=1e-5)


def test_the_cliff_is_gymnasiums_cliff_walking():
    params = GridParams(map="cliff")
    model = jax.tree.map(np.asarray, ENV.model(params))
    oracle = gymnasium.make("CliffWalking-v1").unwrapped.P
    for state, action in np.ndindex(37, 4):
        [(_, *expected)] = oracle[state][action]
        ours = [model.successors, model.rewards, model.terminated]
        assert [table[state, action, 0] for table in ours] == expected
    solution = policy_iteration(model, 1.0)
    assert solution.converged
    assert solution.values @ model.initial == pytest.approx(-13)


def test_the_policy_is_right_even_far_from_any_reward():
    params = GridParams(map="S" + "." * 598 + "G")
    solution = value_iteration(ENV.model(params), 0.9)
    assert np.all(np.asarray(solution.greedy)[:-1] == RIGHT)
    assert np.asarray(solution.values)[0] == pytest.approx(0.9**598, rel=1e-4, abs=0)


def test_the_model_follows_the_rules():
    model = jax.tree.map(np.asarray, ENV.model(SMALL))
    # Down from the centre: over the cliff, or a slip to the right or to the left.
    assert model.probabilities[5, DOWN] == pytest.approx([0.7, 0.15, 0.15])
    assert model.successors[5, DOWN].tolist() == [0, 6, 4]
    assert model.rewards[5, DOWN].tolist() == [-1.5, -0.5, -0.5]
    # Into a wall from the bonus; into the goal.
    assert (model.successors[1, RIGHT, 0], model.rewards[1, RIGHT, 0]) == (1, 1.5)
    assert model.terminated[6, RIGHT].tolist() == [True, False, False]
    unused = [2, 3, 7, 9, 10]
    assert model.terminated[unused].all() and not model.rewards[unused].any()


def test_sampled_steps_and_starts_match_the_model():
    params = SMALL.replace(random_start=0.5)
    index, samples = ENV.state_index(params), 2000

    def sample(seed, cell, action):
        key = jax.random.key(seed)
        state = state_at(cell // 4, cell % 4)
        observation, _, reward, terminated, _ = ENV.step_env(key, state, action, params)
        start = index(ENV.reset(key, params)[0])
        return index(observation), reward, terminated, start

    seeds = np.arange(12 * 4 * samples)
    drawn = jax.jit(jax.vmap(sample))(seeds, *np.indices((12, 4, samples))[:2].reshape(2, -1))
    *drawn, starts = (np.asarray(part).reshape(12, 4, samples, 1) for part in drawn)
    model = jax.tree.map(np.asarray, ENV.model(params))
    listed = [part[:, :, None] for part in (model.successors, model.rewards, model.terminated)]

    matches = np.all([ours == theirs for ours, theirs in zip(drawn, listed, strict=True)], 0)
    twins = np.all([part == part.swapaxes(2, 3) for part in listed], 0)
    assert matches.any(-1).all()
    expected = (twins * model.probabilities[:, :, None]).sum(-1)
    assert matches.mean(2) == pytest.approx(expected, abs=4 * 0.5 / samples**0.5)
    frequencies = np.bincount(starts.ravel(), minlength=12) / starts.size
    assert frequencies == pytest.approx(model.initial, abs=0.007)


def test_the_events_add_up_to_the_value():
    model, (features, _) = ENV.model(SMALL), ENV.model_features(SMALL, EVENTS)
    best = value_iteration(model, 0.9)
    gvfs = np.asarray(gvf_fixed_point(model, best.greedy, features, 0.9).gvfs)
    assert gvfs @ [10, -1, 1, -1, 0, -0.5] == pytest.approx(np.asarray(best.q_values), abs=1e-4)
    assert np.asarray(features)[0, UP, :, 4].tolist() == [1, 1, 0]  # blocked up and left, not right


def test_the_time_limit_truncates_and_does_not_terminate():
    params = GridParams(map="S.G", max_steps_in_episode=1)
    step = jax.jit(lambda: ENV.step_env(jax.random.key(0), state_at(0, 0), RIGHT, params))
    observation, state, _, terminated, _ = step()
    assert ENV.is_truncated(state, params) and not terminated
    assert observation.tolist() == [-1, 0]


def test_state_index_inverts_the_observation_on_the_widest_map():
    params = GridParams(map="S" + "." * (MAX_SIDE - 1) + ("\n" + "." * MAX_SIDE) * 2)
    index, cells = ENV.state_index(params), np.arange(ENV.num_states(params))
    round_trip = jax.vmap(
        lambda cell: index(ENV.get_obs(state_at(*divmod(cell, MAX_SIDE)), params))
    )
    np.testing.assert_array_equal(jax.jit(round_trip)(cells), cells)
    assert len({index, ENV.state_index(params)}) == 1


def test_an_impossible_chance_is_refused():
    with pytest.raises(InputError, match=re.escape("env.slip=20 is not")):
        ENV.check_params(GridParams(slip=20))


@seeded
@given(
    st.integers(1, 5).flatmap(
        lambda n: st.lists(st.text(".#GTC+", min_size=n, max_size=n), min_size=1, max_size=5)
    ),
    st.sampled_from(["", " ", "\t", "\u00a0"]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n", " ; a = comment\n", "\u2028"]),
    st.sampled_from(["", "\ufeff", "\n\n", "\ufeff; title\r\n"]),
    st.floats(-1e6, 1e6, width=32),
)
def test_a_map_means_the_same_however_it_is_typed(rows, gap, ending, opening, reward):
    rows = ["S" + rows[0][1:], *rows[1:]]
    lines = [gap + gap.join(row) for row in rows] + [f"+{gap}={gap}{reward}"]
    grid = load_map(opening + ending.join(lines))
    kinds = {".": 0, "+": 0, "S": 1, "#": 2, "G": 3, "T": 4, "C": 5}
    rewards = {"G": 1, "T": -1, "C": -1, "+": reward}
    assert grid.kinds.tolist() == [[kinds[cell] for cell in row] for row in rows]
    assert grid.rewards.tolist() == [[rewards.get(cell, 0) for cell in row] for row in rows]


@seeded
@given(st.lists(st.sampled_from([*"S.#Gx=;\n\t -1", "\nG = ", "\nblocked=", "wall ", "nan"])))
def test_any_text_is_a_map_or_an_error_that_points_into_it(pieces):
    text = "S.\n" + "".join(pieces)
    try:
        assert np.sum(load_map(text).kinds == Kind.START) == 1
    except InputError as error:
        line, column = map(int, re.match(r"Map line (\d+), column (\d+)", str(error)).groups())
        assert text.split("\n")[line - 1][column - 1].strip()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "line 1, column 1: there are no cells"),
        ("S .\n\n. x", "line 3, column 3: unknown cell 'x'"),
        ("S..\r\n. G", "line 2, column 3: this row has 2 cells and the first has 3"),
        ("S.\n...G", "line 2, column 3: this row has 4 cells"),
        ("\n..G", "line 2, column 1: the grid that begins here has no start"),
        ("S.\n.S", "line 2, column 2: a second start"),
        ("SG\nG = 1,5", "line 2, column 5: cannot read '1,5'"),
        ("SG\nG = gaol 1", "line 2, column 5: cannot read 'gaol'"),
        ("SG\nG = goal nan", "line 2, column 10: the reward nan"),
        ("SG\nG = 1 goal", "line 2, column 7: 'goal' follows the reward"),
        ("SG\nG =", "line 2, column 1: write a legend line"),
        ("SG\nG = 1\nG = 2", "line 3, column 1: 'G' is already defined on line 2"),
        ("SG\n# = -1", "line 2, column 5: a wall is never entered"),
        ("SG\nslip = 0.1", "line 2, column 1: 'slip' is neither"),
        ("SG\nblocked = wrap", "line 2, column 11: blocked is 'wrap'"),
        ("S;.;.;G\n.;#;.;.\n.;.;.;T", "line 1, column 2: ';' starts a comment, so '.' would"),
        ("S..; ..G", "line 1, column 4: ';' starts a comment, so '..G' would be lost"),
        ("SGT\nG = 10; T = trap -5", "line 2, column 7: ';' starts a comment"),
        ("S,.,G", "line 1, column 2: unknown cell ','; give each row"),
        ("S\t\t\tG\n.\t\t\tT", "line 1, column 3: the cell before this tab is empty"),
        ("S\t.\t\n\t.\tG", "line 2, column 1: the cell before this tab is empty"),
        ("S\t\n\tG", "line 2, column 1: the cell before this tab is empty"),
        ("S\t.\n\t\n.\tG", "line 2, column 1: the cell before this tab is empty"),
        ("SG\ng = 10", "line 2, column 1: the map has no 'g'; did you mean 'G'?"),
        pytest.param("S" + "." * 1000, "column 1001: a map has at most 1000 columns", id="wide"),
        pytest.param("S" + "\n." * 1000, "line 1001, column 1: a map has at most", id="tall"),
        ("clif", "did you mean 'cliff'?"),
        (3, "map=3 is not text"),
    ],
)
def test_a_malformed_map_names_the_place_and_the_fix(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_map(text)


def test_comments_and_spare_legend_entries_change_no_map():
    grid = load_map(";S..\n\tS\t.; the start\n\t.\tG\t; row 2\nG = 10 ; G = 5\ng = 3\nX = trap")
    assert grid.rewards.tolist() == [[0, 0], [0, 10]]


def test_pictures_put_each_thing_in_its_cell():
    state_ax, value_ax = Figure().subplots(1, 2)
    draw(state_ax, state_at(1, 2), SMALL)
    assert tuple(state_ax.patches[-1].center) == (2, 1)

    image = draw_values(value_ax, np.arange(12.0), SMALL)
    assert image.get_array().compressed().tolist() == [0, 1, 4, 5, 6, 8, 11]
    assert {text.get_text(): text.get_position() for text in value_ax.texts}["6"] == (2, 1)

    draw_policy(value_ax, np.full(12, DOWN), SMALL)
    arrows = value_ax.collections[-1]
    assert value_ax.yaxis_inverted() and (arrows.V > 0).all() and not arrows.U.any()
    assert (arrows.Y * 4 + arrows.X).tolist() == [0, 1, 4, 5, 6, 8, 11]
