"""Policy gradients and critics against the exact answers of a small MDP."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from espjax import Spec, Transition, agents, loops, ops
from espjax.agents.neural import flatten
from espjax.envs import Env

LIMIT, ROLLOUT, ROLLOUTS = 6, 16, 20_000
# Every return is positive, which is where a baseline matters.
GRID = {"map": "S . G\n. T .", "step_reward": 1, "slip": 0.2, "max_steps_in_episode": LIMIT}
CELLS = np.float32([[row, column] for row in (-1, 1) for column in (-1, 0, 1)])
STANDABLE = np.array([0, 1, 3, 5])
LINEAR = {"hidden": (), "discount": 0.9, "value_weight": 0.0}


@pytest.fixture(scope="module")
def env():
    return Env.create("GridWorld-v0").set(GRID)


@pytest.fixture(scope="module")
def played(env):
    """An agent's state, rollouts of its policy, and the exact gradient of its return."""
    agent, loop = agents.Reinforce(**LINEAR), loops.Episodic(rollout_length=ROLLOUT)
    model = env.gymnax.model(env.params)

    def expected_return(actor, state):
        policy = jax.nn.softmax(agent.distribution({"actor": actor}, state, CELLS, None).logits)
        values = jnp.zeros(len(CELLS))
        for _ in range(LIMIT):
            values = jnp.sum(policy * ops.action_values(model, values, agent.discount), axis=1)
        return values @ model.initial

    @jax.jit
    def play(key):
        state = agent.init(key, env.spec)
        collect = functools.partial(loop.collect, env, functools.partial(agent.act, state))
        batches = jax.vmap(collect)(jax.random.split(key, ROLLOUTS))
        exact = jax.grad(expected_return)(state.params["actor"], state)
        return state, batches, ravel_pytree(exact)[0]

    return play(jax.random.key(0))


def estimates(played, **settings):
    """Each rollout's estimate of the gradient, per episode of an average rollout."""
    state, batches, _ = played
    agent = agents.Reinforce(**LINEAR, discount_credit=True, **settings)
    critic = jax.tree.map(lambda x: np.full(x.shape, 3.0 * (x.ndim == 1)), state.params["critic"])
    state = state.replace(mean_return=3.0, params=state.params | {"critic": critic})

    def gradient(batch):
        gradients, _ = jax.grad(agent.loss, has_aux=True)(state.params, state, batch)
        return ravel_pytree(gradients["actor"])[0]

    episodes = np.sum(batches.weight * batches.done) / ROLLOUTS
    return -np.asarray(jax.jit(jax.vmap(gradient))(batches)) * ROLLOUT / float(episodes)


def test_every_estimator_has_the_exact_gradient_as_its_mean_and_each_tip_lowers_variance(played):
    exact, variances = np.asarray(played[2]), []
    for returns, baseline in [
        ("episode", "none"),
        ("to_go", "none"),
        ("to_go", "mean"),
        ("to_go", "critic"),
    ]:
        samples = estimates(played, returns=returns, baseline=baseline)
        error = samples.std(axis=0) / np.sqrt(ROLLOUTS)
        assert np.all(np.abs(samples.mean(axis=0) - exact) < 4 * error)
        assert np.linalg.norm(error) < 0.1 * np.linalg.norm(exact)  # the test can tell
        variances.append(samples.var(axis=0).sum())
    assert variances[0] > variances[1] > 2 * max(variances[2:])


def test_the_counted_episodes_are_whole_and_of_typical_length(played):
    done, weight = (np.asarray(x)[..., 0] for x in (played[1].done, played[1].weight))
    last = weight.sum(axis=1).astype(int) - 1
    assert done[np.arange(ROLLOUTS), last].all()
    first_lengths = done.argmax(axis=1) + 1  # these were not selected at all
    assert weight.sum() / (weight * done).sum() == pytest.approx(first_lengths.mean(), abs=0.04)


def test_episode_returns_and_ages():
    rewards, done = np.float32([1, 2, 4, 8, 16]), np.array([0, 1, 0, 0, 1], bool)
    assert jax.jit(ops.episode_returns)(rewards, 0.5, done).tolist() == [2, 2, 12, 12, 12]
    assert jax.jit(ops.episode_ages)(done).tolist() == [0, 1, 0, 1, 2]


@pytest.mark.parametrize(
    ("estimate", "target", "action_input"),
    [("v", "td", False), ("q", "td", True), ("q", "monte_carlo", False)],
)
def test_critics_learn_the_values_of_a_fixed_policy(env, estimate, target, action_input):
    chances = np.float32([0.1, 0.5, 0.3, 0.1])
    agent = agents.Critic(
        fixed_policy=lambda cells: ops.Categorical(jnp.tile(np.log(chances), (len(cells), 1))),
        **{"estimate": estimate, "target": target, "action_input": action_input},
        **{"discount": 0.7, "hidden": (24,), "learning_rate": 0.05, "final_rate_fraction": 0.0},
    )
    env = env.set({"random_start": 1, "max_steps_in_episode": 20})
    loop = loops.Episodic(steps=192_000, num_envs=4, rollout_length=80)

    @jax.jit
    def learned():
        state = loop.advance(agent, env, 0, loop.init(agent, env, 0), 0, loop.iterations).agent
        if estimate == "v":
            return agent.value(state, CELLS), None
        q = jax.vmap(lambda action: agent.action_value(state, CELLS, jnp.full(6, action)), 0, 1)
        return agent.value(state, CELLS), q(jnp.arange(4))

    values, q = jax.device_get(learned())
    exact = ops.policy_evaluation(env.gymnax.model(env.params), np.tile(chances, (6, 1)), 0.7)
    np.testing.assert_allclose(values[STANDABLE], exact.values[STANDABLE], atol=0.08)
    if q is not None:
        np.testing.assert_allclose(q[STANDABLE], exact.q_values[STANDABLE], atol=0.15)


DISCRETE, CONTINUOUS = Spec((2,), 3), Spec((2,), action_low=(-2.0,), action_high=(2.0,))


@functools.partial(jax.jit, static_argnames=("spec", "updates"))
def bandit(agent, spec, updates, seed=0):
    """Train where action 1 is best. Gives the last greedy actions, the infos and the true KLs."""
    observation = jax.random.normal(jax.random.key(1), (16, 8, 2))
    ends = jnp.ones((16, 8), bool)

    def update(state, key):
        action = agent.act(state, key, observation)
        reward = -jnp.square(spec.clip(action).reshape(16, 8) - 1.0)
        batch = Transition(observation, action, reward, observation, ends, ~ends)
        new, info = agent.update(state, batch)
        kl = agent.policy(state, observation).kl(agent.policy(new, observation)).mean()
        return new, (info, kl)

    start = agent.plan(agent.init(jax.random.key(seed), spec), updates)
    keys = jax.random.split(jax.random.key(seed + 2), updates)
    state, (infos, kls) = jax.lax.scan(update, start, keys)
    return agent.greedy(state, flatten(observation)), infos, kls


@pytest.mark.parametrize("spec", [DISCRETE, CONTINUOUS])
@pytest.mark.parametrize("max_kl", [0.005, 0.5])
def test_every_trpo_step_respects_its_bound(spec, max_kl):
    agent = agents.TRPO(hidden=(4,), max_kl=max_kl, damping=1e-3, epochs=1, minibatches=1)
    train = jax.vmap(functools.partial(bandit, agent, spec, 40))
    actions, infos, kls = jax.device_get(train(jnp.arange(15)))

    assert kls.max() <= max_kl * (1 + 1e-4)
    assert np.median(kls.max(axis=1)) > max_kl / 2
    assert np.median(infos["step_fraction"].min(axis=1)) < 1  # the line search had work to do
    assert np.all(infos["gain"][infos["step_fraction"] > 0] > 0)
    # Steps of 0.5 commit one seed in ten to a wrong action, and rounding decides which.
    assert np.median(np.abs(actions - 1).reshape(15, -1).mean(axis=1)) < 0.2


@pytest.mark.parametrize(
    ("agent", "spec"),
    [
        (agents.Reinforce(), CONTINUOUS),
        (agents.ActorCritic(), DISCRETE),
        (agents.ActorCritic(estimate="q", actor_pace=0.02), CONTINUOUS),
    ],
)
def test_gradient_agents_find_the_best_action(agent, spec):
    agent = agent.replace(hidden=(32,), learning_rate=0.01, final_rate_fraction=0.0)
    assert np.abs(np.asarray(bandit(agent, spec, 3000)[0]) - 1).mean() < 0.25


def test_the_natural_step_solves_a_quadratic_problem():
    fisher, gradient = np.float32([[4, 1, 0], [1, 3, 1], [0, 1, 2]]), np.float32([1, -2, 3])

    @jax.jit
    def step(gradient):
        parts = (lambda x: gradient @ x), (lambda x: x @ fisher @ x / 2)
        return ops.natural_step(*parts, jnp.zeros(3), 0.1, 0.0, 3)

    direction = np.linalg.solve(fisher, gradient)
    expected = direction * np.sqrt(0.2 / (direction @ fisher @ direction))
    np.testing.assert_allclose(step(gradient), expected, rtol=1e-4)
    assert step(0 * gradient).tolist() == [0, 0, 0]


@pytest.mark.parametrize(("target_kl", "factor"), [(1e-9, 2.0), (100.0, 0.5)])
def test_the_kl_penalty_rises_above_its_target_and_falls_below_it(target_kl, factor):
    agent = agents.PPO(hidden=(4,), objective="kl", target_kl=target_kl, learning_rate=0.05)
    _, infos, _ = bandit(agent.replace(epochs=2, minibatches=1), CONTINUOUS, 4)
    assert infos["kl_penalty"].tolist() == [factor**update for update in (1, 2, 3, 4)]


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_importance_sampling_of_a_shifted_normal(shift):
    samples = np.random.default_rng(0).standard_normal(400_000, np.float32)
    log_ratios = shift * samples - np.float32(shift**2 / 2)
    estimate = jax.jit(ops.importance_estimate, static_argnums=2)

    assert estimate(samples, log_ratios, False) == pytest.approx(shift, abs=0.03)
    assert estimate(samples, log_ratios + 500, True) == pytest.approx(shift, abs=0.03)
    size = jax.jit(ops.effective_sample_size)(log_ratios)
    assert size == pytest.approx(len(samples) * np.exp(-(shift**2)), rel=0.05)
