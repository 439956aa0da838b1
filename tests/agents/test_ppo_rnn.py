"""PPO with a GRU, against a plain loop, and on a task that needs it."""

import jax
import numpy as np
import pytest
from agent_calls import KEY, init, random_batch, update
from scipy.special import expit, softmax

import espjax
from espjax.agents import RecurrentPPO
from espjax.errors import InputError

TIME, ENVS, SIZE = 6, 4, 5


def test_the_loss_matches_a_plain_loop_through_resets_and_time_limits():
    layers = {"hidden": (), "head_hidden": (), "memory_size": SIZE}
    steps = {"epochs": 1, "minibatches": 2, "learning_rate": 0.0}
    agent = RecurrentPPO(discount=0.9, trace_decay=0.7, **layers, **steps)
    state, batch, random = init(agent), random_batch(TIME, ENVS), np.random.default_rng(1)
    old, new = (jax.tree.map(lambda x: random.normal(size=x.shape) / 2, state.params) for _ in "ab")
    first = random.normal(size=(ENVS, SIZE))

    def linear(params, name, inputs):
        layer = params[name]["mlp"]["layer_0"]
        return inputs @ layer["kernel"] + layer["bias"]

    def remember(params, memory, seen):
        given = linear(params, "encoder", seen).reshape(3, SIZE)
        own = (memory @ params["gru"]["kernel"] + params["gru"]["bias"]).reshape(3, SIZE)
        reset, keep = expit(given[:2] + own[:2])
        return keep * memory + (1 - keep) * np.tanh(given[2] + reset * own[2])

    def replay(params):
        carries, chances = np.zeros((TIME, ENVS, SIZE)), np.zeros((TIME, ENVS, 2))
        values = np.zeros((2, TIME, ENVS))
        for env, memory in enumerate(first):
            for at in ((time, env) for time in range(TIME)):
                carries[at], memory = memory, remember(params, memory, batch.observation[at])
                following = remember(params, memory, batch.next_observation[at])
                values[:, *at] = linear(params, "critic", np.stack([memory, following]))[:, 0]
                chances[at] = softmax(linear(params, "actor", memory))
                memory = memory * (not batch.done[at])
        return carries, chances, *values

    carries, played, values, following = replay(old)
    errors = batch.reward + 0.9 * ~batch.terminated * following - values
    advantages, later = np.zeros((TIME, ENVS)), 0
    for time in reversed(range(TIME)):
        advantages[time] = later = errors[time] + 0.63 * ~np.asarray(batch.done)[time] * later
    credit = (advantages - advantages.mean()) / advantages.std()
    _, chances, predicted, _ = replay(new)
    ratio = np.take_along_axis(chances / played, batch.action[..., None], -1)[..., 0]
    gain = np.minimum(ratio * credit, ratio.clip(0.8, 1.2) * credit)
    entropy = -(chances * np.log(chances)).sum(axis=-1)
    expected = 0.25 * (predicted - advantages - values) ** 2 - gain - 0.01 * entropy

    state, batch = state.replace(params=old), batch.replace(carry=carries)
    loss = jax.jit(lambda: agent.loss(new, state, agent.sequences(state, batch)[0])[0])()
    assert loss == pytest.approx(expected.mean(), rel=1e-4)
    info = update(agent, state, batch)[1]
    assert info["kl"] == pytest.approx(0, abs=1e-6)
    assert info["value_loss"] == pytest.approx(np.mean(advantages**2) / 2, rel=1e-4)


@pytest.fixture(scope="module")
def run():
    small = {"agent.hidden": [], "agent.head_hidden": [], "agent.memory_size": 8}
    small |= {"agent.learning_rate": 0.02, "agent.normalize_observations": True}
    experiment = espjax.preset("ppo_rnn", "MemoryChain-bsuite", changes=small)
    runs = espjax.train(experiment.set({"loop.evaluations": 1}), steps=20_000, progress=False)
    assert runs.final["eval_return"].item() == 1
    return runs[0]


def test_a_run_carries_its_memory_from_the_cue_to_the_answer(run):
    episodes = np.zeros((6, 2, 3))  # gymnax shows the first observation twice
    episodes[..., 0] = np.array([1, 1, 0.8, 0.6, 0.4, 0.2])[:, None]
    episodes[:2, :, 2] = -1, 1
    both = one = None
    for observations in episodes:
        actions, both = run.act_and_remember(observations, both)
        action, one = run.act_and_remember(observations[1], one)
    assert (actions.tolist(), action) == ([0, 1], 1)
    np.testing.assert_allclose(one, both[1], atol=1e-5)


def test_no_method_answers_without_the_memory(run):
    agent, seen = run.experiment.agent, np.zeros(3)
    with pytest.raises(InputError, match="act_and_remember"):
        run.act(seen)
    for method in agent.greedy, agent.policy, agent.value:
        with pytest.raises(InputError, match=r"agent\.step"):
            method(run.state, seen)
    with pytest.raises(InputError, match=r"agent\.step"):
        agent.act(run.state, KEY, seen)


def test_minibatches_must_hold_whole_sequences():
    with pytest.raises(InputError, match=r"does not divide loop\.num_envs=6"):
        espjax.preset("ppo_rnn", "CartPole-v1").set({"loop.num_envs": 6})


def test_the_listing_says_which_tasks_need_memory(cli):
    (row,) = (line for line in cli("list").text.splitlines() if "MetaMaze" in line)
    assert "ppo_rnn" in row
    assert "needs memory" in cli("list", "ppo", "MemoryChain-bsuite").text
