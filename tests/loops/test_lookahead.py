"""n-step targets and held exploration."""

import jax
import numpy as np
import pytest
from envs_for_tests import Treadmill
from histories import ENVS, LIMIT, history

import espjax
from espjax import FeatureSpec, Spec, ops
from espjax.agents import DQN, ESPDQN
from espjax.errors import InputError
from espjax.replay import Buffer

SLOTS, LOOKAHEAD = 10, 3


def replayed(written, gap):
    steps = len(written.reward)
    empty = Buffer.empty(jax.tree.map(lambda x: x[0], written), SLOTS * ENVS, gap)
    add = lambda buffer, step: (buffer.add(*step), None)  # noqa: E731
    buffer = jax.lax.scan(add, empty, (np.arange(steps), written))[0]
    return buffer.get(np.arange(min(steps, SLOTS) * ENVS), steps, LOOKAHEAD)


def by_plain_loop(written, actions, discount, value):
    """Each action names its step. The sum stops at an episode's end, and at the newest step."""
    targets, done = [], np.asarray(written.done)
    for time, env in zip(*np.divmod(np.asarray(actions), ENVS), strict=True):
        total = 0.0
        for count, step in enumerate(range(time, min(time + LOOKAHEAD, len(done))), 1):
            total += discount ** (count - 1) * written.reward[step, env]
            if done[step, env]:
                break
        bootstrap = value(written.next_observation[step, env])
        targets.append(total + (not written.terminated[step, env]) * discount**count * bootstrap)
    return np.array(targets)


@pytest.mark.parametrize("gap", [None, LIMIT])
@pytest.mark.parametrize("steps", [3, 47])
def test_targets_stop_at_the_end_of_an_episode_and_of_the_buffer(gap, steps):
    written = history(steps)
    batch = jax.jit(replayed, static_argnums=1)(written, gap)

    last, (steps, goes_on) = batch.ahead[-1].step, batch.path()
    value = last.next_observation[:, 0, 0].astype("f")
    one_step = ops.td_target(last.reward, 0.9, last.terminated, value)
    found = ops.n_step_return(steps.reward, 0.9, goes_on, one_step)
    expected = by_plain_loop(written, batch.action, 0.9, lambda image: image[0, 0])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_dqn_sums_the_rewards_ahead():
    written, agent = history(47), DQN(hidden=(), channels=(), discount=0.9)

    @jax.jit
    def report(written):
        state, batch = agent.init(jax.random.key(0), Spec((2, 2), 1)), replayed(written, None)
        ones = jax.tree.map(lambda x: 0 * x + (x.ndim == 1), state.params)  # every Q is 1
        _, info = agent.update(
            agent.with_params(state, ones), batch.replace(action=0 * batch.action)
        )
        return batch.action, info["td_error"]

    actions, errors = report(written)
    np.testing.assert_allclose(errors, by_plain_loop(written, actions, 0.9, lambda _: 1) - 1, 1e-5)


def test_esp_sums_rewards_and_each_feature_with_its_own_discount():
    written = history(47)
    written = written.replace(features=np.stack([written.reward] * 2, axis=-1))
    spec = Spec((2, 2), 1, features=(FeatureSpec("a"), FeatureSpec("b", discount=0.5)))
    agent = ESPDQN(hidden=(), channels=(), combiner="identity", discount=0.9, gvf_discount=0.8)

    @jax.jit
    def report(written):
        state, batch = agent.init(jax.random.key(0), spec), replayed(written, None)
        ones = jax.tree.map(lambda x: 0 * x + (x.ndim == 1), state.params)  # every GVF is 1
        state = state.replace(params=ones, target_params=ones)
        return batch.action, agent.update(state, batch.replace(action=0 * batch.action))[1]

    actions, info = report(written)
    errors = [by_plain_loop(written, actions, d, lambda _: 1) - 1 for d in (0.8, 0.5)]
    assert info["gvf_loss"] == pytest.approx(np.mean(np.square(errors)) / 2, rel=1e-5)
    expected = by_plain_loop(written, actions, 0.9, lambda _: 2) - 2
    np.testing.assert_allclose(info["td_error"], expected, rtol=1e-5)


def test_random_actions_are_held_for_varied_times_and_only_early_on(tiny):
    changes = {"loop.exploration_hold": 16, "agent.epsilon_end": 1.0, "loop.steps": 32_000}
    experiment = tiny("dqn", Treadmill()).set(changes | {"loop.buffer_size": 12_800})
    agent, loop, env = experiment.agent, experiment.loop, experiment.env

    @jax.jit
    def actions():
        carry = loop.advance(agent, env, 0, loop.init(agent, env, 0), 0, 3200)
        return carry.memory.buffer.get(np.arange(12_800), 3200).action.reshape(200, 16, 4)

    changed = np.diff(actions(), axis=1) != 0
    early, late = changed[:50], changed[100:]  # the first tenth, and after the first fifth
    holds = np.round(16 ** np.linspace(0, 1, 1000))
    assert early.mean() == pytest.approx(np.mean(15 // holds) / 15 / 2, abs=0.06)
    assert late.mean() == pytest.approx(0.5, abs=0.03)


def test_a_tabular_agent_refuses_to_look_ahead():
    with pytest.raises(InputError, match=r"loop\.lookahead=3 is for the DQN family"):
        espjax.preset("q_learning", "GridWorld-v0", changes={"loop.lookahead": 3})
