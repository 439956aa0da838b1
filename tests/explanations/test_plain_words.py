"""Cases from real use in which right numbers once came with misleading words."""

import dataclasses
import random

import clinic
import jax
import numpy as np
import pytest
from clinic import CLINIC, CURE, DISCHARGE, FEATURES, TREAT, WAIT, doctor, patient
from press import Press, follower, mechanic, states

import espjax
from espjax.errors import InputError
from espjax.explanations.episode import play
from espjax.explanations.review import Review

LATE = np.array([DISCHARGE, TREAT, DISCHARGE, WAIT, WAIT, WAIT, WAIT])


def rule(policy, env=CLINIC, **params):
    return follower(policy, env.set(params))


def test_a_policy_that_is_no_better_than_a_constant_is_never_sound():
    idle, best = espjax.audit(rule([DISCHARGE] * 7), 100), espjax.audit(doctor(), 100)
    assert (idle.verdict, idle.findings[0].kind, best.verdict) == ("unsound", "no better", "sound")
    assert 'It chose "discharge" in all of its states' in idle.cause
    assert idle.performance.endings == {'end in "relapse"': 1}
    # Each level of illness is as likely, and costs a day and a dose, and above 3 a fever too.
    expected = 10 - 0.3 * 3 - 0.3 * np.mean([0, 0, 0, 1, 2])
    assert best.performance.mean_return == pytest.approx(expected, abs=0.03)
    assert repr(best).startswith(f"It earns {best.performance.mean_return:.2f} ± ")
    assert "random play earns" in repr(best) and "The verdict is sound." in repr(best)


def test_a_loss_that_comes_only_after_the_time_limit_does_not_lower_the_verdict():
    # It leaves the mildest cases waiting for ever, between two levels of illness.
    dithers = [DISCHARGE, WAIT, TREAT, TREAT, TREAT, TREAT, TREAT]
    run = rule(dithers, max_steps_in_episode=1)
    why = espjax.explain(run, **patient(1), other="treat")
    assert why.measured_gap < -5 and why.episode_gap == why.regret == 0
    assert "but only after the time limit" in why.sentence
    assert "choices" not in [finding.kind for finding in espjax.audit(run, 100).findings]
    assert "choices" in [finding.kind for finding in espjax.audit(rule(dithers), 100).findings]


def test_a_missing_feature_is_named_and_not_blamed_on_a_weight():
    # The agent rightly charges each dose with what it will cost at discharge.
    weights = clinic.WEIGHTS - [0, 0, 0, 0, 0, 0.15]
    result = espjax.audit(doctor(weights=weights), 100)
    assert result.verdict == "sound"
    assert 'of the reward, 100% of it on steps that take "discharge"' in " ".join(result.notes)
    known = [feature.reward_weight for feature in result.features]
    assert known[2:] == pytest.approx(clinic.WEIGHTS[2:], abs=1e-3)

    blind = espjax.audit(rule(CURE), 100, features=(*FEATURES[:2], *FEATURES[3:]))
    assert (blind.verdict, blind.findings[0].kind) == ("doubtful", "missing feature")


def test_a_declared_sign_that_the_rewards_contradict_is_the_first_finding():
    signed = (*FEATURES[:2], dataclasses.replace(FEATURES[2], sign=-1), *FEATURES[3:])
    run = rule(CURE, CLINIC.set({"features": signed}), death_cost=-10.0, dose_cost=0.0)
    result, why = espjax.audit(run, 100), espjax.explain(run, **patient(5), other="wait")
    assert (result.verdict, result.findings[0].kind) == ("unsound", "declaration")
    assert result.cause == '"death" is declared with sign=-1, but the rewards give it +10.0.'
    assert why.theta[:3] == pytest.approx([10, -6, 10], abs=1e-3)
    assert 'contradict the weight or sign that is declared for "death"' in why.sentence


def test_sooner_is_not_reported_as_more_likely():
    why = espjax.explain(doctor(), **patient(0), preferred="discharge", other="treat")
    assert why.undiscounted_delta[0] == 0 and why.measured_delta[0] == pytest.approx(0.1)
    assert '"discharge" brings "recovery" sooner, which discounting counts as' in why.sentence
    certain = espjax.explain(doctor(), **patient(3), other="discharge").sentence
    assert 'about 0.729 more "recovery" (worth +7.29; 1.00 more without discounting)' in certain
    assert "over the next" not in certain


def test_a_post_hoc_explanation_says_so_and_speaks_for_the_action_taken():
    why = espjax.explain(rule(LATE), **patient(2), other="treat")
    assert why.sentence.startswith("This is post hoc")
    assert 'chooses "discharge". Played out, "discharge" earns about 13.6 less' in why.sentence
    assert '"discharge" brings about 0.810 less "recovery" (worth -' in why.sentence
    assert set(why.verdicts) == {"measured"} and why.q_gap == why.measured_gap


def test_a_post_hoc_explanation_says_no_difference_where_there_is_none():
    run = espjax.from_policy(lambda o: o @ np.array([0.02, 0.1, 1, 0.5]) > 0, "CartPole-v1")
    decisions = Review(run, play(run, most_steps=25)).decisions()
    assert not decisions.why.q_gap.any() and not decisions.why.contributions.any()
    assert decisions.widest() == [] and not decisions.why.reasons.any()
    assert all("there is no difference in return" in text for text in decisions.why.sentence)


def test_an_impossible_gvf_is_pointed_out():
    run = doctor()
    assert "impossible" not in espjax.explain(run, **patient(2)).sentence
    run.state[0][2, WAIT, 1], run.state[0][2, TREAT, 0] = -0.3, 1.5
    sentence = espjax.explain(dataclasses.replace(run), **patient(2), other="wait").sentence
    assert '-0.3000 "relapse" after "wait" (it is at least 0)' in sentence
    assert '1.500 "recovery" after "treat" (it is at most 1)' in sentence


def test_an_observation_with_another_state_is_refused():
    with pytest.raises(
        InputError, match='"illness" is 2 in this observation, but its state gives 4'
    ):
        espjax.explain(doctor(), patient(2)["observation"], state=patient(4)["state"])


GENERATOR, KEYS = np.random.default_rng(0), [jax.random.key(0)]


def keeps_a_key(observation):
    KEYS[0], key = jax.random.split(KEYS[0])
    return jax.random.bernoulli(key)


@pytest.mark.parametrize(
    "policy",
    [
        lambda _: np.random.randint(2),
        lambda o: 1 if random.random() < 1e-9 else o[0] > 3,
        lambda o: 1 if GENERATOR.random() < 1e-9 else o[0] > 3,
        lambda o: 1 if np.random.default_rng().random() < 1e-9 else o[0] > 3,
        keeps_a_key,
    ],
)
def test_a_policy_that_draws_its_own_random_numbers_is_refused(policy):
    with pytest.raises(InputError, match=r"draws its own random numbers.*f\(key, observation\)"):
        espjax.from_policy(policy, Press())


def test_a_policy_may_take_a_key_and_return_a_tuple():
    def policy(key, observation):
        return jax.random.bernoulli(key, 0.75), {"anything": observation}

    run = espjax.from_policy(policy, Press(), discount=0.9)
    why = espjax.explain(run, **states(0))
    # After the first action, three steps in four are services, whatever came before.
    assert why.preferred_gvfs[2] == pytest.approx(1 + 0.75 * 9, abs=0.15)
    assert 'draws its actions at random, and typically chooses "service"' in why.sentence
    assert espjax.evaluate(run)["eval_return"][0] == pytest.approx(12 * (-1.5 + 0.5), abs=1.5)
    with pytest.raises(InputError, match="takes a random key"):
        run.act([0.0])
    with pytest.raises(InputError, match=r"must take \(observation\) or \(key, observation\)"):
        espjax.from_policy(lambda observation, key: 0, Press())


def test_the_default_question_is_of_the_runner_up_unless_it_is_as_good():
    run = doctor()
    assert espjax.explain(run).other_name != "discharge"
    assert espjax.explain(run, **patient(2)).other_name == "wait"
    run.state[0][2, WAIT] = run.state[0][2, TREAT] * 0.9999
    assert espjax.explain(dataclasses.replace(run), [2, 0]).other_name == "discharge"


def test_later_actions_follow_the_softmax_policy_that_the_gvfs_describe():
    run = mechanic(soft=np.linspace(0.1, 0.8, 8))
    why = espjax.explain(run, **states(np.arange(8)))
    assert np.mean(np.abs(why.measured_delta - why.delta) < 3 * why.measured_error) > 0.95
    assert "Later actions are drawn from the softmax policy" in why[0].sentence
    played = espjax.audit(run, 100).performance
    assert played.described.lead > 3 * played.described.lead_error
    assert "the policy that its GVFs describe earns" in str(played)
