"""The planners against dense linear algebra in float64."""

import itertools
import re

import jax
import numpy as np
import pytest

from espjax.errors import InputError
from espjax.mdp import FiniteMDP
from espjax.ops import planning

STATES, ACTIONS, OUTCOMES = SHAPE = (5, 2, 3)
RANDOM = np.random.default_rng(0)
MDP = FiniteMDP.build(
    successors=RANDOM.integers(STATES, size=SHAPE),
    probabilities=RANDOM.dirichlet(np.ones(OUTCOMES), SHAPE[:2]),
    rewards=RANDOM.normal(size=SHAPE),
    terminated=RANDOM.random(SHAPE) < 0.2,
)
POLICY = RANDOM.dirichlet(np.ones(ACTIONS), STATES)
FEATURES = RANDOM.normal(size=(*SHAPE, 3))
ENDLESS = MDP.replace(terminated=MDP.terminated & False, rewards=MDP.rewards * 0 + 1)


def solve_q(policy, rewards, discount):
    """Q = (I - γ P π)⁻¹ r, with the matrix filled in by a plain loop."""
    mdp, discount = jax.tree.map(np.asarray, MDP), np.broadcast_to(discount, SHAPE)
    matrix = np.zeros((STATES, ACTIONS, STATES, ACTIONS))
    for outcome in np.ndindex(SHAPE):
        if not mdp.terminated[outcome]:
            after = mdp.successors[outcome]
            weight = discount[outcome] * mdp.probabilities[outcome]
            matrix[*outcome[:2], after] += weight * policy[after]
    size = STATES * ACTIONS
    expected = (mdp.probabilities * np.asarray(rewards)).sum(-1).ravel()
    return np.linalg.solve(np.eye(size) - matrix.reshape(size, size), expected).reshape(SHAPE[:2])


def close(expected):
    return pytest.approx(expected, rel=2e-5, abs=2e-5)


@pytest.mark.parametrize("discount", [0.0, 0.9, 1.0])
def test_policy_evaluation_solves_the_bellman_equation(discount):
    solution = planning.policy_evaluation(MDP, POLICY, discount)
    exact = solve_q(POLICY, MDP.rewards, discount)
    assert solution.converged
    assert np.asarray(solution.q_values) == close(exact)
    assert np.asarray(solution.values) == close((POLICY * exact).sum(1))


@pytest.mark.parametrize("planner", [planning.value_iteration, planning.policy_iteration])
def test_planners_find_the_best_of_all_policies_under_vmap(planner):
    discounts = np.array([0.0, 0.5, 0.9, 0.99])
    solutions = jax.vmap(planner, (None, 0))(MDP, discounts)
    policies = [np.eye(ACTIONS)[list(p)] for p in itertools.product(range(ACTIONS), repeat=STATES)]
    best = np.array([np.max([solve_q(p, MDP.rewards, d) for p in policies], 0) for d in discounts])
    assert np.all(solutions.converged)
    assert np.asarray(solutions.q_values) == close(best)
    assert np.asarray(solutions.values) == close(best.max(-1))
    np.testing.assert_array_equal(solutions.greedy, best.argmax(-1))


def test_a_diverging_sum_is_not_reported_as_converged():
    solution = planning.policy_evaluation(ENDLESS, POLICY, 1.0, 50)
    assert (solution.sweeps, solution.converged) == (50, False)
    assert np.asarray(solution.values) == close(50)


def test_an_action_that_does_not_exist_is_not_reported_as_converged():
    assert planning.policy_evaluation(MDP, np.full(STATES, ACTIONS - 1), 0.9).converged
    assert not planning.policy_evaluation(MDP, np.full(STATES, ACTIONS), 0.9).converged


@pytest.mark.parametrize(
    "discounts", [np.array([0.0, 0.5, 0.95]), RANDOM.random((*SHAPE, 3))], ids=["fixed", "by step"]
)
def test_each_gvf_is_the_value_of_its_feature_at_its_own_discount(discounts):
    exact = np.stack([solve_q(POLICY, FEATURES[..., i], discounts[..., i]) for i in range(3)], -1)
    solution = planning.gvf_fixed_point(MDP, POLICY, FEATURES, discounts)
    assert np.all(solution.converged)
    assert np.asarray(solution.gvfs) == close(exact)
    again = jax.jit(planning.gvf_operator)(MDP, POLICY, FEATURES, discounts, exact)
    assert np.asarray(again) == close(exact)


def test_the_gvf_operator_follows_the_policy_and_takes_no_maximum():
    features, gvfs = FEATURES[:, :, 0], np.zeros((STATES, ACTIONS, 3))
    gvfs[:, 0], gvfs[:, 1] = 100, 2
    after = jax.jit(planning.gvf_operator)(ENDLESS, np.ones(STATES, int), features, 0.5, gvfs)
    assert np.asarray(after) == close(features + 0.5 * 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(STATES), FEATURES, 0.9), "policy is float32[5]"),
        ((POLICY, FEATURES[0], 0.9), "features has shape (2, 3, 3)"),
        ((POLICY, FEATURES, np.ones(2)), "discounts has shape (2,)"),
    ],
)
def test_misshapen_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        planning.gvf_fixed_point(MDP, *arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"successors": [[0, 0]]}, "successors is int64[1, 2]"),
        ({"successors": [[[0, 1]]]}, "successors[0, 0, 1] is 1"),
        ({"probabilities": 0.4}, "The sum of probabilities[0, 0] is 0.8"),
        ({"probabilities": [[[1.5, -0.5]]]}, "probabilities[0, 0, 1] is -0.5"),
        ({"rewards": [[1, 2]]}, "rewards has shape (1, 2)"),
        ({"rewards": np.nan}, "rewards[0, 0, 0] is nan"),
        ({"initial": [0.5]}, "The sum of initial is 0.5"),
    ],
)
def test_a_malformed_mdp_names_the_entry(change, message):
    valid = {"successors": [[[0, 0]]], "probabilities": 0.5, "rewards": 1.0}
    with pytest.raises(InputError, match=re.escape(message)):
        FiniteMDP.build(**valid | change)
