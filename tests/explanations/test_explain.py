"""`espjax.explain`, against plain loops in float64 and combiners whose answers are known."""

import dataclasses
import itertools
from unittest import mock

import jax
import numpy as np
import pytest

import espjax
from espjax.envs import Env, EnvBatch
from espjax.errors import InputError
from espjax.explanations import ranking, rollouts
from espjax.explanations.episode import Episode, play
from espjax.explanations.explainer import Explainer, _compiled
from espjax.explanations.requests import check_bounds
from espjax.explanations.review import Review, peaks

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (40, 6)).astype(np.float32)
ONE = OBSERVATIONS[0]


def untrained(experiment):
    init = jax.jit(experiment.agent.init, static_argnums=1)
    return espjax.Run(0, 0, 0, experiment, init(jax.random.key(0), experiment.env.spec))


@pytest.fixture(scope="module")
def run(tiny):
    without_statistics = {"agent.standardize": False, "agent.fit_weights": False}  # or Q would be 0
    return untrained(tiny("esp_dqn", "Acrobot-v1").set(without_statistics))


def test_theta_is_the_mean_gradient_of_the_combiner(run):
    why = espjax.explain(run, OBSERVATIONS, preferred=2, other=0)
    gvfs, q = np.asarray(run.gvfs(OBSERVATIONS)), np.asarray(run.q_values(OBSERVATIONS))
    layers = jax.tree.map(np.float64, run.experiment.agent.combiner_layers(run.state))

    def combine(points):
        for weights, bias in layers[:-1]:
            points = np.maximum(points @ weights + bias, 0)
        return (points @ layers[-1][0] + layers[-1][1])[..., 0]

    times = (np.arange(4000)[:, None, None] + 0.5) / 4000
    path = gvfs[:, 0] + times * (gvfs[:, 2] - gvfs[:, 0])
    nudges = 1e-7 * np.eye(gvfs.shape[-1])
    theta = np.stack([(combine(path + n) - combine(path)).mean(0) / 1e-7 for n in nudges], -1)

    assert why.theta == pytest.approx(theta, abs=1e-3 * np.abs(theta).max())
    assert why.delta == pytest.approx(gvfs[:, 2] - gvfs[:, 0], abs=1e-5)
    assert why.q_gap == pytest.approx(q[:, 2] - q[:, 0], abs=1e-4)
    assert why.contributions.sum(-1) + why.residual == pytest.approx(why.q_gap, abs=1e-5)
    assert np.abs(why.residual).max() < 1e-5 * np.abs(q).max()
    assert (why.preferred_name[0], why.other_name[0]) == ("torque +1", "torque -1")


def test_the_msx_is_the_smallest_sufficient_set(run):
    why = espjax.explain(run, OBSERVATIONS, preferred=2, other=0)
    assert 0 < why.holds.sum() < len(why)
    for one in why:
        worth = np.float64(one.contributions)
        against = -worth[worth < 0].sum()
        sizes = range(1, len(worth) + 1)
        enough = (
            n for n in sizes if any(sum(c) > against for c in itertools.combinations(worth, n))
        )
        assert one.msx.sum() == next(enough, 0)
        assert one.holds == (worth[one.msx].sum() > against)


def test_swapping_the_actions_only_flips_the_signs(run):
    one, two = (espjax.explain(run, OBSERVATIONS, *pair) for pair in ((0, 1), (1, 0)))
    for name in ("delta", "contributions", "q_gap", "residual"):
        np.testing.assert_array_equal(getattr(one, name), -getattr(two, name))
    np.testing.assert_array_equal(one.theta, two.theta)
    np.testing.assert_array_equal(one.swapped().msx, two.msx)
    assert one.swapped().sentence == two.sentence


def test_the_defaults_are_the_best_two_legal_actions(run):
    order = np.argsort(-np.asarray(run.q_values(OBSERVATIONS)), axis=1)
    why = espjax.explain(run, OBSERVATIONS)
    assert [why.preferred.tolist(), why.other.tolist()] == order[:, :2].T.tolist()
    assert why.holds.all()
    why = espjax.explain(run, OBSERVATIONS, mask=np.arange(3) != order[:, :1])
    assert [why.preferred.tolist(), why.other.tolist()] == order[:, 1:].T.tolist()
    why = espjax.explain(run, OBSERVATIONS, other=order[:, 0])
    assert why.preferred.tolist() == order[:, 1].tolist()
    assert not why.holds.any()


def test_any_batch_gives_each_decision_its_own_answer_from_two_programs(run, monkeypatch):
    flat = espjax.explain(run, OBSERVATIONS, "no torque")
    traced = mock.Mock(wraps=ranking.pair)
    monkeypatch.setattr(ranking, "pair", traced)
    shaped = espjax.explain(run, OBSERVATIONS.reshape(5, 8, 6), 1)
    single = espjax.explain(run, OBSERVATIONS[19].tolist(), 1)
    empty = espjax.explain(run, OBSERVATIONS[:0])
    large, _ = (espjax.explain(run, np.tile(OBSERVATIONS, (n, 1)), 1) for n in (250, 111))

    assert traced.call_count == 1
    assert (shaped.shape, single.shape, empty.shape) == ((5, 8), (), (0,))
    assert shaped[2, 3].sentence == shaped[..., 3][2].sentence == single.sentence
    assert single.sentence == flat[19].sentence
    assert large.contributions == pytest.approx(np.tile(flat.contributions, (250, 1)), abs=1e-5)
    assert "10,000 decisions" in repr(large) and "0 decisions" in repr(empty)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": ONE[:4]}, r"shape \(4,\), but this agent reads \(6,\)"),
        ({"observation": [ONE, ONE * np.nan]}, r"holds nan at index \[1, 0\]"),
        ({"observation": [1e300] * 6}, r"holds 1e\+300"),
        ({"observation": [[1], [2, 3]]}, "not an array of numbers"),
        ({"observation": [None] * 6}, "give an array of numbers"),
        ({"observation": None, "mask": [1, 1, 1]}, "needs its observation"),
        ({"observation": [2, *ONE[1:]]}, '"cos shoulder" is .* from -1 to 1'),
        ({"state": 1.0}, "state is .* but this run's is"),
        ({"preferred": 3}, "preferred=3 is not a legal action: Acrobot-v1 has actions 0 to 2"),
        ({"other": -1}, "other=-1 is not a legal action"),
        ({"other": 0.5}, "give its number or its name"),
        ({"other": "no torc"}, "did you mean 'no torque'"),
        ({"preferred": 1, "other": "no torque"}, r"the same action, 1 \(no torque\)"),
        ({"preferred": [0, 1]}, r"preferred has shape \(2,\)"),
        ({"mask": [True, False]}, "for each of the 3 actions"),
        ({"mask": [1, 0, 1], "other": 1}, r"other=1 \(no torque\) is illegal in this observation"),
        ({"observation": [ONE] * 2, "mask": [[1, 1, 1], [0, 0, 1]]}, "legal in observation 1"),
        ({"mask": [1, 0, 0]}, "Fewer than two actions are legal"),
    ],
)
def test_bad_input_is_named(run, arguments, message):
    with pytest.raises(InputError, match=message):
        espjax.explain(run, **{"observation": ONE} | arguments)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "dqn_full"])
def test_other_agents_need_the_state(tiny, algorithm):
    with pytest.raises(InputError, match=r"does not predict these features.*Give state="):
        espjax.explain(espjax.Run(0, 0, 0, tiny(algorithm), None), np.zeros(4))


def test_bounds_hold_only_where_the_environment_keeps_them():
    env, rows = Env.create("CartPole-v1"), np.array([[0, 0, 0.1, 1e9], [5.0, 0, 0, 0]])
    with pytest.raises(InputError, match=r'"cart position" is 5 in observation 1.* -4.8 to 4.8'):
        check_bounds(env, rows, lambda: np.zeros((2, 4)))
    check_bounds(env, rows, lambda: np.array([[-6, 0, 0, 0], [0, 0, 0, 0]]))


@pytest.mark.parametrize(
    ("game", "action", "channel", "moves"),
    [("Breakout", "right", "paddle", (0, 1)), ("Freeway", "up", "chicken", (-1, 0))],
)
def test_minatar_names_match_the_game(game, action, channel, moves):
    env = Env.create(f"{game}-MinAtar").set({"features": "generic"})
    step = jax.jit(env.gymnax.step_env)
    first, state = jax.jit(env.gymnax.reset_env)(jax.random.key(0), env.params)
    state = state.replace(move_timer=0) if game == "Freeway" else state
    second = step(jax.random.key(0), state, env.traits.action_names.index(action), env.params)[0]
    index = env.traits.observation_names.index(channel)
    before, after = (np.argwhere(np.asarray(seen)[..., index])[0] for seen in (first, second))
    assert tuple(after - before) == moves
    assert f"change in {channel} cells" in env.spec.feature_names


def test_playing_and_ranking_use_the_precision_of_run_act(run):
    player = Explainer.of(run).player
    block = rollouts.Rollouts.of(
        player.env.spec, rollouts.start(player, (0, 0, 0), 4), (0, 0, 0), rollouts.Behaviour()
    )
    for program in (
        jax.make_jaxpr(rollouts._advance)(player, block, 0, np.zeros(7, np.float32)),
        jax.make_jaxpr(_compiled(ranking._scores, 0))(player, OBSERVATIONS, None, None),
    ):
        assert str(program).count("dot_general") == str(program).count("=(Precision.HIGHEST") > 0


def test_a_diverged_run_is_refused(run):
    params = jax.tree.map(lambda array: np.full_like(array, np.nan), run.state.params)
    with pytest.raises(InputError, match="diverged"):
        espjax.explain(dataclasses.replace(run, state=run.state.replace(params=params)), ONE)


def test_tug_of_war_compares_legal_purchases_only(tiny):
    run = untrained(tiny("esp_dqn", "TugOfWar-v0", features="detailed"))
    env = run.experiment.env
    observation = np.asarray(jax.jit(env.gymnax.reset)(jax.random.key(0), env.params)[0])
    legal = np.asarray(jax.jit(env.spec.legal_actions)(observation))

    why = espjax.explain(run, observation)
    assert legal[why.preferred] and legal[why.other] and why.contributions.shape == (131,)
    assert len(repr(why).splitlines()) < 40
    with pytest.raises(InputError, match="is illegal"):
        espjax.explain(run, observation, other=legal.argmin())


def test_an_episode_can_be_reviewed_from_its_best_action_to_its_worst(run):
    review = Review(run, Episode(EnvBatch(OBSERVATIONS, None)))
    q = np.asarray(run.q_values(OBSERVATIONS))
    decisions = review.answers(review.against_worst())
    assert decisions.why.q_gap == pytest.approx(np.ptp(q, axis=1), abs=1e-4)
    assert decisions.widest() == np.argsort(-np.ptp(q, axis=1))[:5].tolist()
    times, why = review.answers(review.pairs(review.questions()))
    assert times.tolist() == np.repeat(np.arange(40), 3).tolist()
    assert why.holds.all() and ((why.preferred + why.other).reshape(40, 3).sum(1) == 6).all()


def test_the_widest_gaps_are_different_moments():
    gaps = -np.abs(np.arange(500) - 100.0) + 1000
    gaps[400] = 995.5
    assert peaks(np.arange(500), gaps, 3) == [100, 400, 90]


def test_an_episode_records_the_states_before_each_action(tiny):
    run = untrained(tiny("esp_dqn"))
    episode = play(run, epsilon=1.0)
    state = episode.position.state
    assert episode.finished and state.time.tolist() == list(range(len(episode)))
    # The push outweighs every other force on the cart.
    assert (np.diff(state.x_dot) > 0).tolist() == (episode.action[:-1] == 1).tolist()
    assert episode.explored.tolist() == (episode.action != run.act(episode.position[0])).tolist()
    np.testing.assert_array_equal(play(run, 1.0, most_steps=3).action, episode.action[:3])
    assert play(run, 1.0, most_steps=3).summary == "the first 3 steps, return 3"
    assert play(run, 1.0, number=1).position.state.x[0] != state.x[0]
