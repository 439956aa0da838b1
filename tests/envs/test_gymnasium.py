"""Simulators in Python, behind Gymnasium's interface, beside plain loops over the same ones."""

import functools
import os
import random
import time
import traceback
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, TimeLimit, TransformReward
from gymnax.environments import environment
from simulators_for_tests import PRICES, Echo, Shop, day, shop
from sweeping import assert_same_bits

import espjax
from espjax import rollout, simulators
from espjax.envs import Env
from espjax.envs.features import Feature
from espjax.errors import InputError, StoreError
from espjax.explanations.episode import play
from espjax.explanations.review import Review
from espjax.figures.drawings import rendered
from espjax.simulators import cache

HELPERS = Path(__file__).parents[1] / "helpers"
FEATURES = [Feature(name, lambda step, name=name: step.info[name]) for name in PRICES]


def random_actions(env, key, count):
    if env.spec.discrete:
        return jax.random.randint(key, (count,), 0, env.spec.num_actions)
    low, high = np.array(env.spec.action_low), np.array(env.spec.action_high)
    return jax.random.uniform(key, (count, len(low)), minval=low, maxval=high)


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_steps(env, count, length):
    """Where each step began, and the transitions [length, count]."""

    def step(envs, key):
        moved, transition = env.step(key, envs, random_actions(env, key, count))
        return moved, (envs, transition, moved.state.recording.log)

    keys = jax.random.split(jax.random.key(1), length)
    return jax.lax.scan(step, env.reset(jax.random.key(0), count), keys)[1]


def generator_state(noise):
    state = np.random.PCG64(0).state
    state["state"]["state"] = int(noise) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128
    return state


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "Pendulum-v1", "LunarLander-v3", "Hopper-v5"],
)
def test_the_adapter_takes_the_steps_of_a_plain_loop(name):
    env, oracle = Env.create(f"gymnasium/{name}"), gymnasium.make(name)
    before, steps, logs = jax.device_get(random_steps(env, 2, 220))
    assert steps.done.any()
    for column, time_ in np.ndindex(2, 220):
        at = time_, column
        if not (age := before.state.time[at]):
            seen, _ = oracle.reset(seed=int(before.state.recording.seed[at]))
        np.testing.assert_array_equal(steps.observation[at], np.float32(seen))
        oracle.np_random.bit_generator.state = generator_state(logs[at][age, 0])
        action = steps.action[at]
        seen, reward, terminated, truncated, _ = oracle.step(action if action.ndim else int(action))
        np.testing.assert_array_equal(steps.next_observation[at], np.float32(seen))
        assert steps.reward[at] == np.float32(reward)
        assert (steps.terminated[at], steps.done[at]) == (terminated, terminated or truncated)


@pytest.mark.parametrize("name", ["LunarLander-v3", "Taxi-v4"])  # replayed, and copied
def test_a_step_from_an_old_state_is_the_same_step(name):
    env = Env.create(f"gymnasium/{name}")
    before, steps, _ = random_steps(env, 2, 220)
    keys, step = jax.random.split(jax.random.key(1), 220), jax.jit(env.step)
    for time_ in 150, 3, 150, 60:
        if time_ == 60:
            simulators.close()
        again = step(keys[time_], jax.tree.map(lambda x: x[time_], before), steps.action[time_])  # noqa: B023
        np.testing.assert_array_equal(again[1].next_observation, steps.next_observation[time_])
        np.testing.assert_array_equal(again[1].reward, steps.reward[time_])


def restock(observation):
    return int(np.searchsorted([3, 6], observation[0]) < 2) + int(observation[0] < 3)


def test_the_measured_differences_of_a_numpy_policy_are_those_of_the_exact_solve():
    chances, amounts = np.zeros((21, 3, 21)), np.zeros((21, 3, 5))
    for stock, action, demand in np.ndindex(21, 3, 6):
        after, today = day(stock, action, demand)
        chances[stock, action, after] += 1 / 6
        amounts[stock, action] += today / 6
    taken = np.arange(21), [restock([stock]) for stock in range(21)]
    gvfs = amounts + 0.8 * chances @ np.linalg.solve(
        np.eye(21) - 0.8 * chances[taken], amounts[taken]
    )

    run = espjax.from_policy(restock, shop, features=FEATURES, discount=0.8)
    at = jax.tree.map(lambda x: x[[0, 9, 20]], play(run).position)
    why = espjax.explain(run, at.observation, 2, 0, state=at.state, rollouts=256)
    stocks = np.int32(at.observation[:, 0])
    expected = gvfs[stocks, 2] - gvfs[stocks, 0]
    assert (np.abs(why.measured_delta - expected) < 4 * why.measured_error + 0.02).all()
    assert why.measured_error.max() < 0.1 * np.abs(expected).max()
    np.testing.assert_allclose(why.theta, np.tile([*PRICES.values()], (3, 1)), atol=1e-3)
    # Both actions meet the same customers, who are either served or turned away.
    np.testing.assert_allclose(why.measured_delta[:, :2].sum(axis=1), 0, atol=1e-3)
    np.testing.assert_array_equal(rendered(run.experiment.env, play(run).at(9)), 10 * stocks[1])
    assert espjax.audit(run, 16, 4).performance.random.lead > 0
    with pytest.raises(InputError, match="runs in Python"):
        espjax.export(run)


SPACES = {
    "start": spaces.Discrete(3, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3], start=[1, 0]),
    "MultiBinary": spaces.MultiBinary(3),
    "many": spaces.MultiDiscrete([10] * 5),
    "Dict": spaces.Dict({"b": spaces.Discrete(2), "a": spaces.Box(-1, 1, (2,))}),
    "Tuple": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=5)]),
    "image": spaces.Box(0, 255, (4, 4, 1), np.uint8),
}


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_actions_and_observations_keep_the_form_of_their_space(space):
    env = Env.create(functools.partial(Echo, space))
    steps = random_steps(env, 4, 20)[1]
    sent, seen = env.applied(steps.action), jax.vmap(jax.vmap(env.layout.decode))
    jax.tree.map(np.testing.assert_allclose, seen(steps.next_observation), sent)
    assert jax.tree.structure(sent) == jax.tree.structure(space.sample())
    assert len(np.unique(steps.action)) >= (env.spec.num_actions or 80)


@pytest.mark.parametrize(
    ("kind", "best"), [("start", -1), ("MultiDiscrete", [2, 1]), ("MultiBinary", [1, 0, 1])]
)
def test_a_jax_environment_takes_those_spaces_too(kind, best):
    class Lock(environment.Environment):
        default_params = environment.EnvParams(max_steps_in_episode=5)

        def action_space(self, params=None):
            return SPACES[kind]

        def observation_space(self, params):
            return spaces.Discrete(1)

        def reset_env(self, key, params):
            return jnp.int32(0), environment.EnvState(time=0)

        def step_env(self, key, state, action, params):
            opens = (action == jnp.array(best)).all()
            return jnp.int32(0), state.replace(time=state.time + 1), 1.0 * opens, True, {}

    run = espjax.train(espjax.preset("q_learning", Lock()), steps=2000, progress=False)[0]
    assert run.act(0).tolist() == best


def test_the_keys_of_a_dictionary_name_its_entries():
    env = Env.create(functools.partial(Echo, SPACES["Dict"]))
    assert env.traits.observation_names == ("a 0", "a 1", "b")


def test_a_long_episode_is_ranked_at_some_steps_and_at_the_one_asked_for():
    run = espjax.from_policy(restock, lambda: TimeLimit(Shop(), 130), discount=0.5)
    scores = Review(run, play(run), focus=7).scores
    assert np.flatnonzero(np.ptp(scores, axis=1)).tolist() == [*range(1, 130, 3)]


def test_a_discrete_space_with_a_start_is_counted_from_it_everywhere():
    experiment = espjax.preset("q_learning", functools.partial(Echo, SPACES["start"]))
    run = espjax.train(experiment, steps=2000, progress=False)[0]
    assert run.act([-1, 0, 1]).tolist() == [-1, -1, -1]  # which alone is rewarded
    why = espjax.explain(run, other=1)
    assert (why.preferred, why.other, why.other_name) == (-1, 1, "action 1")
    assert why.measured_gap == pytest.approx(1)
    with pytest.raises(InputError, match="actions -1 to 1"):
        espjax.explain(run, other=2)


class Careless(Shop):
    def demand(self):
        return random.randrange(6)


class OwnGenerator(Shop):
    def reset(self, *, seed=None, options=None):
        self.customers = random.Random(seed)
        return super().reset(seed=seed)

    def demand(self):
        return self.customers.randrange(6)


def test_one_that_does_not_repeat_trains_and_is_evaluated_but_not_explained(tiny):
    def careless():
        return TimeLimit(Careless(), 30)

    runs = espjax.train(tiny("ppo", careless), progress=False)
    assert espjax.evaluate(runs, episodes=4)["eval_length"][0] == 30
    with pytest.raises(InputError, match=r"does not repeat.*draws from `random`"):
        espjax.explain(runs[0])
    with pytest.raises(InputError, match="Branching needs to play episodes again"):
        espjax.preset("esp_vine", careless)


def test_a_generator_of_its_own_gets_new_numbers_in_each_rollout():
    env = Env.create(OwnGenerator).set({"features": FEATURES})
    one = env.reset(jax.random.key(0), 1)
    many = jax.tree.map(lambda array: array.repeat(64, axis=0), one)
    steps = env.step(jax.random.key(1), many, jnp.zeros(64, int))[1]
    assert np.unique(steps.features[:, :2].sum(axis=1)).tolist() == [0, 1, 2, 3, 4, 5]


class Fragile(Shop):
    error, steps = None, 0

    def demand(self):
        Fragile.steps += 1
        if Fragile.error and Fragile.steps > 1500:
            raise Fragile.error
        return super().demand()


@pytest.mark.parametrize("error", [ZeroDivisionError("no customers"), KeyboardInterrupt()])
def test_an_error_keeps_its_traceback_and_the_simulators_are_closed(tiny, error, caplog):
    simulators.close()
    before, Fragile.steps, Fragile.error = Shop.open, 0, error
    with pytest.raises(type(error)) as raised:
        espjax.train(tiny("ppo", lambda: TimeLimit(Fragile(), 30)), 2, steps=4000, progress=False)
    assert raised.value is error and traceback.extract_tb(raised.tb)[-1].name == "demand"
    assert Shop.open == before and not caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NormalizeObservation(shop()), "NormalizeObservation keeps running statistics"),
        (functools.partial(lambda one: one, shop()), "the same environment at every call"),
        (lambda: 3, "no Gymnasium environment"),
        (lambda: Echo(spaces.Text(3)), "not Text"),
        ("gymnasium/CartPol-v1", "CartPole-v1"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_cause(make, message):
    with pytest.raises(InputError, match=message):
        espjax.preset("ppo", make)


def test_a_folder_tells_arguments_wrappers_and_edits_apart(tiny, tmp_path, monkeypatch):
    made = [shop]

    def factory():
        return made[0]()

    def train():
        return espjax.train(tiny("ppo", factory), out=tmp_path / "out", progress=False)

    assert train().final["eval_return"][0] == train().final["eval_return"][0]
    for made[0] in functools.partial(shop, 4), lambda: TransformReward(shop(), lambda x: 2 * x):
        with pytest.raises(StoreError):
            train()
    made[0] = shop
    monkeypatch.setitem(PRICES, "kept", -0.4)
    with pytest.raises(StoreError):
        train()


def test_after_a_kill_it_resumes_to_the_same_bits(cli, spawn, tmp_path):
    settings = "agent.hidden=[8] loop.num_envs=4 loop.eval_episodes=1 loop.evaluations=10"
    command = ["train", "ppo", "gymnasium/LunarLander-v3", "--steps", 12_000, "--seeds", 2]
    command += [word for each in settings.split() for word in ("--set", each)]
    assert cli(*command, "--out", tmp_path / "unbroken").code == 0
    with spawn(*command, "--out", tmp_path / "killed", "--checkpoint-seconds", 0) as process:
        while process.poll() is None and not [*tmp_path.glob("killed/**/checkpoint-*")]:
            time.sleep(0.02)
        time.sleep(0.2)
        process.kill()
    assert "interrupted" in cli("status", tmp_path / "killed").text
    assert cli(*command, "--out", tmp_path / "killed").code == 0
    assert_same_bits(tmp_path / "killed", tmp_path / "unbroken")


class Slow(Shop):
    """It reports whether it runs in the process that imported this file first."""

    home = os.environ.setdefault("HOME_PROCESS", str(os.getpid()))

    def step(self, action):
        time.sleep(3e-4)
        *outcome, info = super().step(action)
        return *outcome, info | {"away": str(os.getpid()) != self.home}


def test_slow_simulators_move_to_workers_which_changes_no_result(monkeypatch):
    monkeypatch.setattr(cache, "cores", lambda: 2)
    monkeypatch.setattr(cache, "_SECONDS_BEFORE_WORKERS", 0)
    env = Env.create(lambda: TimeLimit(Slow(), 5)).replace(reporting=True)
    steps = functools.partial(random_steps, env, 8, 20)
    first, deadline = steps()[1], time.monotonic() + 60
    while not (later := steps()[1]).info["away"].all():
        assert time.monotonic() < deadline
    np.testing.assert_array_equal(later.reward, first.reward)
    workers = [worker._process for worker in env.gymnax.native(env.params)._workers]
    simulators.close()
    assert [worker.returncode for worker in workers] == [0, 0]


class Model:
    """What `from_policy` uses of a Stable-Baselines3 model and of its VecNormalize."""

    def predict(self, observation, deterministic=False):
        assert deterministic
        return np.int64(observation[:, 0] < 0), None

    def normalize_obs(self, observation):
        return observation - 5


def test_a_model_sees_normalized_observations():
    run = espjax.from_policy(Model(), shop, normalize=Model())
    assert run.act([[4.0], [5.0]]).tolist() == [1, 0]
    assert espjax.from_policy(Model(), shop).act([[4.0], [5.0]]).tolist() == [0, 0]


def test_a_policy_in_python_draws_from_its_key_and_from_nothing_else():
    def keyed(key, _):
        return int(np.random.default_rng(key).random() < 0.25)

    run = espjax.from_policy(keyed, shop)
    policy = rollout.acting(run.experiment.agent, run.state)
    envs = rollout.start(run.experiment.env, policy, jax.random.key(0), 400)
    actions = rollout.step(run.experiment.env, policy, jax.random.key(1), envs)[1].action
    assert actions.mean() == pytest.approx(0.25, abs=0.07)
    generator = np.random.default_rng(0)
    for draw in generator.random, random.random, lambda: np.random.default_rng().random():
        with pytest.raises(InputError, match="draws its own random numbers"):
            espjax.from_policy(lambda seen, draw=draw: restock(seen) * (draw() > 1e-9), shop)
