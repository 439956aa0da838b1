"""Measured explanations, against the exact solution of a small task."""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from gymnax.wrappers import LogWrapper
from press import DISCOUNT, FEATURES, LEVELS, WEIGHTS, Press, mechanic, states, true_gvfs

import espjax
from espjax.agents import Agent
from espjax.envs import Env
from espjax.envs.features import Feature
from espjax.envs.probes import is_deterministic
from espjax.errors import InputError
from espjax.explanations.evidence import judge

WEAR = np.arange(160) % LEVELS


def true_delta(run, why, **options):
    true = true_gvfs(run.act(np.arange(LEVELS)[:, None]), why.gvf_epsilon, **options)
    return true[WEAR, why.preferred] - true[WEAR, why.other]


def careful(observation):
    return observation[0] >= 3


@pytest.fixture(scope="module")
def bare():
    return espjax.from_policy(careful, Press(), discount=DISCOUNT)


@pytest.mark.parametrize(
    ("belief", "measured", "error", "verdict"),
    [
        (1, 0.5, 0, "confirmed"),
        (-1, -2, 0, "confirmed"),
        (0, 0, 0, "confirmed"),
        (1, 0.01, 0, "wrong size"),
        (-1, -3, 0.1, "wrong size"),
        (0, -1, 0.1, "wrong size"),
        (1, -0.1, 0.1, "wrong size"),
        (1, 0, 0, "contradicted"),
        (-1, 1, 0.1, "contradicted"),
        (1, 0.6, 0.1, "right sign"),
        (1, -1, 0.5, "unresolved"),
        (0, 0.1, 0.1, "unresolved"),
    ],
)
def test_a_verdict_needs_the_whole_interval(belief, measured, error, verdict):
    assert judge(*np.array([[belief], [measured], [error]])).tolist() == [verdict]


@pytest.mark.parametrize("epsilon", [0.0, 0.3])
def test_measurements_follow_the_policy_of_the_gvfs_with_honest_errors(epsilon):
    run = mechanic(epsilon)
    why = espjax.explain(run, **states(WEAR))
    misses = (why.measured_delta - true_delta(run, why)) / why.measured_error
    assert np.mean(np.abs(misses) < 3) > 0.98 and 0.6 < misses.std() < 1.1
    assert set(why.verdicts.ravel()) == {"confirmed", "right sign", "unresolved"}
    assert np.mean(why.verdicts[why.msx] == "confirmed") > 0.7


@pytest.mark.parametrize("factor", [0.49, -0.05])
def test_looking_again_and_again_does_not_confirm_a_wrong_belief(factor):
    run = mechanic()
    table, weights = run.state
    run = dataclasses.replace(run, state=(table * factor, weights / factor))
    why = espjax.explain(run, **states(WEAR), rollouts=512)
    assert np.mean(why.verdicts == "confirmed") < 0.01
    assert ("contradicted" in why.verdicts) <= (factor < 0)


def test_rollouts_are_added_until_the_reasons_are_resolved_or_the_budget_is_spent():
    run = mechanic()
    table, weights = run.state
    borderline = dataclasses.replace(run, state=(table * 2, weights))
    clear, unclear = (espjax.explain(each, **states(7), rollouts=600) for each in (run, borderline))
    assert (clear.rollouts, unclear.rollouts) == (150, 600)
    assert "confirms" in clear.sentence and "confirms" not in unclear.sentence


def test_rollouts_that_miss_a_rare_event_do_not_claim_to_be_exact():
    run = mechanic(frailty=5e-5)
    why = espjax.explain(run, **states(WEAR))
    wrong = np.abs(why.measured_delta - true_delta(run, why, frailty=5e-5))
    assert np.mean(why.measured_delta[:, 1] == 0) > 0.3
    assert np.mean(wrong <= 3 * why.measured_error) > 0.99 and "contradicted" not in why.verdicts


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("CartPole-v1", {}, True),
        (LogWrapper(espjax.envs.make("CartPole-v1")[0]), {}, True),
        ("Acrobot-v1", {}, True),
        ("Acrobot-v1", {"torque_noise_max": 0.1}, False),
        ("GridWorld-v0", {"slip": 1e-6}, False),
        (Press(), {"frailty": 0.0}, False),
    ],
)
def test_only_a_task_without_chance_counts_as_deterministic(name, changes, expected):
    assert is_deterministic(Env.create(name).set(changes)) == expected


def test_any_function_is_explained_post_hoc(bare):
    why = espjax.explain(bare, **states(WEAR))
    true = true_delta(bare, why)
    assert why.post_hoc and why.preferred.tolist() == (WEAR >= 3).tolist()
    np.testing.assert_array_equal(why.delta, why.measured_delta)
    assert np.mean(np.abs(why.delta - true) < 3 * why.measured_error) > 0.98
    ratios = (true / np.where(why.delta, why.delta, 1))[why.verdicts == "measured"]
    assert np.mean((ratios > 0.5) & (ratios < 2)) > 0.99
    assert why.theta == pytest.approx(np.tile(WEIGHTS, (len(WEAR), 1)), abs=1e-4)
    assert why.contributions.sum(axis=-1) == pytest.approx(why.measured_gap, abs=1e-3)
    levels = true_gvfs(np.arange(LEVELS) >= 3)[WEAR, why.preferred]
    assert np.mean(why.preferred_gvfs - levels, axis=0) == pytest.approx(0, abs=0.05)
    assert "post hoc" in why[7].sentence and '"service" earns about' in why[7].sentence


def test_twins_are_reported_together_unless_a_declared_weight_parts_them(bare):
    twin = Feature("visits of the engineer", lambda step: 3 * step.next_state.amounts[2])
    why = espjax.explain(bare, **states(7), features=(*FEATURES, twin))
    assert why.groups == [["services", "visits of the engineer"]]
    assert why.theta == pytest.approx([*WEIGHTS, 0], abs=1e-4)
    assert "cannot be told apart" in repr(why)

    why = espjax.explain(
        bare, **states(7), features=(*FEATURES, dataclasses.replace(twin, weight=-0.5))
    )
    assert why.groups == [] and why.theta == pytest.approx([1, -4, -0.5, -0.5], abs=1e-4)


@flax.struct.dataclass
class Lamp(environment.EnvState):
    key: jax.Array


class Recall(environment.Environment):
    """Three steps that show 1, 0 and 0. Action 1 pays 1, or 2 if a hidden coin says so."""

    default_params = environment.EnvParams(3)
    finite_horizon = True

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.ones(1), Lamp(jnp.int32(0), key)

    def step_env(self, key, state, action, params):
        kept, used = jax.random.split(state.key)
        reward = action * (1.0 + jax.random.bernoulli(used))
        return jnp.zeros(1), Lamp(state.time + 1, kept), reward, False, {}


class Rememberer(Agent):
    """It plays 1 once it has seen a 1."""

    def initial_carry(self, state):
        return jnp.zeros(())

    def step(self, state, key, carry, observation, mask=None):
        carry = jnp.maximum(carry, observation[:, 0])
        return carry, carry.astype(int)


def test_a_function_and_its_loop_keep_their_named_observations():
    class Named(Recall):
        def reset_env(self, key, params):
            return {"lit": jnp.int32(1), "at": jnp.zeros(2)}, Lamp(jnp.int32(0), key)

        def step_env(self, key, state, action, params):
            _, state, *rest = super().step_env(key, state, action, params)
            return {"lit": jnp.int32(0), "at": jnp.ones(2)}, state, *rest

    run = espjax.from_policy(lambda seen: seen["lit"], Named(), discount=1.0)
    observation, state = Named().reset(jax.random.key(0), Named.default_params)
    why = espjax.explain(run, observation, state=state)
    assert (why.preferred, why.preferred_q, why.other_q) == pytest.approx((1, 1.5, 0), abs=0.1)


def test_a_carry_is_threaded_and_a_key_in_the_state_is_drawn_afresh():
    env = Env.create(Recall())
    run = espjax.Run(0, 0, 0, espjax.Experiment(Rememberer(discount=1.0), None, env), None)
    why = espjax.explain(run, [1.0], state=Lamp(0, jax.random.key(0)), carry=0.0)
    assert (why.preferred_q, why.other_q) == pytest.approx((4.5, 3), abs=0.2)
    assert why.measured_error[0] == pytest.approx(0.5 / why.rollouts**0.5, rel=0.1)
    assert espjax.audit(run, 50).regret == 0
    with pytest.raises(InputError, match=r"carry is .* but this run's"):
        espjax.explain(run, [1.0], state=Lamp(0, jax.random.key(0)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: espjax.from_policy(3, Press()), "not a function"),
        (lambda: espjax.from_policy(lambda o: o, Press()), r"gives float32 of shape \(1,\)"),
        (lambda: espjax.from_policy(lambda o: o, "Pendulum-v1"), "return an array of size 1"),
        (lambda: espjax.from_policy(lambda o: None, Press()), "None, which is not an action"),
        (lambda: espjax.explain(espjax.from_policy(lambda o: 2, Press())), "chose action 2"),
        (lambda: espjax.explain(mechanic(), [[1.0]] * 2, state=states(1)["state"]), r"not \(2,\)"),
        (lambda: espjax.explain(mechanic(), **states(1), rollouts=3), "rollouts=3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
