"""When, what if, overall and compared, for discrete and continuous actions, by closed forms."""

import clinic
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from press import DISCOUNT, LEVELS, PRESS, WEIGHTS, follower, mechanic, model, states, true_gvfs

import espjax
from espjax.agents import Agent
from espjax.envs import Env
from espjax.envs.features import Feature
from espjax.errors import InputError

CAREFUL, CARELESS = np.arange(LEVELS) >= 2, np.arange(LEVELS) >= 6


def expected_steps(policy, start, count, first=None):
    """The mean features [steps, features] and the chance of each wear [steps, levels]."""
    (moves, amounts), wear, levels, rows = model(), np.arange(LEVELS), [start], []
    for step in range(count):
        actions = np.int32(policy) if step or first is None else np.full(LEVELS, first)
        rows.append(levels[-1] @ amounts[wear, actions])
        levels.append(levels[-1] @ moves[wear, actions])
    return np.array(rows), np.array(levels[:-1])


def test_the_timeline_is_the_difference_of_each_step_by_a_plain_loop():
    why = espjax.explain(clinic.doctor(), **clinic.patient(3), preferred="treat", other="wait")
    treated, waited = (clinic.steps(clinic.CURE, 3, action) for action in (1, 0))
    np.testing.assert_array_equal(why.timeline, np.pad(treated, ((0, 2), (0, 0))) - waited)
    np.testing.assert_array_equal(why.swapped().timeline, -why.timeline)
    assert "...+.-.." in repr(why)  # the recovery, at step 3 and not at step 5


def test_the_timeline_of_a_random_task_is_its_mean_and_sums_to_the_measured_difference():
    why = espjax.explain(follower(CAREFUL), **states([4, 1]), rollouts=16384)
    for one, wear in zip(why, (4, 1), strict=True):
        start, steps = np.eye(LEVELS)[wear], len(one.timeline)
        both = (expected_steps(CAREFUL, start, steps, a)[0] for a in (one.preferred, one.other))
        np.testing.assert_allclose(one.timeline, np.subtract(*both), atol=0.08)
        discounted = DISCOUNT ** np.arange(steps) @ one.timeline
        np.testing.assert_allclose(discounted, one.measured_delta, atol=1e-4)


@pytest.fixture(scope="module")
def summary():
    return espjax.summarize(follower(CAREFUL))


def test_a_summary_has_the_true_totals_and_shares(summary):
    rows, wear = expected_steps(CAREFUL, np.full(LEVELS, 1 / LEVELS), 12)
    assert summary.totals == pytest.approx(rows.sum(axis=0), abs=0.05)
    assert summary.mean_return == pytest.approx(rows.sum(axis=0) @ WEIGHTS, abs=0.3)
    assert summary.contributions == pytest.approx(summary.totals * WEIGHTS, rel=1e-4)
    assert summary.action_shares[1] == pytest.approx(wear.mean(axis=0) @ CAREFUL, abs=0.01)
    assert summary.unexplained == 0 and summary.performance.endings == {"reach the time limit": 1}


def test_a_summary_finds_the_rule_and_where_it_matters(summary):
    assert summary.tree.rules == ("if observation 0 <= 1.5: run", "else: service")
    assert (summary.tree.agreement, summary.tree.mean_return) == (1, summary.mean_return)
    assert summary.map.actions.ravel().tolist() == CAREFUL.tolist()
    wears = [int(each.observation[0]) for each in summary.critical]
    assert wears[0] == np.ptp(true_gvfs(CAREFUL) @ WEIGHTS, axis=1).argmax()
    assert len(set(wears)) == len(wears) > 2
    first = summary.critical[0]
    again = espjax.explain(follower(CAREFUL), first.observation, state=first.state)
    assert again.measured_gap == pytest.approx(first.gap, abs=4 * again.measured_gap_error)


def test_a_comparison_splits_the_true_gap_by_feature():
    found, start = (
        espjax.compare(follower(CARELESS), follower(CAREFUL)),
        np.full(LEVELS, 1 / LEVELS),
    )
    (rows, wear), (better_rows, better_wear) = (
        expected_steps(p, start, 12) for p in (CARELESS, CAREFUL)
    )
    true = (rows - better_rows).sum(axis=0) * WEIGHTS
    assert (np.abs(found.contributions - true) < 3 * found.contribution_errors).all()
    assert abs(found.return_gap - true.sum()) < 3 * found.return_gap_error < 0.5
    assert found.contributions.sum() == pytest.approx(found.return_gap) and found.unexplained == 0
    share = (wear + better_wear).mean(axis=0) / 2 @ (CARELESS != CAREFUL)
    assert found.disagreement == pytest.approx(share, abs=0.01)
    worst = found.worst[0]
    assert (worst.observation[0], worst.preferred, worst.other) == (5, 1, 0)


def test_what_no_feature_carries_is_the_unexplained_rest():
    slow = follower([clinic.DISCHARGE] * 7, clinic.CLINIC)
    found = espjax.compare(clinic.doctor(), slow)
    weights, gaps = found.weights, found.total_gaps
    assert gaps[[0, 1, 4, 5]] == pytest.approx([1, -1, 3, 3], abs=0.1)
    # Doses cost 0.2 each, of which the weights of the two endings hold a part.
    rest = -0.2 * gaps[5] + (clinic.WEIGHTS - weights) @ gaps
    assert found.unexplained == pytest.approx(rest, abs=1e-3)
    assert found.contributions.sum() + found.unexplained == pytest.approx(found.return_gap)


class Stubborn(Agent):
    """It services at every third step, whatever it sees."""

    def initial_carry(self, state):
        return jnp.zeros((), int)

    def step(self, state, key, carry, observation, mask=None):
        return carry + 1, (carry % 3 == 2).astype(int)


def test_a_recurrent_agent_remembers_the_episodes_of_the_other():
    stubborn = espjax.Run(0, 0, 0, espjax.Experiment(Stubborn(discount=0.9), None, PRESS), None)
    found = espjax.compare(stubborn, follower([0] * LEVELS))
    assert found.disagreement == pytest.approx(1 / 3, abs=0.01)
    assert [each.carry % 3 for each in found.worst] == [2] * len(found.worst)


def test_equal_policies_do_not_differ_and_other_tasks_are_refused():
    found = espjax.compare(follower(CAREFUL), follower(CAREFUL, PRESS.set({"frailty": 0.0})))
    assert (found.return_gap, found.disagreement, found.worst) == (0, 0, ())
    assert "no difference" in repr(found) and "both play in A's" in " ".join(repr(found).split())
    with pytest.raises(InputError, match="two policies for the same task"):
        espjax.compare(mechanic(), clinic.doctor())


@flax.struct.dataclass
class Place(environment.EnvState):
    x: jax.Array


class Slider(environment.Environment):
    """An action moves a point in the plane. Its offset costs, and so does effort."""

    default_params = environment.EnvParams(20)
    observation_names, action_names = ("x", "y"), ("push x", "push y")
    feature_sets = {  # noqa: RUF012
        "costs": (
            Feature("offset", lambda step: step.next_state.x**2 @ jnp.array([1.0, 4.0])),
            Feature("effort", lambda step: jnp.sum(step.action**2)),
        )
    }

    def action_space(self, params=None):
        return spaces.Box(-1, 1, (2,))

    def observation_space(self, params):
        return spaces.Box(-30, 30, (2,))

    def reset_env(self, key, params):
        x = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return x, Place(0, x)

    def step_env(self, key, state, action, params):
        x = state.x + action
        reward = -(x**2) @ jnp.array([1.0, 4.0]) - 0.5 * jnp.sum(action**2)
        return x, Place(state.time + 1, x), reward, False, {}


SLIDER = Env.create(Slider())
AT = {"observation": np.float32([0.4, 0.6]), "state": Place(0, np.float32([0.4, 0.6]))}


@pytest.fixture(scope="module")
def halving():
    return espjax.from_policy(lambda x: -x / 2, SLIDER, discount=0.9)


def slider_gvfs(action):
    """Each later step halves the point, so its squares fall by a quarter."""
    squares, series = (AT["observation"] + action) ** 2, 1 / (1 - 0.9 / 4)
    return np.array(
        [squares @ [1, 4] * series, np.sum(np.square(action)) + 0.9 / 4 * squares.sum() * series]
    )


def test_two_continuous_actions_differ_as_the_closed_form_says(halving):
    why = espjax.explain(halving, AT["observation"], [-0.4, 0], [0.3, -1], state=AT["state"])
    true = slider_gvfs([-0.4, 0]) - slider_gvfs([0.3, -1])
    assert why.delta == pytest.approx(true, rel=1e-4) and why.theta == pytest.approx([-1, -0.5])
    assert why.q_gap == pytest.approx(true @ [-1, -0.5], rel=1e-4) and why.opposite is None
    assert why.timeline[:3, 0] == pytest.approx(
        (4 * 0.36 - 0.49 - 4 * 0.16) / 4 ** np.arange(3), 1e-4
    )
    assert (why.preferred_name, why.other_name) == ("[-0.4, 0]", "[0.3, -1]")


def test_by_default_an_action_meets_a_little_more_and_less_where_it_matters_most(halving):
    why = espjax.explain(halving, **AT)
    actions = np.array([why.preferred, why.other, why.opposite.other])
    np.testing.assert_allclose(actions, [[-0.2, -0.3], [-0.2, -0.5], [-0.2, -0.1]], atol=1e-6)
    returns = np.array([slider_gvfs(action) @ [-1, -0.5] for action in actions])
    assert [why.q_gap, why.opposite.q_gap] == pytest.approx(returns[0] - returns[1:], rel=1e-3)
    assert 'less return than "push y = -0.5"' in why.sentence
    assert 'more return than "push y = -0.1"' in why.sentence
    both = espjax.explain(halving, **jax.tree.map(lambda x: np.stack([x, -np.array(x)]), AT))
    assert both[0].sentence == why.sentence and both.other[1] == pytest.approx([0.2, 0.5])


def test_a_continuous_policy_is_summed_up_compared_and_audited(halving):
    summary, backwards = (
        espjax.summarize(halving),
        espjax.from_policy(lambda x: x * np.array([-0.5, 0.5]), SLIDER),
    )
    # The squares start at a third, and the series of quarters adds up to a third.
    assert summary.totals == pytest.approx([5 / 9, 2 / 9], rel=0.04)
    assert summary.action_shares.shape == (2, 5) and summary.action_shares.sum() == pytest.approx(2)
    assert set(summary.map.names) == {"x", "y"} and summary.critical[0].gap < 0
    assert espjax.compare(halving, backwards).return_gap > 100
    result = espjax.audit(backwards, 50)
    assert result.findings[0].cause.startswith('With "push y" reversed, the agent would earn -0.6')


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"other": [2, 0]}, "other holds 2, but Slider takes actions from -1 to 1"),
        ({"other": [np.nan, 0]}, "other holds nan"),
        ({"preferred": [0, 0, 0]}, r"preferred has shape \(3,\)"),
        ({"preferred": "left"}, "give an array of numbers"),
        ({"preferred": [0, 1], "other": "0,1"}, r"the same action, \[0, 1\]"),
    ],
)
def test_a_bad_continuous_action_is_named(halving, arguments, message):
    with pytest.raises(InputError, match=message):
        espjax.explain(halving, **AT | arguments)


@pytest.fixture(scope="module")
def thresholds():
    def policy(seen):
        return jnp.where(seen[2] > 0.05, 1, (seen[0] > 1) & (seen[1] > 0.5) & (seen[3] < 1))

    return espjax.from_policy(policy, "CartPole-v1")


def test_the_counterfactual_of_a_threshold_rule_is_its_threshold(thresholds):
    change = espjax.counterfactual(thresholds, [0.1, 0.2, 0.01, 0.3], "push right")
    assert change.observation == pytest.approx([0.1, 0.2, 0.05, 0.3], abs=1e-4)
    assert list(change.changes) == ["pole angle"] and "may never occur" in change.sentence
    printed = float(change.sentence.split(" were ")[1].split()[0])
    assert thresholds.act([0.1, 0.2, printed, 0.3]) == change.action == 1


def test_a_counterfactual_keeps_to_the_entries_that_may_vary(thresholds):
    seen = [0.1, 0.2, 0.01, 0.3]
    change = espjax.counterfactual(thresholds, seen, 1, vary=["cart position", 1, 3])
    assert change.observation == pytest.approx([1, 0.5, 0.01, 0.3], abs=2e-3)
    assert espjax.counterfactual(thresholds, seen, 1, vary="pole spin") is None
    assert espjax.counterfactual(thresholds, seen, 0).changes == {}
    with pytest.raises(InputError, match="did you mean 'pole spin'"):
        espjax.counterfactual(thresholds, seen, 1, vary="pole spn")


def test_a_counterfactual_stays_whole_and_within_the_space(halving):
    assert espjax.counterfactual(follower(CARELESS), [2], "service").observation.tolist() == [6]
    change = espjax.counterfactual(halving, [0.4, 0.6], [0.5, -0.3])
    assert change.observation == pytest.approx([-1, 0.6], abs=2e-3)
    beyond = espjax.from_policy(lambda seen: seen[0] > 5, "CartPole-v1")  # it is at most 4.8
    assert espjax.counterfactual(beyond, np.zeros(4), 1) is None


def test_an_agent_from_your_own_loop_needs_no_folder():
    agent = espjax.agents.ESPDQN(hidden=(8,))
    state = jax.jit(agent.init, static_argnums=1)(jax.random.key(0), PRESS.spec)
    why = espjax.explain(espjax.from_agent(agent, state, PRESS), [3.0])
    assert not why.post_hoc
    assert why.preferred_q == pytest.approx(
        float(agent.q_values(state, np.float32([3])).max()), abs=1e-5
    )
    with pytest.raises(InputError, match="made for feature_names"):
        espjax.from_agent(agent, state, PRESS, features="generic")
    with pytest.raises(InputError, match="holds 2 seeds"):
        espjax.from_agent(agent, jax.vmap(lambda _: state)(np.arange(2)), PRESS)
    with pytest.raises(InputError, match="from_agent"):
        espjax.explain(state)
