"""Tabular agents against the planners."""

import itertools

import jax
import numpy as np
import pytest

import espjax
from espjax import Spec, Transition, agents, ops
from espjax.errors import InputError

MAP = "S . .\n. T .\n. . G"
STANDABLE = np.array([0, 1, 2, 3, 5, 6, 7])
SLIPPERY = {
    "env.map": MAP,
    "env.slip": 0.2,
    "env.random_start": 1,
    "agent.discount": 0.9,
    "agent.learning_rate": 0.02,
    "agent.final_rate_fraction": 0,
    "agent.epsilon_start": 0.5,
    "agent.epsilon_end": 0.5,
    "loop.steps": 150_000,
}
CHAIN = Spec((), num_actions=2, num_states=3, state_index=jax.numpy.int32)


@jax.jit
def trained(experiment, seed=0):
    agent, loop, env = experiment.agent, experiment.loop, experiment.env
    return loop.advance(agent, env, seed, loop.init(agent, env, seed), 0, loop.iterations).agent


def learn(algorithm, changes):
    experiment = espjax.preset(algorithm, "GridWorld-v0", changes=changes)
    return experiment, trained(experiment), experiment.env.gymnax.model(experiment.env.params)


@pytest.mark.parametrize("replay", [None, "uniform", "prioritized"])
def test_q_learning_converges_to_the_optimal_values(replay):
    buffer = {"loop.replay": replay, "loop.buffer_size": 65_536, "loop.batch_size": 8}
    buffer |= {"loop.num_envs": 8, "loop.steps_per_update": 8, "loop.priority_correction": 1}
    if replay == "prioritized":  # weights are relative to the batch's largest, so it must be large
        buffer |= {"loop.batch_size": 256, "loop.steps_per_update": 64, "agent.learning_rate": 0.05}
    _, state, model = learn("q_learning", SLIPPERY | (buffer if replay else {}))
    best = np.array(ops.value_iteration(model, 0.9).q_values)
    np.testing.assert_allclose(state.params["table"][STANDABLE], best[STANDABLE], atol=0.06)


@pytest.mark.parametrize("algorithm", ["sarsa", "monte_carlo"])
def test_on_policy_agents_converge_to_the_values_of_their_exploring_policy(algorithm):
    _, state, model = learn(algorithm, SLIPPERY | {"agent.learning_rate": 0.01})
    table = np.array(state.params["table"])
    policy = np.float32(0.5 * np.eye(4)[table.argmax(axis=1)] + 0.5 / 4)
    own = np.array(ops.policy_evaluation(model, policy, 0.9).q_values)

    np.testing.assert_allclose(table[STANDABLE], own[STANDABLE], atol=0.07)
    assert np.abs(own - ops.value_iteration(model, 0.9).q_values).max() > 0.3


@pytest.fixture(scope="module")
def esp():
    # Steps cost, to part the actions' values: near a tie the policy, and so the GVFs, flicker.
    changes = {"env.step_reward": -0.2, "agent.gvf_discount": 0.9, "agent.learning_rate": 0.01}
    return learn("esp_table", SLIPPERY | changes)


def test_esp_table_converges_to_the_fixed_point_and_the_optimal_values(esp):
    experiment, state, model = esp
    q = np.array(jax.jit(experiment.agent.combine)(state, state.params["table"]))
    features, _ = experiment.env.gymnax.model_features(experiment.env.params)
    exact = ops.gvf_fixed_point(model, q.argmax(axis=1), features, 0.9).gvfs
    best = np.array(ops.value_iteration(model, 0.9).q_values)

    table = np.array(state.params["table"])
    np.testing.assert_allclose(table[STANDABLE], exact[STANDABLE], atol=0.06, rtol=0.05)
    np.testing.assert_allclose(q[STANDABLE], best[STANDABLE], atol=0.1)


def test_the_relu_form_of_the_combiner_is_the_interpolated_table(esp):
    agent, state = esp[0].agent.replace(levels=3, resolution=0.5), esp[1]
    random = np.random.default_rng(0)
    table, gvfs = np.float32(random.normal(size=(6, 7))), np.float32(random.normal(0, 2, (50, 6)))
    state = state.replace(params={"combiner": table})
    levels = [-2, -1, -0.5, 0, 0.5, 1, 2]
    expected = sum(np.interp(gvfs[:, i], levels, table[i]) for i in range(6))
    (first, shift), (second, bias) = jax.device_get(jax.jit(agent.combiner_layers)(state))

    np.testing.assert_allclose(jax.jit(agent.combine)(state, gvfs), expected, atol=1e-4)
    network = np.maximum(gvfs @ first + shift, 0) @ second + bias
    np.testing.assert_allclose(network[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["q_learning", "sarsa"])
def test_on_the_cliff_sarsa_keeps_away_and_q_learning_takes_the_edge(algorithm):
    changes = {"env.map": "cliff", "agent.discount": 1, "agent.learning_rate": 0.1}
    changes |= {"agent.epsilon_start": 0.1, "agent.epsilon_end": 0.1, "loop.steps": 100_000}
    _, state, model = learn(algorithm, changes | {"agent.final_rate_fraction": 0})
    greedy, successors = np.argmax(state.params["table"], axis=1), np.array(model.successors)
    path = [36]
    while path[-1] != 47 and len(path) < 50:
        path.append(successors[path[-1], greedy[path[-1]], 0])
    along_edge = len(set(path) & set(range(26, 34)))

    assert path[-1] == 47
    assert (len(path) - 1, along_edge) == (13, 8) if algorithm == "q_learning" else along_edge == 0


@pytest.mark.parametrize("size", [3, 100])  # each of the two ways to find repeats
def test_repeats_in_a_batch_move_an_entry_as_far_as_they_would_in_turn(size):
    entries, weight = np.array([1, 1, 1, 2, 0]), np.float32([1, 0.5, 1, 0.5, 0])
    errors, empty = np.float32([4, 4, 4, 2, 9]), np.zeros(size, np.float32)
    expected = np.zeros(size)
    for entry, target, share in zip(entries, errors, weight, strict=True):
        expected[entry] += 0.6 * share * (target - expected[entry])
    table, visits = jax.jit(ops.table_step)(empty, empty, entries, errors, 0.6, weight)

    np.testing.assert_allclose(table, expected, rtol=1e-5)
    assert visits.tolist()[:3] == [0, 2.5, 0.5]


def steps(observation, action, reward, next_observation, terminated, truncated, **more):
    ends = np.array(terminated, bool), np.array(truncated, bool)
    moved = np.array(observation), np.array(action), np.float32(reward), np.array(next_observation)
    return Transition(*moved, *ends, **more)


def updated(agent, *batches):
    def run(*batches):
        state = agent.init(jax.random.key(0), CHAIN)
        for batch in batches:
            state, info = agent.update(state, batch)
        return state.params["table"], info["td_error"]

    return jax.device_get(jax.jit(run)(*batches))


def test_targets_bootstrap_at_a_time_limit_from_legal_actions_only():
    agent = agents.QLearning(discount=0.5, learning_rate=1.0, initial_table=(0, 0, 0, 0, 4, 8))
    mask = np.array([[1, 1], [1, 0], [0, 0]], bool)
    batch = steps([0, 0, 1], [0, 1, 0], [1, 1, 1], [2, 2, 2], [0, 0, 1], [1, 0, 0], next_mask=mask)
    table, errors = updated(agent, batch)
    assert errors.tolist() == [5, 3, 1]
    assert table.tolist() == [[5, 3], [1, 0], [4, 8]]


def test_sarsa_bootstraps_from_the_action_that_was_taken():
    agent = agents.Sarsa(discount=1.0, initial_table=(0, 0, -7, 8, 0, 0), epsilon_start=0.0)
    batch = steps([[0], [1]], [[0], [0]], [[1], [1]], [[1], [2]], [[0], [1]], [[0], [0]])
    assert updated(agent, batch)[1].tolist() == [[-6], [8]]


def test_monte_carlo_keeps_the_mean_of_the_returns():
    def episode(*rewards):
        return steps(
            [[0], [0]], [[1], [1]], np.c_[list(rewards)], [[0], [0]], [[0], [1]], [[0]] * 2
        )

    agent = agents.MonteCarlo(discount=0.5, learning_rate=0.0, initial_value=50.0)
    table, _ = updated(agent, episode(1, 2), episode(3, 8))
    assert table[0].tolist() == pytest.approx([50, np.mean([2, 2, 7, 8])])


def test_monte_carlo_and_td_part_where_the_data_is_scarce():
    # A leads once to B, which then pays 0. In seven more episodes B pays 1 six times.
    states, rewards = np.array([0, *[1] * 8]), np.float32([0, 0, 0, *[1] * 6])
    done = states == 1
    monte_carlo = jax.jit(ops.monte_carlo_estimate, static_argnums=4)(states, rewards, done, 1.0, 3)
    td = jax.jit(ops.td_estimate)(states, rewards, np.ones(9, int), done, 1.0, np.full(3, 9.0), 5)
    assert monte_carlo.tolist() == pytest.approx([0, 0.75, 0])
    assert td.tolist() == pytest.approx([0.75, 0.75, 9])


def test_a_table_of_initial_values_survives_a_run_folder(tmp_path):
    values = np.arange(9.0).reshape(3, 3)
    changes = {"env.map": MAP, "agent.initial_table": values, "agent.initial_value": 0.5}
    experiment = espjax.preset("q_learning", "GridWorld-v0", changes=changes)
    espjax.train(experiment.set({"agent.learning_rate": 0}), steps=40, out=tmp_path, progress=False)
    run = espjax.load(tmp_path)[0]

    assert run.experiment.agent.initial_table == tuple(range(9))
    cells = np.float32(list(itertools.product([-1, 0, 1], repeat=2)))
    np.testing.assert_array_equal(run.q_values(cells), np.tile(values.reshape(9, 1) + 0.5, 4))


@pytest.mark.parametrize(
    ("algorithm", "env", "changes", "message"),
    [
        ("sarsa", "CartPole-v1", {}, "not discrete; use dqn"),
        ("esp_table", "CartPole-v1", {}, "use esp_dqn"),
        ("monte_carlo", "Pendulum-v1", {}, "use ppo"),
        ("q_learning", "GridWorld-v0", {"agent.initial_table": "1,2"}, r"2 numbers.*\(225, 4\)"),
        ("q_learning", "GridWorld-v0", {"agent.initial_table": [[np.nan]]}, "initial_table=nan"),
    ],
)
def test_unsuitable_tasks_and_tables_are_refused(algorithm, env, changes, message):
    with pytest.raises(InputError, match=message):
        espjax.preset(algorithm, env, changes=changes)
