import functools
import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from agent_calls import KEY, SPEC, flat, init, q_values, random_batch, update

from espjax import FeatureSpec, Spec, Transition, ops
from espjax.agents import DQN, ESPDQN, PPO
from espjax.agents.ppo import Samples


@pytest.mark.parametrize(
    "settings", [{}, {"double_q": True, "huber": 1.0, "dueling": True}, {"action_input": True}]
)
def test_dqn_loss_matches_a_plain_loop(settings):
    agent, batch = DQN(hidden=(8,), discount=0.9, **settings), random_batch(32)
    online, other = init(agent), init(agent, SPEC, 1)
    now, then = (
        np.asarray(q_values(agent, online, o)) for o in (batch.observation, batch.next_observation)
    )
    target = np.asarray(q_values(agent, other, batch.next_observation))
    losses = []
    for i in range(32):
        best = (then if agent.double_q else target)[i].argmax()
        error = (
            batch.reward[i]
            + 0.9 * (not batch.terminated[i]) * target[i, best]
            - now[i, batch.action[i]]
        )
        losses.append(abs(error) - 0.5 if agent.huber and abs(error) > 1 else error**2 / 2)

    weight = np.arange(32.0) % 3
    _, info = update(
        agent, online.replace(target_params=other.params), batch.replace(weight=weight)
    )
    assert info["loss"] == pytest.approx(np.mean(weight * losses), rel=1e-5)


@pytest.mark.parametrize("polyak", [1.0, 0.25])
def test_the_target_moves_once_a_period(polyak):
    agent = DQN(hidden=(8,), target_period=3, polyak=polyak)
    state = init(agent)
    for count in range(1, 8):
        before = flat(state.target_params)
        state, _ = update(agent, state, random_batch(32))
        expected = before + polyak * (count % 3 == 0) * (flat(state.params) - before)
        np.testing.assert_allclose(flat(state.target_params), expected, atol=1e-7)


@pytest.mark.parametrize("optimizer", ["sgd", optax.sgd])
def test_gradients_are_clipped_by_their_global_norm(optimizer):
    def step(limit):
        agent = DQN(hidden=(8,), optimizer=optimizer, learning_rate=1.0, max_grad_norm=limit)
        return flat(update(agent, init(agent), random_batch(32))[0].params) - flat(
            init(agent).params
        )

    free = step(1e9)
    np.testing.assert_allclose(step(0.01), 0.01 * free / np.linalg.norm(free), atol=1e-7)


def test_masks_bind_acting_and_the_target():
    agent, batch = DQN(hidden=(8,), discount=1.0), random_batch(32)
    state, only_second = init(agent), np.tile([False, True], (32, 1))
    assert (jax.jit(agent.act)(state, KEY, batch.observation, only_second) == 1).all()
    target = jax.jit(agent.target)(state, batch.replace(next_mask=only_second))
    second = np.asarray(q_values(agent, state, batch.next_observation))[:, 1]
    np.testing.assert_allclose(target, batch.reward + ~batch.terminated * second, atol=1e-5)


def test_afterstates_are_scored_where_legal():
    def afterstate(observation, action):
        return observation + action

    def legal_actions(observation):
        return np.arange(700) % 3 == (observation[0] > 0)

    agent, seen = DQN(hidden=(8,), layer_norm=False), random_batch(4).observation
    state = init(agent, Spec((3,), 700, legal_actions=legal_actions, afterstate=afterstate))
    first, last = jax.tree.map(np.asarray, state.params["predictor"]["mlp"]).values()
    hidden = np.maximum(
        (seen[:, None] + np.arange(700)[:, None]) @ first["kernel"] + first["bias"], 0
    )
    legal = np.stack([legal_actions(row) for row in seen])
    expected = np.where(legal, (hidden @ last["kernel"] + last["bias"])[..., 0], -np.inf)
    np.testing.assert_allclose(q_values(agent, state, seen), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(3,), (3, 1)])  # images take another way on a CPU
def test_ppo_bootstraps_through_time_limits_from_the_final_observation(shape):
    agent, batch = PPO(hidden=(8,), discount=0.9, trace_decay=0.7), random_batch(16, 2)
    following = np.where(
        batch.done[:-1, :, None], batch.next_observation[:-1], batch.observation[1:]
    )
    batch = batch.replace(next_observation=np.concatenate([following, batch.next_observation[-1:]]))
    seen = {name: getattr(batch, name) for name in ("observation", "next_observation")}
    batch = batch.replace(**{name: array.reshape(16, 2, *shape) for name, array in seen.items()})
    state = init(agent, Spec(shape, 2))
    value, next_value = jax.jit(agent.value)(
        state, np.stack([batch.observation, batch.next_observation])
    )
    errors = np.asarray(batch.reward + 0.9 * ~batch.terminated * next_value - value)
    expected, later = np.zeros((16, 2)), 0
    for time in reversed(range(16)):
        expected[time] = later = errors[time] + 0.63 * ~np.asarray(batch.done)[time] * later
    np.testing.assert_allclose(jax.jit(agent.advantages)(state, batch)[0], expected, atol=1e-5)


@pytest.mark.parametrize("objective", ["clip", "kl"])
def test_ppo_loss_matches_a_plain_loop(objective):
    weights = {"entropy_weight": 0.3, "value_weight": 0.7, "clip": 0.1}
    agent, batch = PPO(hidden=(8,), objective=objective, **weights), random_batch(32)
    state, random = init(agent).replace(kl_penalty=1.5), np.random.default_rng(1)
    old, (advantages, targets) = random.dirichlet([3, 3], 32), random.normal(size=(2, 32))
    new = np.exp(jax.jit(agent.policy)(state, batch.observation).log_probs)
    values, losses = np.asarray(jax.jit(agent.value)(state, batch.observation)), []
    for i, action in enumerate(batch.action):
        ratio, advantage = new[i, action] / old[i, action], advantages[i]
        if objective == "clip":
            gain = min(ratio * advantage, min(max(ratio, 0.9), 1.1) * advantage)
        else:
            gain = ratio * advantage - 1.5 * sum(old[i] * np.log(old[i] / new[i]))
        entropy = -sum(new[i] * np.log(new[i]))
        losses.append(0.7 * (values[i] - targets[i]) ** 2 / 2 - gain - 0.3 * entropy)

    policy = ops.Categorical(np.log(old))
    samples = Samples(batch.observation, None, batch.action, policy, advantages, targets)
    loss, _ = jax.jit(agent.loss)(state.params, state, samples)
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_ppo_step_follows_the_standardised_advantages_and_the_returns():
    """A linear actor and critic, whose first gradients have a closed form."""
    plain = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": None, "entropy_weight": 0}
    agent, batch = PPO(hidden=(), epochs=1, minibatches=1, **plain), random_batch(8, 2)
    state = init(agent)
    advantages = np.ravel(jax.jit(agent.advantages)(state, batch)[0])
    seen = batch.observation.reshape(16, 3)
    chances = np.exp(jax.jit(agent.policy)(state, seen).log_probs)
    credit = (advantages - advantages.mean()) / advantages.std()
    actor = seen.T @ (credit[:, None] * (np.eye(2)[batch.action.ravel()] - chances)) / 16

    moved = jax.tree.map(np.subtract, update(agent, state, batch)[0].params, state.params)
    np.testing.assert_allclose(moved["actor"]["mlp"]["layer_0"]["kernel"], actor, atol=1e-5)
    critic = moved["critic"]["mlp"]["layer_0"]["kernel"][:, 0]
    np.testing.assert_allclose(critic, 0.5 * seen.T @ advantages / 16, atol=1e-5)


def test_every_pass_takes_each_sample_once_in_any_minibatch():
    agent = PPO(hidden=(), optimizer="sgd", learning_rate=1.0, max_grad_norm=None)
    samples = Samples(np.eye(12, dtype=bool), *[None] * 5)
    state = init(agent, Spec((12,), 2))

    def loss(params, _, minibatch):
        rows = minibatch.observation @ params["critic"]["mlp"]["layer_0"]["kernel"]
        return -rows.sum(), {"size": minibatch.observation.sum()}

    learn = functools.partial(agent.descend, loss=loss)
    moved, info = jax.jit(lambda state: agent.passes(state, learn, samples, 5, 3))(state)
    visits = flat(moved.params["critic"]) - flat(state.params["critic"])
    assert visits[1:].round(3).tolist() == [5] * 12
    assert info["size"] == 4

    def first_holds_sample_five(params, state, minibatch):
        first = state.optimizer_state[0].count % 3 == 0
        return 0.0, {"holds": first * minibatch.observation[:, 5].sum() * 3.0}

    def chance(key):
        start = agent.init(key, Spec((12,), 2))
        learn = functools.partial(agent.descend, loss=first_holds_sample_five)
        return agent.passes(start, learn, samples, 1, 3)[1]["holds"]

    agent = agent.replace(optimizer="adam")
    chances = jax.jit(lambda keys: jax.lax.map(chance, keys))(jax.random.split(KEY, 2000))
    assert chances.mean() == pytest.approx(1 / 3, abs=0.04)


@pytest.mark.parametrize(
    "agent",
    [DQN(), ESPDQN(), ESPDQN(fit_weights=True, standardize=True, center_gvfs=True), PPO()],
    ids=["dqn", "esp", "esp with weights", "ppo"],
)
def test_agents_learn_to_pass_up_a_small_reward_for_a_later_one(agent):
    """In state 0, action 0 pays 1 and ends. Action 1 leads to state 1, where action 0 pays 3."""
    changes = {"target_period": 10, "gvf_discount": 0.9, "epochs": 1, "minibatches": 1}
    changes = {name: value for name, value in changes.items() if hasattr(agent, name)}
    agent = agent.replace(hidden=(16,), discount=0.9, learning_rate=0.02, **changes)
    spec, states = Spec((2,), 2, features=(FeatureSpec("pay"),)), jax.numpy.eye(2)

    def one(state, key):
        place = np.arange(32) % 2
        action = agent.act(state, key, states[place])
        reward, goes_on = (1.0 + 2 * place) * (action == 0), (place == 0) & (action == 1)
        step = states[place], action, reward, states[0 * place + 1], ~goes_on, goes_on
        batch = Transition(*step, reward[:, None])
        batch = jax.tree.map(lambda x: x[None], batch) if isinstance(agent, PPO) else batch
        return agent.update(state, batch)[0], None

    state = jax.lax.scan(one, init(agent, spec), jax.random.split(KEY, 400))[0]
    assert agent.greedy(state, states).tolist() == [1, 0]
    if isinstance(agent, PPO):
        np.testing.assert_allclose(agent.value(state, states), [2.7, 3], atol=0.15)
    else:
        np.testing.assert_allclose(q_values(agent, state, states), [[1, 2.7], [3, 0]], atol=0.15)


def test_the_learning_rate_anneals_to_zero():
    agent, batch = PPO(hidden=(8,), optimizer="sgd", epochs=1, minibatches=1), random_batch(8, 2)
    start = agent.plan(init(agent), updates=4)
    steps = [
        flat(update(agent, start.replace(updates=np.int32(done)), batch)[0].params)
        - flat(start.params)
        for done in (0, 2, 4)
    ]
    np.testing.assert_allclose(
        np.linalg.norm(steps, axis=1) / np.linalg.norm(steps[0]), [1, 0.5, 0], atol=0.01
    )


def test_the_example_loop_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "scripts/examples/own_loop.py"))
    early, late = example["episode_lengths"]
    assert late.mean() > 2 * early.mean()
