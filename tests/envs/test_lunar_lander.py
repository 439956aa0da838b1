"""Our Lunar Lander beside Gymnasium's. `pytest -s` prints the figures that the docs quote."""

import functools
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.box2d import lunar_lander as reference
from matplotlib.figure import Figure

from espjax.envs import features
from espjax.envs.lunar_lander import FEATURES, REWARD_WEIGHTS, LunarLander, heuristic
from espjax.envs.lunar_lander.craft import Craft, Leg
from espjax.envs.lunar_lander.vectors import Vector
from espjax.figures.drawings.lunar_lander import draw

EPISODES = 1000  # every batch has this size, so the step compiles once
ENV = LunarLander()
PARAMS = ENV.default_params
reset = jax.jit(jax.vmap(ENV.reset_env, (0, None)))


def keys(time):
    return jax.random.split(jax.random.key(time), EPISODES)


@jax.jit
def step(time, observation, state, action, params):
    def one(key, observation, state, action):
        after, next_state, reward, done, _ = ENV.step_env(key, state, action, params)
        seen = features.Step(observation, state, action, reward, after, next_state, done, params)
        return after, next_state, reward, done, features.read(FEATURES, seen)[0]

    return jax.vmap(one)(keys(time), observation, state, action)


def play(policy, observation, state, params=PARAMS, steps=1000):
    """Arrays [time, episodes, ...]; `live` marks the steps up to each episode's end."""
    rows, live = [], np.ones(EPISODES, bool)
    for time in range(1, steps + 1):
        action = np.asarray(policy(time, observation), np.int32)
        observation, state, reward, done, values = step(time, observation, state, action, params)
        rows.append((observation, reward, values, live))
        live = live & ~np.asarray(done)
        if not live.any():
            break
    columns = map(np.array, zip(*rows, strict=True))
    return SimpleNamespace(**dict(zip(["seen", "reward", "values", "live"], columns, strict=True)))


RANDOM_ACTIONS = np.random.default_rng(0).integers(4, size=(1001, EPISODES))
pilot = jax.jit(heuristic)
OURS = {
    "heuristic": lambda time, seen: pilot(seen),
    "random": lambda time, seen: RANDOM_ACTIONS[time],
    "idle": lambda time, seen: np.zeros(EPISODES),
}


@functools.cache
def our_episodes(policy):
    return play(OURS[policy], *reset(keys(0), PARAMS))


def box2d(seed):
    env = gymnasium.make("LunarLander-v3").unwrapped
    env.reset(seed=seed)
    return env


@functools.cache
def their_episodes(policy):
    env, rows = box2d(0), []
    for episode in range(EPISODES):
        seen, _ = env.reset(seed=episode)
        first, total, ground = seen, 0, heights_of(env)
        for time in range(1, 1001):
            action = int(RANDOM_ACTIONS[time, episode]) if policy == "random" else 0
            if policy == "heuristic":
                action = reference.heuristic(env, seen.tolist())
            seen, reward, done, _, _ = env.step(action)
            total += reward
            if done:
                break
        rows.append((first, ground, total, time, reward == 100, seen))
    names = ["first", "heights", "total", "length", "landed", "last"]
    return SimpleNamespace(**dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))


def heights_of(env):
    return [sky[0][1] for sky in env.sky_polys] + [env.sky_polys[-1][1][1]]


def motors_of(env):
    return [leg.joint.GetMotorTorque(1) * np.sign(leg.joint.motorSpeed) for leg in env.legs]


def craft_of(env):
    bodies = [env.lander, *env.legs]
    masses = [body.mass for body in bodies]
    position = np.average([tuple(body.worldCenter) for body in bodies], 0, masses)
    velocity = np.average([tuple(body.linearVelocity) for body in bodies], 0, masses)
    legs = tuple(Leg(abs(leg.angle - env.lander.angle), leg.angularVelocity) for leg in env.legs)
    hull = env.lander
    return Craft(Vector(*position), Vector(*velocity), hull.angle, hull.angularVelocity, legs)


def side_by_side(envs, actions, noise=0.0):
    """Both versions from Box2D's states, under the same actions [time, episodes] and scatter."""
    slots = np.arange(EPISODES) % len(envs)
    copies = [(craft_of(env), np.array(heights_of(env)), motors_of(env)) for env in envs]
    craft, heights, motors = jax.tree.map(lambda *leaves: np.float32(leaves)[slots], *copies)
    observation, state = reset(keys(0), PARAMS)
    supports = tuple(state.supports[0]._replace(motor=motor) for motor in motors)
    start = observation, state.replace(craft=craft, heights=heights, supports=supports)
    params = PARAMS.replace(engine_noise=noise)
    ours = play(lambda time, _: actions[time - 1], *start, params, len(actions))

    scatter = noise * np.array([scatter_at(time + 1) for time in range(len(actions))])
    theirs = []
    for slot, env in enumerate(envs):
        draws = iter(scatter[:, slot].ravel().tolist())
        env.np_random = SimpleNamespace(uniform=lambda low, high, draws=draws: next(draws))
        rows = []
        for action in actions[:, slot]:
            rows.append(env.step(int(action))[:3])
            if rows[-1][2]:
                break
        theirs.append([np.array(column) for column in zip(*rows, strict=True)][:2])
    return ours, theirs


@jax.jit
def scatter_at(time):
    return jax.vmap(lambda key: jax.random.uniform(key, (2,), minval=-1))(keys(time))


def placed(x=10.0, height=0.0, velocity=(0.0, 0.0), angle=0.0):
    """A Box2D craft with closed legs, whose feet would be `height` above the pad if level."""
    env = box2d(0)
    env.world.gravity, hull = (0, 0), env.lander
    for body in [hull, *env.legs]:
        body.linearVelocity, body.angularVelocity = (0, 0), 0
    for _ in range(35):
        hull.awake = True
        env.step(0)
    env.world.gravity = (0, -10)
    places = [(hull.GetLocalPoint(leg.position), leg.angle - hull.angle) for leg in env.legs]
    hull.transform = (x, 3.91 + height), angle
    for leg, (point, splay) in zip(env.legs, places, strict=True):
        leg.transform = hull.GetWorldPoint(point), angle + splay
    for body in [hull, *env.legs]:
        body.linearVelocity, body.awake = velocity, True
    return env


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_free_flight_agrees_with_box2d_at_every_step(noise):
    envs = [box2d(seed) for seed in range(50)]
    for env in envs:
        env.step(0)  # straight after a reset, Box2D's legs move as if they were off their hinge
    ours, theirs = side_by_side(envs, RANDOM_ACTIONS[:100], noise)
    errors, reward_errors = [], []
    for slot, (seen, reward) in enumerate(theirs):
        flying = np.logical_and.accumulate((seen[:, 1] > 0.55) & (abs(seen[:, 0]) < 0.99)).sum()
        errors.extend(abs(ours.seen[:flying, slot] - seen[:flying]))
        reward_errors.extend(abs(ours.reward[:flying, slot] - reward[:flying]))
    worst, reward_error = np.max(errors, 0), np.quantile(reward_errors, 0.99)
    print(f"\n{len(errors)} steps, worst error {worst.round(4)}, reward {reward_error:.3f}")
    assert len(errors) > 2000
    np.testing.assert_array_less(worst, [1e-3, 1e-3, 3e-3, 3e-3, 6e-3, 3e-3, 1e-9, 1e-9])
    assert reward_error < 0.03


def test_touchdowns_end_as_in_box2d():
    level = [placed(height=0.03, velocity=(0, -speed)) for speed in (0.3, 1, 1.5, 2, 2.1, 2.5, 3)]
    sliding = [placed(9.0, 0.03, (speed, -0.5)) for speed in (0.5, 1)]
    tilted = [placed(9.8, height, angle=angle) for height, angle in [(0.08, 0.05), (0.3, -0.3)]]
    ours, theirs = side_by_side(level + sliding + tilted, np.zeros((250, EPISODES)))
    assert [reward[-1] for _, reward in theirs] == [100] * 4 + [-100] * 3 + [100] * 3 + [-100]
    for slot, (seen, reward) in enumerate(theirs):
        last = ours.live[:, slot].sum() - 1
        assert ours.reward[last, slot] == reward[-1]
        assert last + 1 == pytest.approx(len(reward), abs=10)
        if reward[-1] == 100:
            np.testing.assert_allclose(ours.seen[last, slot], seen[-1], atol=0.01)


@pytest.mark.parametrize("policy", OURS)
def test_a_thousand_episodes_score_as_in_gymnasium(policy):
    episodes, theirs = our_episodes(policy), their_episodes(policy)
    total = (episodes.reward * episodes.live).sum(0)
    length = episodes.live.sum(0)
    landed = episodes.reward[length - 1, np.arange(EPISODES)] == 100
    for name, mine in {"total": total, "length": length, "landed": landed}.items():
        print(f"\n{policy} {name}: {mine.mean():.3f}, Gymnasium {vars(theirs)[name].mean():.3f}")
    assert total.mean() == pytest.approx(theirs.total.mean(), abs=15)
    assert np.median(total) == pytest.approx(np.median(theirs.total), abs=15)
    assert np.median(length) == pytest.approx(np.median(theirs.length), rel=0.05)
    assert landed.mean() == pytest.approx(theirs.landed.mean(), abs=0.05)


def test_starts_and_terrain_are_distributed_as_in_gymnasium():
    observation, state = reset(keys(0), PARAMS)
    theirs = their_episodes("idle")
    for mine, expected in [(observation, theirs.first), (state.heights, theirs.heights)]:
        mine, spread = np.asarray(mine, float), expected.std(0, dtype=float)
        np.testing.assert_array_less(abs(mine.mean(0) - expected.mean(0)), 0.15 * spread + 1e-5)
        np.testing.assert_allclose(mine.std(0), spread, rtol=0.1, atol=1e-5)
    np.testing.assert_allclose(observation[:, 5], -0.2265 * observation[:, 2], atol=1e-3)


@pytest.mark.parametrize("policy", ["heuristic", "random"])
def test_the_weighted_features_sum_to_the_reward(policy):
    episodes = our_episodes(policy)
    values, reward = episodes.values[episodes.live], episodes.reward[episodes.live]
    np.testing.assert_allclose(values @ np.array(REWARD_WEIGHTS), reward, atol=1e-4)
    ended = values[:, 7] != 0
    assert ended.any() and not values[ended, :7].any()


def test_the_heuristic_acts_as_gymnasiums_does():
    episodes, env = our_episodes("heuristic"), box2d(0)
    seen = episodes.seen[episodes.live][::50]
    expected = [reference.heuristic(env, row) for row in seen]
    assert set(expected) == {0, 1, 2, 3}
    np.testing.assert_array_equal(pilot(seen), expected)


def test_gravity_is_traced():
    start = reset(keys(0), PARAMS)
    falls = {
        gravity: play(OURS["idle"], *start, PARAMS.replace(gravity=gravity), steps=10).seen[
            -1, :, 3
        ]
        for gravity in (-10.0, -4.0)
    }
    np.testing.assert_allclose(falls[-4.0] - falls[-10.0], 6 * 0.2 * 2 / 15, atol=1e-5)


def test_it_keeps_to_the_gymnax_interface():
    observation, state = jax.eval_shape(ENV.reset, jax.random.key(0))
    after = jax.eval_shape(ENV.step, jax.random.key(0), state, jnp.int32(0))
    assert after[:2] == (observation, state)
    space, theirs = ENV.observation_space(PARAMS), box2d(0)
    np.testing.assert_array_equal(space.low, theirs.observation_space.low)
    np.testing.assert_array_equal(space.high, theirs.observation_space.high)
    assert space.shape == observation.shape == (len(ENV.observation_names),)
    assert ENV.action_space(PARAMS).n == theirs.action_space.n == len(ENV.action_names)
    assert PARAMS.max_steps_in_episode == gymnasium.spec(ENV.name).max_episode_steps


def test_the_drawing_puts_the_bodies_where_box2d_has_them():
    env = placed(7.0, height=3.0, angle=0.6)
    state = jax.tree.map(lambda leaf: leaf[0], reset(keys(0), PARAMS)[1])
    ax = Figure().subplots()
    draw(ax, state.replace(craft=craft_of(env)), PARAMS)
    drawn = np.concatenate([patch.get_xy() for patch in ax.patches])
    for body in [env.lander, *env.legs]:
        for corner in body.fixtures[0].shape.vertices:
            assert np.linalg.norm(drawn - tuple(body.GetWorldPoint(corner)), axis=1).min() < 1e-3
