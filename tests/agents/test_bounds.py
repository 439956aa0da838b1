"""Values stay within what the rewards allow, or the run is flagged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from envs_for_tests import Treadmill

import espjax
from espjax import FeatureSpec, Spec, Transition, ops
from espjax.agents import DQN, ESPDQN, PPO

SPEC = Spec((1,), 1, features=(FeatureSpec("pay"),))
LINEAR = {"hidden": (), "discount": 0.9, "optimizer": "sgd", "learning_rate": 0.05}


def cut_short(reward):
    """Tsitsiklis and Van Roy's w → 2w: the second state is bootstrapped from, and never trained."""
    one, yes = np.ones((4, 1), "f"), np.ones(4, bool)
    return Transition(one, np.zeros(4, int), reward * one[:, 0], 4 * one, ~yes, yes, reward * one)


@jax.jit
def fitted(agent, state, batch):
    return jax.lax.fori_loop(0, 300, lambda _, state: agent.update(state, batch)[0], state)


@pytest.mark.parametrize("reward", [1.0, -1.0])
@pytest.mark.parametrize(
    "agent",
    [
        DQN(**LINEAR, target_period=1),
        ESPDQN(**LINEAR, target_period=1, gvf_discount=0.9, combiner="identity"),
        PPO(**LINEAR, epochs=1, minibatches=1, max_grad_norm=None, value_weight=1.0),
    ],
    ids=["dqn", "esp", "ppo"],
)
def test_a_state_that_is_never_trained_on_cannot_feed_on_itself(agent, reward):
    batch, on_policy = cut_short(reward), isinstance(agent, PPO)
    batch = jax.tree.map(lambda x: x[None], batch) if on_policy else batch

    def outcome(agent):
        state = agent.init(jax.random.key(0), SPEC)
        state = agent.with_params(state, jax.tree.map(jnp.zeros_like, state.params))
        state = fitted(agent, state, batch)
        value = (agent.value if on_policy else agent.q_values)(state, np.ones(1))
        return value.item(), agent.diverged(state).item()

    assert outcome(agent.replace(bound_values=True)) == (
        pytest.approx(10 * reward, abs=1e-3),
        False,
    )
    value, flagged = outcome(agent)
    assert flagged and 1e3 < abs(value) < 1e30


def test_bounds_are_the_extreme_fixed_points_of_the_steps_seen():
    rewards, discounts = np.float32([1, -2, 50, 0]), np.float32([0.9, 0.5, 0, 1])
    bounds = ops.Bounds.unset().after(rewards, discounts, np.zeros(4))
    assert (bounds.low, bounds.high) == (-4, 50)
    later = bounds.after(np.float32([6]), np.float32([0.9]), np.float32([200]))
    assert (later.low, later.high, later.excess) == pytest.approx((-4, 60, 140))
    assert later.broken and not bounds.broken
    assert ops.Bounds.unset().after(np.ones(1), np.ones(1), np.zeros(1)).high > 1e29


def test_optimistic_initial_values_fade_by_the_discount_alone():
    agent = DQN(**LINEAR | {"learning_rate": 1.0}, target_period=1, bound_values=True)
    batch = jax.tree.map(np.zeros_like, cut_short(0.0))
    state = agent.init(jax.random.key(0), SPEC)
    state = agent.with_params(state, jax.tree.map(lambda x: 0 * x + 100, state.params))
    for _ in range(3):
        state, _ = jax.jit(agent.update)(state, batch)
    assert agent.q_values(state, np.zeros(1)).item() == pytest.approx(100 * 0.9**3)


def test_a_bonus_in_the_users_own_target_is_not_cut_off():
    class Curious(DQN):
        def target(self, state, batch):
            return super().target(state, batch) + 2.0

    agent = Curious(**LINEAR | {"learning_rate": 0.4}, target_period=1)
    batch = cut_short(0.0).replace(next_observation=np.ones((4, 1), "f"))
    state = fitted(agent, agent.init(jax.random.key(0), SPEC), batch)
    assert agent.q_values(state, np.ones(1)).item() == pytest.approx(20, abs=1e-3)
    assert not agent.diverged(state)


def test_a_bonus_in_ppos_advantages_is_not_cut_off():
    class Curious(PPO):
        def advantages(self, state, batch):
            return super().advantages(state, batch.replace(reward=batch.reward + 1))

    settings = {"learning_rate": 0.4, "max_grad_norm": None, "value_weight": 1.0}
    agent = Curious(**LINEAR | settings, epochs=1, minibatches=1)
    batch = cut_short(0.0).replace(next_observation=np.ones((4, 1), "f"))
    batch = jax.tree.map(lambda x: x[None], batch)
    state = fitted(agent, agent.init(jax.random.key(0), SPEC), batch)
    assert agent.value(state, np.ones(1)).item() == pytest.approx(10, abs=1e-3)
    assert not agent.diverged(state)


def test_the_esp_preset_learns_the_value_beyond_a_time_limit(tiny):
    changes = {"agent.discount": 0.9, "loop.steps": 8000}
    experiment = tiny("esp_dqn", Treadmill()).set(changes)
    run = espjax.train(experiment, progress=False)[0]
    np.testing.assert_allclose(run.q_values(np.ones(1)), 10, atol=0.1)


def test_a_wild_learning_rate_is_flagged_while_all_is_finite(tiny):
    rates = {"agent.learning_rate": [1e-3, 1e5]}
    runs = espjax.sweep(tiny().set({"agent.bound_values": False}), rates, seeds=4, progress=False)
    assert np.isfinite(runs.final[["loss", "q_value"]]).all(axis=None)
    assert runs.diverged == [4, 5, 6, 7]
    assert runs.final["eval_return"].isna().tolist() == [False] * 4 + [True] * 4
