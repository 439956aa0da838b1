"""ESP-DQN against the paper's pseudo-code and its special cases."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.optimize

import espjax
from espjax import FeatureSpec, Spec, Transition, ops, presets
from espjax.agents import DQN, ESPDQN, DQNFull, ESPTable
from espjax.envs import features as toolkit
from espjax.errors import InputError

SPEC = Spec((3,), 2, features=(FeatureSpec("a"), FeatureSpec("b", discount=0.5)))
SMALL = {"hidden": (8,), "optimizer": "sgd", "learning_rate": 0.05, "target_period": 2}
SMALL["layer_norm"] = False
PLAIN = ESPDQN(**SMALL, combiner_hidden=(4,), combiner_optimizer="sgd", gvf_discount=0.8)
FAITHFUL = PLAIN.replace(standardize=True, baseline_hidden=(4,), target_epsilon=0.5)
KEY = jax.random.key(0)

init = jax.jit(lambda agent, spec: agent.init(KEY, spec), static_argnums=1)
update = jax.jit(lambda agent, state, batch: agent.update(state, batch))
gvfs_of = jax.jit(lambda agent, state, observation: agent.gvfs(state, observation))


@jax.jit
def fit(agent, state, batch):
    return jax.lax.fori_loop(0, 4000, lambda _, state: agent.update(state, batch)[0], state)


def transitions(seed, size=6):
    random = np.random.default_rng(seed)

    def normal(*shape):
        return np.float32(random.normal(size=(size, *shape)))

    ends = np.arange(size) % 3
    step = normal(3), np.int32(random.integers(2, size=size)), normal(), normal(3)
    return Transition(*step, ends == 0, ends == 1, normal(2), np.float32(random.random((size, 2))))


def self_loops(features):
    """Three states, in which both actions stay and give `features` [states, actions, features]."""
    observation, never = np.eye(3, dtype="f").repeat(2, axis=0), np.zeros(6, bool)
    step = observation, np.int32([0, 1] * 3), np.zeros(6, "f"), observation, never, never
    return Transition(*step, np.float32(features).reshape(6, -1))


def weights(layers):
    return [[np.float64(layers[name][p]) for p in ("kernel", "bias")] for name in sorted(layers)]


def networks(params):
    return weights(params["predictor"]["mlp"]), weights(params["combiner"])


def forward(network, inputs):
    (first, first_bias), (second, second_bias) = network
    return np.maximum(inputs @ first + first_bias, 0) @ second + second_bias


def gradient(network, inputs, slope):
    """Backpropagation by hand, from the loss's slope at the outputs."""
    (first, first_bias), (second, _) = network
    hidden = np.maximum(inputs @ first + first_bias, 0)
    inner = (second @ slope) * (hidden > 0)
    return [[np.outer(inputs, inner), inner], [np.outer(hidden, slope), slope]]


def algorithm_one(online, target, batch):
    """One step of SGD on the mean of half the squared errors."""
    moved, size = online, len(batch.action)
    for i in range(size):
        next_gvfs = forward(target[0], batch.next_observation[i]).reshape(2, 2)
        next_q = forward(target[1], next_gvfs)[:, 0]
        best, goes_on = next_q.argmax(), not batch.terminated[i]
        discounts = goes_on * np.array([0.8, 0.5]) * batch.feature_discounts[i]
        gvfs = forward(online[0], batch.observation[i]).reshape(2, 2)[batch.action[i]]
        gvf_slope = np.zeros((2, 2))
        gvf_slope[batch.action[i]] = (gvfs - batch.features[i] - discounts * next_gvfs[best]) / 2
        q_slope = forward(online[1], gvfs) - batch.reward[i] - goes_on * 0.99 * next_q[best]
        slopes = (
            gradient(online[0], batch.observation[i], gvf_slope.ravel()),
            gradient(online[1], gvfs, q_slope),
        )
        moved = jax.tree.map(lambda value, slope: value - 0.05 * slope / size, moved, slopes)
    return moved


def assert_close(one, two, **tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerance), one, two)


def test_updates_follow_algorithm_one():
    state = init(PLAIN, SPEC)
    online = target = networks(state.params)
    for count in range(1, 6):
        state, _ = update(PLAIN, state, transitions(count))
        online = algorithm_one(online, target, transitions(count))
        target = online if count % 2 == 0 else target
        assert_close(networks(state.params), online, atol=1e-6)
        assert_close(networks(state.target_params), target, atol=1e-6)


def test_with_the_reward_alone_and_the_identity_it_is_dqn():
    spec = Spec((3,), 2, features=(FeatureSpec("reward"),))
    esp, dqn = (kind(hidden=(8,), target_period=2) for kind in (ESPDQN, DQN))
    esp = esp.replace(combiner="identity")
    ours = init(esp, spec)
    shared = {"predictor": ours.params["predictor"]}
    theirs = init(dqn, spec).replace(params=shared, target_params=shared)
    for seed in range(5):
        batch = transitions(seed)
        batch = batch.replace(features=batch.reward[:, None], feature_discounts=None)
        (ours, info), (theirs, expected) = update(esp, ours, batch), update(dqn, theirs, batch)
        assert_close(info["td_error"], expected["td_error"], atol=1e-6)
        assert_close(ours.params["predictor"], theirs.params["predictor"], atol=1e-6)


@pytest.mark.parametrize("discount", [0.0, 0.8])
def test_gvfs_converge_to_geometric_sums_whatever_their_units(discount):
    features = np.array([[1.0, 2.0], [-1.0, 0.0], [0.5, -2.0]])[:, None].repeat(2, 1) * [100, 0.01]
    agent = FAITHFUL.replace(gvf_discount=discount, learning_rate=0.2, combiner_learning_rate=None)
    state = fit(agent, init(agent, SPEC), self_loops(features))
    ratios = np.asarray(gvfs_of(agent, state, np.eye(3, dtype="f"))) * [1 - discount, 0.5]
    assert_close(ratios / [100, 0.01], features / [100, 0.01], atol=0.02)


def test_with_no_discount_the_gvfs_of_every_head_are_the_features():
    heads = [{}, {"head": "sigmoid"}, *[{"head": "softmax", "group": "end"}] * 2]
    spec = Spec((3,), 2, features=tuple(FeatureSpec(str(i), **h) for i, h in enumerate(heads)))
    agent = ESPDQN(hidden=(16,), combiner="linear", gvf_discount=0.0, learning_rate=3e-3)
    features = np.random.default_rng(0).uniform(0.1, 0.9, (3, 2, 4)) * [-3, 1, 1, 1]
    features[..., 3] = 1 - features[..., 2]
    state = fit(agent, init(agent, spec), self_loops(features))
    assert_close(gvfs_of(agent, state, np.eye(3, dtype="f")), features, atol=0.02)
    far = np.asarray(gvfs_of(agent, state, np.float32(np.eye(3) * -100)))
    assert ((far[..., 1:] >= 0) & (far[..., 1:] <= 1)).all()
    assert far[..., 2:].sum(axis=-1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("agent", "moves"),
    [(PLAIN, False), (FAITHFUL, False), (DQNFull(**SMALL, combiner_hidden=(4,)), True)],
)
def test_rewards_move_the_gvf_network_only_in_dqn_full(agent, moves):
    state, batch = init(agent, SPEC), transitions(0)
    one, two = (
        networks(update(agent, state, batch.replace(reward=reward))[0].params)
        for reward in (batch.reward, -9 * np.abs(batch.reward))
    )
    same = [
        jax.tree.all(jax.tree.map(np.array_equal, *pair)) for pair in zip(one, two, strict=True)
    ]
    assert same == [not moves, False]


def test_combiner_layers_turn_gvfs_into_q_in_their_own_units():
    batch = transitions(0)
    state, _ = update(FAITHFUL, init(FAITHFUL, SPEC), batch.replace(features=batch.features * 50))
    q = jax.jit(ESPDQN.q_values)(FAITHFUL, state, batch.observation)
    layers = jax.device_get(jax.jit(ESPDQN.combiner_layers)(FAITHFUL, state))
    gvfs = np.asarray(gvfs_of(FAITHFUL, state, batch.observation))
    assert_close(forward(layers, gvfs)[..., 0], q, atol=1e-5)


@pytest.mark.parametrize("baseline", [(), (4,)])
def test_the_q_target_mixes_in_legal_random_actions(baseline):
    agent = PLAIN.replace(target_epsilon=0.4, baseline_hidden=baseline)
    batch = transitions(0).replace(next_mask=np.arange(12).reshape(6, 2) % 5 > 0)
    state = init(agent, SPEC)
    gvf_network, combiner = networks(state.params)
    expected = []
    for observation, mask in zip(batch.next_observation, batch.next_mask, strict=True):
        q = forward(combiner, forward(gvf_network, observation).reshape(2, 2))[mask, 0]
        if baseline:
            q += forward(weights(state.params["baseline"]["mlp"]), observation) - q.mean()
        expected.append(0.6 * q.max() + 0.4 * q.mean())
    target = jax.jit(ESPDQN.target)(agent, state, batch)
    assert_close(target, batch.reward + 0.99 * ~batch.terminated * expected, atol=1e-6)


def test_the_loss_with_a_baseline_weights_and_huber_matches_a_plain_loop():
    agent = PLAIN.replace(baseline_hidden=(4,), level_weight=0.3, huber=1.0)
    spec = Spec((3,), 2, features=(FeatureSpec("a", weight=2.0), FeatureSpec("b", discount=0.5)))
    state, batch = init(agent, spec), transitions(0).replace(weight=np.float32([1, 2, 3, 0, 1, 2]))
    gvf_network, combiner = networks(state.params)
    baseline, total = weights(state.params["baseline"]["mlp"]), 0.0

    def predicted(observation):
        gvfs = forward(gvf_network, observation).reshape(2, 2)
        q = 2 * gvfs[:, 0] + forward(combiner, gvfs * [0, 1])[:, 0]
        return gvfs, q, forward(baseline, observation)[0]

    def huber(error):
        return np.where(abs(error) > 1, abs(error) - 0.5, error**2 / 2)

    for i, action in enumerate(batch.action):
        gvfs, q, value = predicted(batch.observation[i])
        next_gvfs, next_q, next_value = predicted(batch.next_observation[i])
        goes_on = not batch.terminated[i]
        discounts = goes_on * np.array([0.8, 0.5]) * batch.feature_discounts[i]
        errors = batch.features[i] + discounts * next_gvfs[next_q.argmax()] - gvfs[action]
        target = batch.reward[i] + goes_on * 0.99 * (next_value + next_q.max() - next_q.mean())
        error = target - (value + q[action] - q.mean()) - 2 * errors[0]
        loss = huber(errors).mean() + huber(error) + 0.3 * huber(q.mean() - value)
        total += batch.weight[i] * loss / 6
    assert jax.jit(agent.loss)(state.params, state, batch)[0] == pytest.approx(total, rel=1e-5)


def test_missing_features_are_refused():
    with pytest.raises(InputError, match="needs features"):
        init(PLAIN, Spec((3,), 2))
    with pytest.raises(InputError, match="this batch lacks"):
        update(PLAIN, init(PLAIN, SPEC), transitions(0).replace(features=None))


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"])
def test_presets_look_ahead_and_the_papers_is_algorithm_one(env):
    assert espjax.preset("esp_dqn", env).agent.gvf_discount >= 0.9
    paper = espjax.preset("esp_dqn", env, variant="paper").agent
    assert not any([paper.standardize, paper.baseline_hidden, paper.dueling, paper.double_q])
    assert presets.tuned_settings("dqn_full", env) == presets.tuned_settings("esp_dqn", env)


def slopes(agent, state, gvfs):
    """The combiner's gradient at each row, by finite differences of a plain forward pass."""
    *hidden, last = jax.tree.map(np.float64, jax.jit(ESPDQN.combiner_layers)(agent, state))

    def q(inputs):
        for kernel, bias in hidden:
            inputs = np.maximum(inputs @ kernel + bias, 0)
        return (inputs @ last[0] + last[1])[..., 0]

    return (q(gvfs[:, None] + 1e-4 * np.eye(gvfs.shape[1])) - q(gvfs)[:, None]) / 1e-4, q(gvfs)


def paid_by(weights, size=256, constant=0.0):
    """Steps whose reward is linear in their features, the first two of which are correlated."""
    batch = transitions(0, size)
    features = np.float32(np.random.default_rng(1).exponential(size=(size, len(weights))))
    features[:, 1] += 3 - features[:, 0]
    reward = features @ np.float32(weights) + constant * (1 - 0.9 * ~batch.terminated)
    return batch.replace(features=features, reward=reward, feature_discounts=None)


FITTING = PLAIN.replace(fit_weights=True, standardize=True, discount=0.9, gvf_discount=0.9)
FAR = np.random.default_rng(2).normal(size=(200, 3)) * 20


def spec_of(*options):
    return Spec((3,), 2, features=tuple(FeatureSpec(str(i), **o) for i, o in enumerate(options)))


def test_weights_come_from_single_steps_and_leave_the_combiner_nothing():
    agent, batch = FITTING.replace(combiner_hidden=(4, 4)), paid_by([3, -1, -0.3], constant=7)
    state = fit(agent, init(agent, spec_of({}, {}, {})), batch)
    theta, q = slopes(agent, state, FAR)
    assert_close(theta, np.tile([3, -1, -0.3], (200, 1)), rtol=2e-3)
    assert_close(q, FAR @ [3, -1, -0.3] + 7, atol=0.05)
    gvfs = np.asarray(gvfs_of(agent, state, batch.observation)).reshape(-1, 3)
    own = jax.jit(ESPDQN.q_values)(agent, state, batch.observation)
    assert_close(slopes(agent, state, gvfs)[1], np.ravel(own), atol=1e-3)


def test_features_that_add_up_to_a_constant_keep_their_whole_weights():
    batch = transitions(0, 256)
    features = np.eye(3, dtype="f")[np.arange(256) % 7 % 3]
    batch = batch.replace(features=features, reward=features @ np.float32([1, -4, -2]))
    batch = batch.replace(terminated=batch.terminated & False, feature_discounts=None)
    state = fit(FITTING, init(FITTING, spec_of({}, {}, {})), batch)
    assert_close(slopes(FITTING, state, FAR)[0], np.tile([1, -4, -2], (200, 1)), rtol=2e-3)


def test_a_feature_with_another_discount_gets_no_weight_from_single_steps():
    state = fit(FITTING, init(FITTING, spec_of({}, {}, {"discount": 0.5})), paid_by([3, -1, 2]))
    assert state.params["statistics"].regression.weights[2] == 0


@pytest.mark.parametrize(
    "agent",
    [PLAIN.replace(combiner_hidden=(6, 6)), PLAIN.replace(combiner="linear"), FITTING],
    ids=["relu", "linear", "fitted"],
)
def test_declared_weights_and_signs_hold_against_what_the_rewards_say(agent):
    agent = agent.replace(learning_rate=1e-3)
    spec = spec_of({"sign": -1}, {"weight": 2.5}, {"sign": 1})
    state = fit(agent, init(agent, spec), paid_by([3, -1, 4]))
    theta, _ = slopes(agent, state, FAR)
    assert theta[:, 0].max() <= 1e-6 and theta[:, 2].min() >= -1e-6
    assert np.abs(theta[:, [0, 2]]).max() > 0.1  # A combiner that ignored both would pass too.
    assert theta[:, 1] == pytest.approx(2.5, abs=1e-4)
    seen = transitions(0).observation
    gvfs = np.asarray(gvfs_of(agent, state, seen)).reshape(-1, 3)
    own = jax.jit(ESPDQN.q_values)(agent, state, seen)
    assert_close(slopes(agent, state, gvfs)[1], np.ravel(own), atol=1e-3)


def test_a_table_honours_declared_weights_and_signs_too():
    spec = dataclasses.replace(
        spec_of({"sign": -1}, {"weight": 2.5}, {}),
        num_states=2,
        state_index=lambda o: 1 * (o[0] > 0),
    )
    agent = ESPTable(gvf_discount=0.5, discount=0.5)
    state = fit(agent, init(agent, spec), paid_by([3, -1, 4]))
    layers = jax.tree.map(np.float64, agent.combiner_layers(state))
    theta = (
        forward(layers, FAR[:, None] + 1e-4 * np.eye(3)) - forward(layers, FAR[:, None])
    ) / 1e-4
    assert theta[:, 0].max() <= 1e-4 and theta[:, 1] == pytest.approx(2.5, abs=1e-3)


def test_the_regression_finds_least_squares_within_its_ranges():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(500, 4)) @ random.normal(size=(4, 4)) * [1, 100, 0.01, 1] + 1
    targets = inputs @ [1, 0.02, -50, 3] + random.normal(size=500)
    low, high = np.float32([-np.inf, -np.inf, 0, -np.inf]), np.full(4, np.inf)
    start = ops.Regression.start(np.zeros(4, "f"))
    found = jax.lax.fori_loop(0, 3000, lambda _, r: r.add(inputs, targets, low, high), start)
    exact = scipy.optimize.lsq_linear(inputs, targets, (low, high))
    assert_close(found.weights, exact.x, rtol=1e-2, atol=1e-4)
    assert found.squared_error == pytest.approx(np.mean(exact.fun**2), rel=1e-2)


def test_gvfs_of_a_soft_policy_mix_in_the_legal_actions():
    agent = PLAIN.replace(gvf_epsilon=0.4)
    batch = transitions(0).replace(next_mask=np.arange(12).reshape(6, 2) % 5 > 0)
    state = init(agent, SPEC)
    gvf_network, combiner = networks(state.params)
    expected = []
    for observation, mask in zip(batch.next_observation, batch.next_mask, strict=True):
        gvfs = forward(gvf_network, observation).reshape(2, 2)[mask]
        expected.append(0.6 * gvfs[forward(combiner, gvfs).argmax()] + 0.4 * gvfs.mean(axis=0))
    discounts = ~batch.terminated[:, None] * batch.feature_discounts * [0.8, 0.5]
    target = jax.jit(ESPDQN.gvf_target)(agent, state, batch)
    assert_close(target, batch.features + discounts * expected, atol=1e-6)


def test_centred_gvfs_start_at_the_level_of_a_continuing_task():
    agent = FAITHFUL.replace(center_gvfs=True, learning_rate=0.0, gvf_discount=0.99)
    features = np.array([50.0, -2.0]) + 1e-3 * np.arange(12).reshape(3, 2, 2)
    state = fit(agent, init(agent, SPEC), self_loops(features))
    level = features.mean(axis=(0, 1)) / [0.01, 0.5]
    assert_close(gvfs_of(agent, state, np.ones(3, "f")), np.tile(level, (2, 1)), rtol=2e-3)


def test_the_gvf_of_an_ending_is_a_chance_and_that_of_a_count_is_never_negative():
    batch = transitions(0, 64).replace(feature_discounts=None)
    features = np.stack([batch.terminated, batch.action, -batch.action, batch.reward], axis=1)
    agent = FAITHFUL.replace(optimizer="adam")
    state = init(agent, spec_of({}, {}, {}, {}))
    for _ in range(20):
        state, _ = update(agent, state, batch.replace(features=np.float32(features)))
    far = np.float32(np.random.default_rng(0).normal(size=(2000, 3)) * 10)
    gvfs = np.asarray(gvfs_of(agent, state, far)).reshape(-1, 4)
    assert (gvfs[:, 0].min(), gvfs[:, 0].max()) == (0, 1)
    assert gvfs[:, 1].min() == 0 == gvfs[:, 2].max() and gvfs[:, 1].max() > 1
    assert gvfs[:, 3].min() < 0 < gvfs[:, 3].max()


@pytest.mark.parametrize("options", [{"sign": 2}, {"weight": np.nan}, {"weight": 1, "sign": -1}])
def test_a_features_worth_is_checked(options):
    with pytest.raises(InputError, match="Feature 'pay' has"):
        espjax.preset("esp_dqn", "CartPole-v1", features=[toolkit.reward("pay", **options)])
