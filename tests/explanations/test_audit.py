"""The audit, on a corridor whose GVFs have closed forms."""

import json
import math
import shlex

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from press import FEATURES as PRESS_FEATURES
from press import WEIGHTS, follower, mechanic

import espjax
from espjax.agents import Agent
from espjax.envs import Env, EnvBatch
from espjax.envs.features import Feature, terminal
from espjax.errors import InputError
from espjax.explanations import scores
from espjax.explanations.audit import audit, measure
from espjax.explanations.trials import horizon

END, ACTIONS = 6, 12
FEATURES = (
    Feature("steps", lambda _: 1.0),
    terminal("arrives", discount=0.5),
    Feature("heads", lambda step: step.next_state.heads),
    Feature("halved steps", lambda _: 1.0, decay=lambda _: 0.5),
)


@flax.struct.dataclass
class State(environment.EnvState):
    place: jax.Array
    heads: jax.Array


@flax.struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 50
    chance: float = 0.0


class Corridor(environment.Environment):
    """Action 0 walks on and others wait. Place p allows actions up to p. A coin is tossed."""

    default_params = Params()

    @staticmethod
    def legal_actions(observation):
        return jnp.arange(ACTIONS) <= observation[0]

    def action_space(self, params=None):
        return spaces.Discrete(ACTIONS)

    def reset_env(self, key, params):
        return jnp.zeros(1), State(jnp.int32(0), jnp.int32(0), jnp.bool_(False))

    def step_env(self, key, state, action, params):
        heads = jax.random.uniform(key) < params.chance
        state = State(state.time + 1, state.place + (action == 0), heads)
        return jnp.float32(state.place)[None], state, 0.0, state.place == END, {}


def closed_form(place, action, discount, chance=0.0):
    steps = END - place + (action != 0)
    total, halved = ((1 - factor**steps) / (1 - factor) for factor in (discount, discount / 2))
    return jnp.stack([total, 0.5 ** (steps - 1), chance * total, halved], axis=-1)


class Walker(Agent):
    """It knows its GVFs, up to a factor, and prefers the fewest steps."""

    explains, gvf_epsilon = True, 0.0
    discount: float = 0.9
    factor: float = 1.0
    haste: float = 1.0  # if negative, it waits for ever

    def gvfs(self, state, observation, action):
        return self.factor * closed_form(observation[:, 0], action, self.discount)

    def q_values(self, state, observation, mask=None):
        mask = jax.vmap(Corridor.legal_actions)(observation)
        return jnp.where(mask, -self.haste * jnp.arange(ACTIONS), -jnp.inf)

    def greedy(self, state, observation):
        return self.q_values(state, observation).argmax(axis=-1)

    def gvf_discounts(self, spec):
        return jnp.array([f.discount or self.discount for f in spec.features])

    def combiner_layers(self, state):
        return [(jnp.array([[-1.0], [0], [0], [0]]) / self.factor, jnp.zeros(1))]


CORRIDOR = Env.create(Corridor()).set({"features": FEATURES})


def walker(env=CORRIDOR, **settings):
    return espjax.Run(0, 0, 0, espjax.Experiment(Walker(**settings), None, env), None)


def at(places):
    places = np.resize(np.int32(places), 250)
    state = State(np.zeros_like(places), places, np.zeros(len(places), bool))
    return EnvBatch(np.float32(places)[:, None], state)


BOTH = np.tile([0, 1, 0, 1], (250, 1))


@pytest.mark.parametrize("discount", [0.0, 0.9])
def test_measured_gvfs_are_the_closed_form_whatever_the_time_limit(discount):
    position = at([1, 3, 5])
    run = walker(CORRIDOR.set({"max_steps_in_episode": 2}), discount=discount)
    expected = closed_form(position.observation, BOTH, discount)
    np.testing.assert_allclose(measure(run, position, BOTH, rollouts=1), expected, rtol=1e-5)


def test_an_endless_episode_is_followed_until_the_discount_has_faded():
    run = walker(discount=0.99, haste=-1.0)
    assert 0.99 ** horizon(0.99) <= 1e-4 < 0.99 ** (horizon(0.99) - 1)
    assert measure(run, at([1]), BOTH, rollouts=1)[..., 0] == pytest.approx(100, rel=2e-4)


def test_a_horizon_that_is_part_of_the_task_ends_the_sums():
    class Timed(Corridor):
        finite_horizon = True

    env = Env.create(Timed()).set({"features": FEATURES, "max_steps_in_episode": 3})
    assert measure(walker(env, discount=1.0), at([1]), BOTH, rollouts=1)[..., 0] == pytest.approx(3)


def test_chance_is_averaged_and_shared_between_actions():
    run = walker(CORRIDOR.set({"chance": 0.3}))
    heads = measure(run, at([2]), BOTH, rollouts=64)[..., 2]
    expected = closed_form(2, BOTH[0], 0.9, 0.3)[:, 2]
    np.testing.assert_allclose(heads.mean(axis=0), expected, rtol=0.03)
    assert heads[:, 0].std() < 0.15  # one rollout's is 0.79
    np.testing.assert_array_equal(heads[:, 0], heads[:, 2])
    assert audit(run, 20, rollouts=5).rollouts == 5


def test_true_gvfs_get_perfect_scores():
    result = audit(walker(), 600, 2)
    assert (result.states, result.constant_features) == (600, ("heads",))
    assert result.gvf_mse == pytest.approx(0, abs=1e-9)
    assert result.constant_mse == result.msx_sign_agreement == 1
    assert result.delta_correlation == pytest.approx(1)
    # Each place is about as likely, and has up to three legal actions besides the greedy one.
    assert result.pairs / result.states == pytest.approx(np.mean([0, 1, 2, 3, 3, 3]), abs=0.15)


def test_gvfs_of_the_wrong_sign_get_the_worst_scores():
    result = audit(walker(factor=-1.0), 250, 2)
    steps = result.features[0]
    assert steps.gvf_mse == pytest.approx(4 * (1 + (steps.true_mean / steps.true_std) ** 2))
    assert (result.verdict, result.reason_mse) == ("unsound", pytest.approx(4))
    assert result.delta_correlation == pytest.approx(-1)
    assert result.msx_sign_agreement == 0


def test_exact_scores_match_a_plain_loop():
    random = np.random.default_rng(0)
    true = random.normal(size=(40, 3, 3)) * [1, 10, 100]
    predicted = true + random.normal(size=true.shape) * 5
    legal = random.random((40, 3)) < [1, 0.7, 0.7]
    errors = scores.levels(predicted, true[:, None], legal).error
    correlations = scores.correlations(predicted[:, 0], true[:, 0], np.zeros((40, 3)))
    for f in range(3):
        p, t = predicted[..., f], true[..., f]
        assert errors[f] == pytest.approx(np.mean((p - t)[legal] ** 2) / t[legal].var())
        assert correlations[f] == pytest.approx(np.corrcoef(p[:, 0], t[:, 0])[0, 1])


def test_the_best_constant_scores_one_and_a_constant_truth_nothing():
    varied, flat = np.random.default_rng(0).normal(size=(9, 1)), np.ones((9, 1))
    for guess, truth, error, correlation in [
        (flat * varied.mean(), varied, 1, 0),
        (varied, flat, math.nan, math.nan),
    ]:
        level = scores.levels(guess[:, None], truth[:, None, None], flat > 0)
        found = level.error[0], scores.correlations(guess, truth, 0 * flat)[0]
        assert found == pytest.approx((error, correlation), nan_ok=True)


def test_regret_is_the_share_of_the_stakes_that_is_lost_whatever_the_noise():
    noise = np.random.default_rng(0).normal(size=(4000, 16, 3))
    assert scores.regret(noise / 2 + [1, 4, 0]).value == pytest.approx(0.75, abs=0.01)
    assert scores.regret(noise + np.array([0, 0, -4])).value == pytest.approx(0, abs=0.01)
    assert math.isnan(scores.regret(noise).value)


def test_the_audit_does_not_blame_the_agent_for_noise():
    result = audit(mechanic(gvf_epsilon=0.2))
    assert (result.verdict, result.findings, result.gvf_epsilon) == ("sound", (), 0.2)
    assert max(result.gvf_mse, result.reason_mse, result.q_gap_mse) < 0.03
    assert min(result.delta_correlation, result.msx_sign_agreement) > 0.97
    assert [f.reward_weight for f in result.features] == pytest.approx(WEIGHTS, abs=1e-4)


def test_an_offset_scores_its_square_over_the_variance():
    result = audit(mechanic(offset=np.array([3.0, 0, 0])), 400)
    parts = result.features[0]
    assert parts.gvf_mse == pytest.approx((3 / parts.true_std) ** 2, rel=0.1)
    assert result.verdict == "sound"  # All actions share the offset, so it changes no reason.
    assert any("worse than a constant" in note for note in result.notes)


def test_a_wrong_weight_is_named():
    result = audit(mechanic(weights=np.array([1.0, 4.0, -2.0])), 60)
    assert result.verdict == "unsound"
    causes = {finding.kind: finding.cause for finding in result.findings}
    assert '"breakdowns" at +4.00 where the rewards give -4.00' in causes["weight"]


def test_a_sensor_that_wraps_is_found_and_its_states_reopen():
    run = mechanic(wrap=5)
    result = audit(run, 400)
    assert result.verdict != "sound" and "observation hides something" in result.cause
    assert [worst.state.wear >= 5 for worst in result.worst] == [True] * 10
    worst = result.worst[0]
    why = espjax.explain(run, worst.observation, worst.preferred, worst.other, state=worst.state)
    assert 'less return than "service"' in why.sentence
    assert why.doubt == pytest.approx(worst.doubt, rel=0.4)


def test_a_bare_policy_is_judged_by_its_choices():
    def policy(observation):  # neglects a press that is nearly worn out
        return (observation[0] >= 2) & (observation[0] < 6)

    result = audit(follower(policy(np.arange(8)[None])), 200)
    assert result.post_hoc and result.verdict != "sound" and math.isnan(result.gvf_mse)
    assert {int(worst.observation[0]) for worst in result.worst} <= {6, 7}
    assert audit(mechanic(), 60, features=PRESS_FEATURES[::-1]).verdict == "sound"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: measure(walker(), at([0]), BOTH), "Action 1 is not legal in state 0"),
        (lambda: measure(walker(), at([1]), BOTH - 1), "Action -1 is not legal"),
        (lambda: measure(walker(), at([1]), [0, 1]), r"give integers \[250, k\]"),
        (lambda: audit(walker(), states=1), "states=1"),
        (lambda: audit(walker(factor=math.nan), 250), "diverged"),
        (lambda: audit([walker()]), "not one run"),
        (lambda: audit(espjax.from_policy(lambda _: 3, CORRIDOR)), "the mask of Corridor forbids"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_acrobot_keeps_its_energy_unless_the_motor_works():
    env = espjax.preset("esp_dqn", "Acrobot-v1").set({"env.dt": 0.02, "env.link_mass_2": 1.5}).env
    start = env.reset(jax.random.key(0), 30)
    start = start._replace(state=jax.tree.map(lambda x: 20 * np.asarray(x), start.state))
    action = np.arange(30) % 3
    moved, step = jax.device_get(env.step(jax.random.key(0), start, action))
    work = (action - 1) * (moved.state.joint_angle2 - start.state.joint_angle2)
    gain = step.features[:, 1] - step.features[:, 2]
    np.testing.assert_allclose(gain[~step.terminated], work[~step.terminated], atol=1e-4)


def test_the_command_keeps_settings_apart_and_reports_divergence(tiny, cli, tmp_path):
    grid = {"agent.learning_rate": [1e-3, 1e-4, 1e30]}
    runs = espjax.sweep(tiny("esp_dqn"), grid, seeds=2, out=tmp_path, progress=False)

    def stored(*options):
        result = cli("audit", tmp_path, "--states", 50, *options)
        assert result.code == 0 and "diverged" in result.text
        return json.loads((tmp_path / "audit.json").read_text(), parse_constant=pytest.fail)

    report = stored()
    assert report["gvf_mse"] is None
    assert [(s["audited"], s["diverged"]) for s in report["settings"]] == [(2, 0), (2, 0), (0, 2)]
    errors = [espjax.audit(run, 50).gvf_mse for run in runs[:2]]
    assert report["settings"][0]["gvf_mse"] == pytest.approx(np.mean(errors))
    again = stored("--seed", 1, "--states", 60)["runs"]
    assert [run.get("states") for run in again] == [50, 60, 50, 60, None, None]
    assert again[0] == report["runs"][0]

    worst, out = again[1]["worst"][2], tmp_path / "why.json"
    opened = cli(*shlex.split(worst["command"])[1:], "--out", out)
    why = json.loads(out.read_text())
    assert f"Audit: {again[1]['verdict']}." in opened.text and len(again[1]["worst"]) == 10
    assert (why["observation"], why["sentence"]) == (worst["observation"], worst["sentence"])
    assert "no audit yet" in cli("explain", tmp_path, "--run", 1, "--features", "generic").text
    assert "no seed 7" in cli("audit", tmp_path, "--seed", 7).text
    assert "no policy at step 3" in cli("audit", tmp_path, "--step", 3).text
