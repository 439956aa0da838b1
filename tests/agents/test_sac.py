"""Soft actor-critic, against plain loops and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from agent_calls import KEY, flat, init, random_batch, update

import espjax
from espjax import Spec, Transition, ops
from espjax.agents import SAC
from espjax.errors import InputError

SPEC = Spec((3,), action_low=(0.0, -1.0), action_high=(4.0, 1.0))


def test_a_squashed_gaussian_has_the_density_of_its_samples():
    policy = ops.Squashed(ops.Gaussian(np.full(1, 0.3), np.full(1, -0.5)), (1.0,), (5.0,))
    grid = np.linspace(1, 5, 2001)
    density = np.exp(jax.jit(policy.log_prob)(grid[:, None]))
    samples = np.asarray(jax.jit(jax.vmap(policy.sample))(jax.random.split(KEY, 20_000)))
    assert scipy.integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    assert scipy.integrate.trapezoid(grid * density, grid) == pytest.approx(
        samples.mean(), abs=0.02
    )


def test_an_entropy_above_that_of_a_uniform_action_is_no_target():
    with pytest.raises(InputError, match="target_entropy"):
        espjax.preset("sac", "Pendulum-v1").set({"agent.target_entropy": np.log(2)})


def linear(params, name, *inputs):
    layer = params[name]["mlp"]["layer_0"]
    return np.concatenate(inputs) @ layer["kernel"] + layer["bias"]


def test_sac_losses_match_a_plain_loop_and_each_moves_only_its_own_parameters():
    agent = SAC(hidden=(), discount=0.9, initial_temperature=0.3, target_entropy=-0.5)
    actions = np.random.default_rng(1).uniform(SPEC.action_low, SPEC.action_high, (16, 2))
    batch = random_batch(16).replace(action=actions)
    state = init(agent, SPEC).replace(target_params=init(agent, SPEC, 1).target_params)
    params, targets = jax.device_get((state.params, state.target_params))
    keys = [jax.random.fold_in(ops.fast_key(state.key), n) for n in (0, 1)]
    noise = np.stack([jax.random.normal(key, (16, 2)) for key in keys])

    def soft_value(critics, seen, noise):
        mean, log_std = linear(params, "actor", seen).reshape(2, 2)
        action = np.tanh(mean + np.exp(log_std) * noise)
        density = np.exp(-(noise**2) / 2 - log_std) / np.sqrt(2 * np.pi) / (1 - action**2)
        q = min(linear(critics, name, seen, action)[0] for name in targets)
        return q - 0.3 * np.log(density).sum(), -np.log(density).sum()

    errors, values = [], []
    for i, seen in enumerate(batch.observation):
        following = soft_value(targets, batch.next_observation[i], noise[0, i])[0]
        target = batch.reward[i] + 0.9 * (not batch.terminated[i]) * following
        unit = (actions[i] - [2, 0]) / [2, 1]
        errors.append([target - linear(params, name, seen, unit)[0] for name in targets])
        values.append(soft_value(params, seen, noise[1, i]))
    value, entropy = np.mean(values, axis=0)

    gradients, info = jax.jit(jax.grad(agent.loss, has_aux=True))(state.params, state, batch)
    assert info["loss"] == pytest.approx(np.mean(np.square(errors)) / 2, rel=1e-3)
    assert info["actor_loss"] == pytest.approx(-value, rel=1e-3)
    assert gradients["log_temperature"] == pytest.approx(entropy + 2 * 0.5, rel=1e-3)
    biases = [gradients[name]["mlp"]["layer_0"]["bias"][0] for name in targets]
    np.testing.assert_allclose(biases, -np.mean(errors, axis=0) / 2, rtol=1e-3)

    after = update(agent, state, batch)[0]
    online = flat({name: after.params[name] for name in targets})
    expected = 0.995 * flat(targets) + 0.005 * online
    np.testing.assert_allclose(flat(after.target_params), expected, atol=1e-6)


def test_sac_finds_the_best_action_and_holds_its_entropy_at_the_target():
    agent = SAC(hidden=(32,), learning_rate=0.02, final_rate_fraction=0.0, initial_temperature=0.1)
    seen, ended = jnp.ones((64, 3)), jnp.ones(64, bool)

    def one(state, key):
        action = agent.act(state, key, seen)
        reward = -jnp.sum(((action - jnp.array([3.0, -0.2])) / jnp.array([2, 1])) ** 2, axis=1)
        state, info = agent.update(state, Transition(seen, action, reward, seen, ended, ~ended))
        return state, info["entropy"]

    start = agent.plan(init(agent, SPEC), 1500)
    state, entropies = jax.lax.scan(one, start, jax.random.split(KEY, 1500))
    np.testing.assert_allclose(jax.jit(agent.greedy)(state, seen[0]), [3, -0.2], atol=0.15)
    assert entropies[-100:].mean() == pytest.approx(-2, abs=0.2)
    assert not agent.diverged(state)


def test_actions_of_the_wrong_kind_are_refused_by_name():
    with pytest.raises(InputError, match=r"SAC needs continuous actions.*use dqn"):
        espjax.preset("sac", "CartPole-v1")
    with pytest.raises(InputError, match="finite range"):
        SAC().init(KEY, Spec((3,), action_low=(-np.inf,), action_high=(np.inf,)))
    with pytest.raises(InputError, match="sac"):
        espjax.preset("pqn", "Pendulum-v1")
