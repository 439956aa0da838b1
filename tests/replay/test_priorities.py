"""Prioritised replay and Boltzmann exploration draw from the distributions that they name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import espjax
from espjax import ops
from espjax._jax.keys import Stream, stream_key
from espjax.replay.priorities import Priorities, importance_weights

DRAWS, SIZE = 1_000_000, 9_000  # two levels under the top, with a partly empty last row
KEY = stream_key(0, Stream.TRAIN)


@jax.jit
def draw(priorities):
    indices = jnp.arange(SIZE)
    # Huge earlier priorities would leave their rounding in a tree that adds differences.
    tree = Priorities.empty(SIZE).set(indices, jnp.full(SIZE, 1e9))
    return tree.set(indices, priorities).sample(KEY, DRAWS)


def fit(samples, weights):
    """The p-value of a χ² test. Nothing of weight 0 may have been drawn."""
    counts, weights = np.bincount(samples, minlength=len(weights)), np.float64(weights)
    assert not counts[weights == 0].any()
    return stats.chisquare(counts[weights > 0], (weights / weights.sum() * DRAWS)[weights > 0])[1]


@pytest.mark.parametrize("filled", [2, 17, SIZE])
def test_samples_follow_the_priorities(filled):
    priorities = np.random.default_rng(filled).lognormal(size=SIZE).astype(np.float32)
    priorities[filled:] = priorities[5::7] = 0
    indices, chosen = map(np.asarray, draw(priorities))

    np.testing.assert_array_equal(chosen, priorities[indices])
    assert fit(indices, priorities) > 0.01
    assert fit(indices, priorities**0.9) < 1e-3  # the test can tell


def test_importance_weights_undo_the_bias():
    values = np.linspace(1, 10, SIZE, dtype=np.float32)
    indices, chosen = map(np.asarray, draw(values))
    weights = np.asarray(importance_weights(chosen, 1.0))

    assert weights.max() == pytest.approx(1)
    assert values[indices].mean() > 6.5
    assert np.average(values[indices], weights=weights) == pytest.approx(5.5, abs=0.03)


def test_an_index_set_twice_counts_once():
    tree = jax.jit(Priorities.empty(SIZE).set)(np.array([4, 4, 290]), np.float32([3, 3, 2]))
    assert np.sum(tree.levels[-1]) == 5
    assert tree.highest == 3


def test_the_loop_stores_the_td_error_as_the_priority():
    changes = {"env.map": "S G\nG = 3", "env.step_reward": -1, "agent.learning_rate": 0}
    changes |= {"loop.replay": "prioritized", "loop.buffer_size": 64, "loop.batch_size": 64}
    experiment = espjax.preset("q_learning", "GridWorld-v0", changes=changes)
    agent, loop, env = experiment.agent, experiment.loop, experiment.env
    train = jax.jit(lambda: loop.advance(agent, env, 0, loop.init(agent, env, 0), 0, 40).memory)
    buffer, priorities = train()
    rewards = buffer.get(np.arange(36), 40).reward  # the last few may not have been drawn yet

    # Q stays 0, so the TD error is the reward.
    assert set(rewards.tolist()) == {-1, 2}
    np.testing.assert_allclose(np.ravel(priorities.levels[0])[:36], np.abs(rewards) ** 0.6, 1e-4)


@pytest.mark.parametrize("temperature", [0.5, 3.0])
def test_boltzmann_follows_the_softmax_and_skips_illegal_actions(temperature):
    values = np.float32([1000, 1001, -np.inf, 999.5])
    actions = jax.jit(ops.boltzmann)(KEY, np.tile(values, (DRAWS, 1)), temperature)
    assert fit(actions, special.softmax(values / temperature)) > 0.01
