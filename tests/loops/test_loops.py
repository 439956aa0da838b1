"""What a loop promises to any agent: its carry, standard keys, the right batches, true means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from envs_for_tests import Treadmill

import espjax
from espjax import agents, loops, rollout
from espjax.agents.base import AgentState
from espjax.envs import Env
from espjax.errors import InputError
from espjax.ops.precise import Sum

LIMIT, KEY = 5, espjax._jax.keys.stream_key(0, espjax._jax.keys.Stream.TRAIN)


class Paid(Treadmill):
    """The reward is the action."""

    def step_env(self, key, state, action, params):
        observation, state, _, done, info = super().step_env(key, state, action, params)
        return observation, state, jnp.float32(action), done, info


class Counter(agents.Agent):
    """It sees nothing, and takes action 1 at the third step of an episode."""

    def init(self, key, spec):
        return AgentState.start(spec, {"rate": jnp.float32(jax.random.poisson(key, 3))}, None)

    def initial_carry(self, state):
        return {"time": 1}

    def step(self, state, key, carry, observation, mask=None):
        if key is not None:
            jax.random.poisson(key, 3)  # which refuses any key but a standard one
        return {"time": carry["time"] + 1}, jnp.int32(carry["time"] == 3)

    def update(self, state, batch):
        wrong = (batch.carry["time"] == 3) != batch.action
        info = {"wrong": wrong.mean(), "latest": jnp.float32(batch.carry["time"].max())}
        return state.replace(updates=state.updates + 1), info


@pytest.fixture(scope="module")
def env():
    return Env.create(Paid()).set({"max_steps_in_episode": LIMIT})


@pytest.mark.parametrize(
    "loop",
    [
        loops.OffPolicy(steps=200, warmup_steps=20, batch_size=256, buffer_size=256),
        loops.OnPolicy(steps=280, rollout_length=7),  # so that episodes span rollouts
        loops.Episodic(steps=60, rollout_length=12),
    ],
    ids=lambda loop: type(loop).__name__,
)
def test_a_recurrent_carry_runs_through_each_episode_and_starts_afresh(env, loop):
    experiment = espjax.Experiment(Counter(), loop.replace(evaluations=1), env)
    row = espjax.train(experiment, progress=False).curves.iloc[-1]
    assert (row["eval_return"], row["train_return"]) == (1, 1)
    assert (row["wrong"], row["latest"]) == (0, LIMIT)


def test_an_overruled_policy_goes_on_remembering(env):
    def opposite(key, observations, proposed):
        return 1 - proposed + 0 * jax.random.poisson(key, 3)

    policy = rollout.overruled(rollout.acting(Counter(), None), opposite)
    play = jax.jit(lambda: rollout.unroll(env, policy, KEY, rollout.start(env, policy, KEY, 1), 10))
    assert play()[1].action[:, 0].tolist() == [1, 1, 0, 1, 1] * 2


@pytest.mark.parametrize(("horizon", "steps"), [(0, 0), (3, 3), (11, 11), (100, 21)])
def test_sums_stop_at_the_horizon_or_at_the_end_of_the_episode(env, horizon, steps):
    env = env.set({"max_steps_in_episode": 21})
    one = lambda key, observations: 1 + 0 * jax.random.poisson(key, 3, (1,))  # noqa: E731
    signal = lambda step: (step.reward[:, None], 0.9)  # noqa: E731
    total = rollout.accumulate(env, one, KEY, rollout.start(env, one, KEY, 1), signal, horizon)
    np.testing.assert_allclose(total, [[(1 - 0.9**steps) / (1 - 0.9)]], rtol=1e-5)


@pytest.mark.parametrize(
    ("agent", "loop", "advice"),
    [
        (agents.DQN(), loops.OnPolicy(), "DQN .* OnPolicy gives rollouts; use loops.OffPolicy"),
        (agents.PPO(), loops.OffPolicy(), "PPO .* OffPolicy gives steps; use loops.OnPolicy"),
        (agents.Reinforce(), loops.OnPolicy(), "Reinforce .* use loops.Episodic"),
    ],
)
def test_an_agent_in_the_wrong_loop_is_refused_by_name(env, agent, loop, advice):
    with pytest.raises(InputError, match=advice):
        espjax.Experiment(agent, loop, env).checked()


def test_a_loss_that_reports_no_td_error_still_sets_priorities(tiny):
    class Silent(agents.DQN):
        def loss(self, *arguments):
            return super().loss(*arguments)[0], {}

    experiment = tiny().set({"loop.replay": "prioritized", "loop.batch_size": 256})
    agent, loop, env = Silent(learning_rate=0, discount=0), experiment.loop, experiment.env

    @jax.jit
    def train():
        carry = loop.advance(agent, env, 0, loop.init(agent, env, 0), 0, 20, loops.Pace())
        steps = carry.memory.buffer.get(np.arange(40), 20)
        return (
            carry.memory.priorities.levels[0],
            steps,
            agent.q_values(carry.agent, steps.observation),
        )

    priorities, steps, q = jax.device_get(train())
    errors = steps.reward - q[np.arange(40), steps.action]
    np.testing.assert_allclose(priorities.ravel()[:40], np.abs(errors) ** 0.6, rtol=1e-3)


def test_means_stay_right_after_more_updates_than_a_float_can_count(env):
    agent, loop = Counter(), loops.OnPolicy(num_envs=1, rollout_length=LIMIT)

    @jax.jit
    def report(carry):
        carry = loop.advance(agent, env, 0, carry, 0, 2**17, loops.Pace())
        return loop.evaluate(agent, env, 0, carry, 0)[1]

    # As after 2^24 updates that reported 1, and as many episodes of one step.
    carry, many = jax.jit(loop.init)(agent, env, 0), Sum.of(jnp.float32(2**24))
    tally = carry.tally.replace(finished=Sum.of(jnp.full((1, 3), 2.0**24)))
    found = report(carry.replace(totals=dict.fromkeys(carry.totals, many), tally=tally))
    expected = (2**24 + LIMIT * 2**17) / (2**24 + 2**17)
    np.testing.assert_allclose([found["latest"], found["episode_length"]], expected, rtol=1e-6)


def test_episodes_that_outlast_every_rollout_are_refused():
    changes = {"agent.hidden": [4], "loop.rollout_length": 4, "loop.steps": 40}
    experiment = espjax.preset("reinforce", Treadmill(), changes=changes)
    with pytest.raises(InputError, match=r"No episode has ended within loop\.rollout_length=4"):
        espjax.train(experiment, progress=False)
    fitting = espjax.train(experiment.set({"env.max_steps_in_episode": 2}), progress=False)
    assert fitting.final["episode_length"].item() == 2
