"""PQN and ESP-PQN, against plain loops and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_calls import KEY, init, q_values, random_batch, update

import espjax
from espjax import FeatureSpec, Spec, Transition
from espjax.agents import ESPPQN, PQN, Explainable, HasTarget
from espjax.errors import InputError
from espjax.networks import Network

TIME, ENVS = 6, 4
ONE_STILL_STEP = {"hidden": (8,), "epochs": 1, "minibatches": 1, "learning_rate": 0.0}


@pytest.mark.parametrize("rows", [1, 40])
def test_layer_norm_standardises_each_hidden_layer_and_each_pixel(rows):
    network, random = Network(2, (5,), channels=(4,), layer_norm=True), np.random.default_rng(0)
    images = random.normal(size=(rows, 3, 3, 2))
    shapes = jax.eval_shape(network.init, KEY, images)
    variables = jax.tree.map(lambda like: random.normal(size=like.shape), shapes)
    params, x = variables["params"], images.reshape(rows, -1)
    for layer in params["convolution_0"], params["mlp"]["layer_0"]:
        x = x @ layer["kernel"] + layer["bias"]
        x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
        x = np.maximum(x * layer["scale"] + layer["offset"], 0)
    expected = x @ params["mlp"]["layer_1"]["kernel"] + params["mlp"]["layer_1"]["bias"]
    np.testing.assert_allclose(jax.jit(network.apply)(variables, images), expected, atol=1e-3)


def test_pqn_loss_matches_a_plain_loop():
    agent, batch = PQN(discount=0.9, trace_decay=0.7, **ONE_STILL_STEP), random_batch(TIME, ENVS)
    state = init(agent)
    now = np.asarray(q_values(agent, state, batch.observation))
    then = np.asarray(q_values(agent, state, batch.next_observation)).max(axis=-1)
    errors = []
    for env in range(ENVS):
        later = None
        for time in reversed(range(TIME)):
            at = time, env
            cut = later is None or batch.truncated[at]
            following = then[at] if cut else 0.3 * then[at] + 0.7 * later
            later = batch.reward[at] + 0.9 * (not batch.terminated[at]) * following
            errors.append(later - now[at][batch.action[at]])

    after, info = update(agent, state, batch)
    assert info["loss"] == pytest.approx(np.mean(np.square(errors)) / 2, rel=1e-5)
    assert (after.updates, after.target_params) == (1, None)
    assert not isinstance(agent, HasTarget)


def test_esp_pqn_losses_match_a_plain_loop():
    """It plays with ε = 0.6, and its values are those of ε = 0.2."""
    epsilons = {"epsilon_start": 0.6, "gvf_epsilon": 0.2}
    agent = ESPPQN(discount=0.9, gvf_discount=0.8, trace_decay=0.7, **epsilons, **ONE_STILL_STEP)
    batch = random_batch(TIME, ENVS)
    batch = batch.replace(features=batch.observation[..., :2])
    state = init(agent, Spec((3,), 2, features=(FeatureSpec("a"), FeatureSpec("b", discount=0.5))))
    seen = np.stack([batch.observation, batch.next_observation])
    q = np.asarray(q_values(agent, state, seen))
    now, then = np.concatenate([q[..., None], jax.jit(agent.gvfs)(state, seen)], axis=-1)
    discounts, errors = np.array([0.9, 0.8, 0.5]), []
    for env in range(ENVS):
        correction = 0
        for time in reversed(range(TIME)):
            at = time, env
            best = then[at][:, 0].argmax()
            following = 0.9 * then[at][best] + 0.1 * then[at][1 - best]
            following = following + (not batch.truncated[at]) * correction
            signal = np.append(batch.reward[at], batch.features[at])
            total = signal + discounts * (not batch.terminated[at]) * following
            errors.append(total - now[at][batch.action[at]])
            greedy = batch.action[at] == now[at][:, 0].argmax()
            correction = 0.7 * (1 if greedy else 0.1 / 0.3) * errors[-1]

    info, losses = update(agent, state, batch)[1], np.square(errors) / 2
    assert info["loss"] == pytest.approx(losses[:, 0].mean(), rel=1e-4)
    assert info["gvf_loss"] == pytest.approx(losses[:, 1:].mean(), rel=1e-4)


def learned_on_two_states(agent, features=()):
    """In state 0, action 0 pays 1 and ends. Action 1 leads to state 1, where action 0 pays 3."""
    agent = agent.replace(hidden=(16,), discount=0.9, learning_rate=0.02, final_rate_fraction=0.0)
    agent = agent.replace(epochs=1, minibatches=2, trace_decay=0.9, epsilon_end=0.8)
    states = jnp.eye(2)

    def one(state, key):
        def play(place, key):
            action = agent.act(state, key, states[place])
            paid, goes_on = (1.0 + 2 * place) * (action == 0), (place == 0) & (action == 1)
            step = states[place], action, paid, states[0 * place + 1], ~goes_on, goes_on & False
            return goes_on.astype(int), Transition(*step, jnp.stack([paid / 2, place * 1.0], -1))

        batch = jax.lax.scan(play, jnp.zeros(32, int), jax.random.split(key, 4))[1]
        return agent.update(state, batch)[0], None

    start = agent.plan(init(agent, Spec((2,), 2, features=features)), 400)
    return agent, jax.lax.scan(one, start, jax.random.split(KEY, 400))[0], states


def test_pqn_learns_the_values_of_its_mixture_of_policies():
    agent, state, states = learned_on_two_states(PQN())
    # It plays the best action 0.6 of the time. A fifth of the visits to state 0 end a rollout.
    mixed = 0.9 * (1 - 0.544 / (1 + 0.4 + 0.76 + 0.544))
    later = 0.9 * 3 * (mixed * 0.6 + 1 - mixed)
    np.testing.assert_allclose(q_values(agent, state, states), [[1, later], [3, 0]], atol=0.1)
    assert not agent.diverged(state)
    assert state.bounds.low <= 0 < 3 <= state.bounds.high < 100


def test_esp_pqn_learns_the_gvfs_of_its_stated_policy_however_it_explores():
    agent = ESPPQN(gvf_discount=0.9, gvf_epsilon=0.2, fit_weights=True, standardize=True)
    features = FeatureSpec("half the pay", sign=1), FeatureSpec("visits", weight=0.0)
    agent, state, states = learned_on_two_states(agent, features)
    pay = np.array([[1, 0.9 * 0.9 * 3], [3, 0]])
    expected = np.stack([pay / 2, [[0, 0.9], [1, 1]]], axis=-1)
    assert isinstance(agent, Explainable)
    np.testing.assert_allclose(jax.jit(agent.gvfs)(state, states), expected, atol=0.05)
    np.testing.assert_allclose(q_values(agent, state, states), pay, atol=0.1)


def test_minibatches_must_divide_the_rollout():
    with pytest.raises(InputError, match=r"agent\.minibatches=7 does not divide"):
        espjax.preset("pqn", "CartPole-v1").set({"agent.minibatches": 7})
