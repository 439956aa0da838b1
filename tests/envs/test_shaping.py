"""Shaped rewards: what the wrappers add, and what stays as it was."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import espjax
from espjax import rollout
from espjax.envs import Env
from espjax.envs.shaping import PotentialShaping, ShapedReward
from espjax.errors import InputError

DISCOUNT = 0.9
CORRIDOR = {"env.map": "S..G", "env.max_steps_in_episode": 8}


def potential(observation):
    return 3 + 2 * observation[..., 1]


def play(env, actions):
    def policy(key, observation):
        return jax.random.randint(key, (1,), 0, actions)

    key = jax.random.key(0)
    steps = jax.jit(lambda: rollout.unroll(env, policy, key, env.reset(key, 1), 200)[1])()
    return jax.tree.map(lambda array: np.asarray(array)[:, 0], steps)


@pytest.fixture(scope="module")
def plain():
    return espjax.preset("q_learning", "GridWorld-v0").set(CORRIDOR | {"loop.steps": 2000})


@pytest.fixture(scope="module")
def shaped(plain):
    return plain.replace(env=plain.env.wrapped(PotentialShaping, potential, DISCOUNT))


def test_the_potential_is_zero_after_a_termination_but_not_a_time_limit(shaped):
    steps = play(shaped.env, 4)
    assert steps.terminated.any() and steps.truncated.any()

    after = np.where(steps.terminated, 0, potential(steps.next_observation))
    expected = steps.terminated + DISCOUNT * after - potential(steps.observation)
    np.testing.assert_allclose(steps.reward, expected, atol=1e-5)


def test_a_time_limit_that_is_part_of_the_task_ends_the_potential():
    env = Env.create("BernoulliBandit-misc").set({"max_steps_in_episode": 5})
    steps = play(env.wrapped(PotentialShaping, lambda _: 10.0, 1.0), 2)

    assert steps.terminated.any()
    np.testing.assert_array_equal(steps.reward < -5, steps.terminated)


def test_shaping_moves_the_values_by_the_potential_and_curves_keep_the_true_reward(shaped):
    explores = shaped.set({"agent.epsilon_end": 1, "agent.learning_rate": 1, "loop.evaluations": 1})
    runs = espjax.train(explores, progress=False)

    cells = np.array([[-1, -1], [-1, -1 / 3], [-1, 1 / 3]])
    values = runs[0].q_values(cells).max(axis=1) + potential(cells)
    np.testing.assert_allclose(values, DISCOUNT ** np.array([2, 1, 0]), atol=1e-3)
    assert runs.final["eval_return"].item() == 1
    assert runs.final["train_return"].item() < 0


def test_nested_bonuses_add_up_and_keep_the_first_reward(plain):
    env = plain.env.wrapped(ShapedReward, lambda step: step.action)
    env = env.wrapped(ShapedReward, lambda _: 0.5)
    steps, true = play(env, 4), play(env.replace(unshaped=True), 4)

    np.testing.assert_array_equal(true.reward, true.terminated)
    np.testing.assert_allclose(steps.reward, true.reward + true.action + 0.5)


def test_a_wrapped_environment_keeps_its_states_and_features():
    env = Env.create("Catch-bsuite").set({"features": "generic"})
    assert env.wrapped(ShapedReward, lambda _: 0.0).spec == env.spec


def test_another_discount_than_the_potentials_is_refused(shaped):
    with pytest.raises(InputError, match=r"agent\.discount=0\.99 differs .* 0\.9,"):
        shaped.set({"agent.discount": 0.99})


def test_the_discount_of_every_potential_is_checked(plain):
    inner = plain.env.wrapped(PotentialShaping, jnp.sum, discount=0.5)
    outer = inner.wrapped(PotentialShaping, jnp.sum, discount=plain.agent.discount)
    with pytest.raises(InputError, match=r"potential's discount of 0\.5,"):
        plain.replace(env=outer).checked()


def test_a_bonus_is_one_number(plain):
    with pytest.raises(InputError, match=r"shape \(2,\)"):
        play(plain.env.wrapped(ShapedReward, lambda _: jnp.ones(2)), 4)
