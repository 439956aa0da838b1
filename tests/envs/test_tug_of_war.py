"""Tug-of-War. One compiled step plays every match, with the opponent's moves passed as weights."""

import functools
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

from espjax.envs import features
from espjax.envs.tug_of_war import Params, TugOfWar, combat, game, opponents, purchases
from espjax.errors import InputError
from espjax.figures.drawings.tug_of_war import draw

ENV, GAMES = TugOfWar(), 128
SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/experiments/tug_of_war.py"))
PRICES, PYLONS_TOTAL = np.array([50, 75, 200]), np.array([0, 300, 700, 1200])
RANDOM, SCRIPTED, ANYTHING = -1, -2, -3  # styles of play; any other is that action, repeated
action_named = ENV.action_names.index


def policy(style, key, observation):
    anything = (65 * jax.random.uniform(key)).astype(int) - 5  # often illegal
    moves = [opponents.random(key, observation), opponents.scripted(key, observation), anything]
    return jnp.where(style < 0, jnp.stack(moves)[-1 - style], style)


@jax.jit
def step_all(key, observations, states, style, params):
    def step(keys, observation, state):
        action = policy(style, keys[0], observation)
        after, next_state, reward, over, _ = ENV.step_env(keys[1], state, action, params)
        return features.Step(observation, state, action, reward, after, next_state, over, None)

    return jax.vmap(step)(jax.random.split(key, (GAMES, 2)), observations, states)


reset_all = jax.jit(jax.vmap(ENV.reset_env, (0, None)))


@functools.cache
def play(style, *pool):
    """Steps [waves, games] in NumPy, which of them precede the game's end, and the scores."""
    params = Params().against(policy, np.array(pool * (2 // len(pool))))
    observations, states = reset_all(jax.random.split(jax.random.key(0), GAMES), params)
    history = []
    for key in jax.random.split(jax.random.key(1), 40):
        history.append(step_all(key, observations, states, style, params))
        observations, states = history[-1].next_observation, history[-1].next_state
    steps = jax.tree.map(lambda *leaves: np.stack(leaves), *history)
    live = np.cumsum(steps.terminated, 0) - steps.terminated == 0
    return SimpleNamespace(steps=steps, live=live, scores=(steps.reward * live).sum(0))


def live_steps(*styles):
    match = play(*styles)
    return jax.tree.map(lambda leaf: leaf[match.live], match.steps)


def test_the_table_holds_every_affordable_purchase_once_by_cost():
    assert len(set(ENV.action_names)) == ENV.num_actions == 3682
    assert ENV.action_names[0] == "buy nothing"
    named_costs = []
    for name in ENV.action_names:
        counts = {noun: int(n) for n, noun in re.findall(r"(\d+) (\w+?)s?\b", name)}
        buildings = [counts.get(kind, 0) for kind in ("marine", "baneling", "immortal")]
        named_costs.append(PRICES @ buildings + PYLONS_TOTAL[counts.get("pylon", 0)])
    assert named_costs == sorted(named_costs) == purchases.COSTS[0].tolist()
    assert named_costs[-1] == 1500


@pytest.mark.parametrize(
    ("winner", "loser"),
    [("400", "001"), ("003", "080"), ("040", "600"), ("800", "002"), ("060", "900")],
)
def test_marines_beat_immortals_beat_banelings_beat_marines_at_equal_cost(winner, loser):
    assert PRICES @ list(map(int, winner)) == PRICES @ list(map(int, loser))
    health = SCRIPT["replay"](f"{winner} " * 12, f"{loser} " * 12)[-1]
    assert (health[:, 0] == 2000).all()
    assert (health[:, 1] < 2000).all()


@pytest.mark.parametrize(("attacker", "defender", "recorded"), SCRIPT["RECORDED"])
def test_base_damage_is_within_8_percent_of_the_recorded_games(attacker, defender, recorded):
    health = SCRIPT["replay"](attacker, defender)
    assert (health[0] == 2000).all()
    assert (health[..., 0] == 2000).all()
    np.testing.assert_allclose(
        2000 - health[1:, :, 1].mean(1), 2000 - np.array(recorded), rtol=0.08
    )


@pytest.mark.parametrize("styles", [(RANDOM, SCRIPTED), (ANYTHING, ANYTHING), (0, 0)])
def test_minerals_are_conserved_and_nobody_overspends(styles):
    steps = live_steps(*styles)
    before, after = steps.state, steps.next_state
    built = after.buildings - before.buildings
    spent = built.sum(2) @ PRICES + PYLONS_TOTAL[after.pylons] - PYLONS_TOTAL[before.pylons]
    assert (built >= 0).all()
    assert (built.any(3).sum(2) <= 1).all()
    assert (spent <= before.minerals).all()
    expected = np.minimum(before.minerals - spent + 100 + 75 * after.pylons, 1500)
    np.testing.assert_array_equal(after.minerals, expected)


def test_the_mask_and_the_afterstate_agree_exactly_with_the_step():
    steps = live_steps(ANYTHING, RANDOM)
    masks = np.asarray(jax.jit(jax.vmap(ENV.legal_actions))(steps.observation))
    legal = (steps.action >= 0) & masks[np.arange(len(masks)), steps.action]
    bought = (steps.next_observation[:, 1:8] != steps.observation[:, 1:8]).any(1)
    assert masks[0].sum() == 13
    assert 0.05 < legal.mean() < 0.95
    np.testing.assert_array_equal(bought, legal & (steps.action != 0))

    after = np.asarray(jax.jit(jax.vmap(ENV.afterstate))(steps.observation, steps.action))
    np.testing.assert_array_equal(after[~legal], steps.observation[~legal])
    np.testing.assert_array_equal(after[:, 1:8], steps.next_observation[:, 1:8])
    np.testing.assert_array_equal(after[:, 8:], steps.observation[:, 8:])
    paid = np.minimum(after[:, 0] * 1500 + 100 + 75 * steps.next_state.pylons[:, 0], 1500)
    np.testing.assert_allclose(paid, steps.next_state.minerals[:, 0], atol=1e-3)


@pytest.mark.parametrize("style", [RANDOM, SCRIPTED])
def test_built_in_players_make_only_legal_purchases(style):
    steps = live_steps(style, RANDOM)
    costs = purchases.COSTS[steps.state.pylons[:, 0], steps.action]
    assert (costs <= steps.state.minerals[:, 0]).all()


def test_a_fourth_pylon_cannot_be_bought():
    steps = live_steps(action_named("1 pylon"), 0)
    assert steps.next_state.pylons[:, 0].max() == 3
    assert steps.next_state.minerals[-1, 0] == 1500


@pytest.mark.parametrize("style", [RANDOM, SCRIPTED])
def test_a_mirror_match_is_even(style):
    assert play(style, style).scores.mean() == pytest.approx(0.5, abs=3 * 0.5 / GAMES**0.5)


def test_swapping_the_sides_swaps_the_views_and_the_battle():
    state = live_steps(RANDOM, RANDOM).state
    state = jax.tree.map(lambda leaf: leaf[state.time > 5][:100], state)
    swap = functools.partial(jax.tree.map, lambda leaf: leaf[..., ::-1, :])
    holdings = {name: getattr(state, name)[:, ::-1] for name in ("minerals", "buildings", "pylons")}
    swapped = state.replace(battle=swap(state.battle), **holdings)
    view = jax.jit(jax.vmap(game.State.observation, (0, None)), static_argnums=1)
    np.testing.assert_array_equal(view(state, 1), view(swapped, 0))

    buildings = np.arange(12).reshape(2, 2, 3) % 5
    luck = np.random.default_rng(0).uniform(0.9, 1.1, (100, 2, 2)).astype(np.float32)
    one = SCRIPT["play_wave"](state.battle, buildings, luck)
    other = SCRIPT["play_wave"](swapped.battle, buildings[::-1], swap(luck))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-2), swap(one), other)


def test_scripted_beats_random_from_either_side():
    assert np.mean(play(SCRIPTED, RANDOM).scores == 1) >= 0.9
    assert np.mean(play(RANDOM, SCRIPTED).scores == 0) >= 0.9


def test_idle_players_draw_when_wave_40_terminates_the_game():
    match = play(0, 0)
    assert match.live.all()
    assert match.steps.terminated[-1].all()
    assert (match.scores == 0.5).all()


def test_a_pool_member_is_drawn_for_a_whole_game():
    match = play(0, 0, action_named("top lane: 1 marine"))
    members = match.steps.state.member
    assert (members == members[0]).all()
    assert 0.3 < members.mean() < 0.7
    np.testing.assert_array_equal(match.scores, np.where(members[0] == 1, 0, 0.5))


def test_of_two_bases_that_fall_in_one_wave_the_first_loses():
    state = game.new_game(0)
    fallen = state.battle._replace(
        base_health=jnp.array([[0.0, 900], [2000, 0]]),
        base_seconds=jnp.array([[12.5, 30], [30, 12.25]]),
    )
    assert jax.jit(lambda state: state.reward)(state.replace(battle=fallen)) == 1


@pytest.mark.parametrize("opponent", ["random", "scripted"])
def test_the_gymnax_step_keeps_shapes_and_types(opponent):
    params, key = Params(opponent=opponent), jax.random.key(0)
    start = jax.eval_shape(ENV.reset, key, params)
    assert jax.eval_shape(ENV.step, key, start[1], 0, params)[:2] == start
    assert start[0].shape == ENV.observation_space(params).shape == (68,)


def test_the_observation_is_as_named():
    match = play(action_named("bottom lane: 2 banelings"), action_named("top lane: 3 marines"))
    seen = dict(zip(ENV.observation_names, match.steps.next_observation[0, 0], strict=True))
    own = {name: value for name, value in seen.items() if value and "enemy" not in name}
    assert own == pytest.approx(
        {
            "minerals": 100 / 1500,
            "own bottom baneling buildings": 2 / 30,
            "own bottom banelings in zone 4": 2 / 30,
            "own top base health": 1,
            "own bottom base health": 1,
            "wave": 2 / 40,
        }
    )
    assert seen["enemy top marine buildings"] == pytest.approx(3 / 30)
    assert seen["enemy top marines in zone 2"] == pytest.approx(3 / 30)


def read_named(feature_set, steps):
    """Values and decays by name. Evaluated without `jit`, which would cost more than it saves."""
    chosen = ENV.feature_sets[feature_set]
    values, decays = jax.vmap(lambda step: features.read(chosen, step))(steps)
    assert len({feature.name for feature in chosen}) == len(chosen)
    return [feature.name for feature in chosen], np.asarray(values), decays


def test_outcome_features_sum_to_shares_of_health_and_to_the_result():
    match = play(RANDOM, RANDOM)
    steps = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), match.steps)
    names, values, decays = read_named("outcome", steps)
    values = values.reshape(40, GAMES, 17) * match.live[..., None]
    decays = np.asarray(decays).reshape(values.shape)
    returns = np.zeros((GAMES, 17))
    for wave in reversed(range(40)):
        returns = values[wave] + decays[wave] * returns

    waves = match.live.sum(0)
    final = match.steps.next_state.battle.base_health[waves - 1, range(GAMES)]
    lost = returns[:, :12].reshape(GAMES, 2, 2, 3).sum(3)[:, ::-1]
    np.testing.assert_allclose(lost, 1 - final / 2000, atol=1e-4)
    np.testing.assert_allclose(returns[:, 12:16].sum(1), 1)
    np.testing.assert_allclose(returns[:, 14:16].sum(1), match.scores)
    np.testing.assert_array_equal(returns[:, 16], waves == 40)
    assert names[1] == "share of enemy top base lost to banelings"


def test_detailed_features_tell_the_story_of_a_baneling_rush():
    match = play(action_named("top lane: 2 banelings"), action_named("top lane: 3 marines"))
    steps = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), match.steps)
    names, values, decays = read_named("detailed", steps)
    assert len(names) == 131
    assert decays is None
    for index, name in enumerate(names):
        if "zone" in name:
            scale = 1 / 3 if "immortal" in name else 1
            seen = steps.next_observation[:, ENV.observation_names.index(name)]
            np.testing.assert_allclose(values[:, index], seen * scale, rtol=1e-6)

    story = values.reshape(40, GAMES, 131)[match.live[:, 0], 0]
    first, totals = (dict(zip(names, row, strict=True)) for row in (story[0], story.sum(0)))
    assert first["own income"] == pytest.approx(100 / 1500)
    assert first["enemy top marine buildings"] == pytest.approx(3 / 100)
    assert first["own top baneling damage to marines"] == pytest.approx(3 * 45 / 5000)
    assert totals["enemy top marine damage to banelings"] > 0
    assert totals["baneling damage to enemy top base"] == pytest.approx(2000 / 200)
    assert totals["enemy top base falls"] == story[:, :8].sum() == 1
    assert not any(total for name, total in totals.items() if re.search("bottom|immortal", name))


def test_units_at_a_base_are_counted_until_they_expire():
    # One marine building, whose units reach the base at 33 s and expire at 100 s.
    battle = jax.vmap(game.new_game)(np.zeros(100, int)).battle
    buildings = np.zeros((2, 2, 3), int)
    buildings[0, 0, 0] = 1
    counts = []
    for _ in range(5):
        battle = SCRIPT["play_wave"](battle, buildings, np.ones((100, 2, 2), np.float32))
        army = jax.tree.map(lambda leaf: leaf[0], battle.army)
        counts.append(combat.units_at_base(army)[0, 0, 0])
    assert counts == [0, 1, 2, 2, 2]


def test_bad_opponents_are_refused():
    with pytest.raises(InputError, match="did you mean 'scripted'"):
        Params().replace(opponent="scripter")
    with pytest.raises(InputError, match="against"):
        Params(opponent="pool")
    with pytest.raises(InputError, match="leading axis"):
        Params().against(policy, {"weights": np.zeros((68, 8)), "biases": np.zeros(8)})


def test_the_drawing_shows_the_wave_and_each_base():
    state = jax.tree.map(lambda leaf: leaf[4, 0], play(RANDOM, RANDOM).steps.state)
    ax = Figure().subplots()
    draw(ax, state, Params())
    healths = {f"{health:.0f}" for health in np.ceil(state.battle.base_health).ravel()}
    assert {"wave 5 of 40", *healths} <= {text.get_text() for text in ax.texts}
