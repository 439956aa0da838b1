"""Branches against plain loops, and ESP on vines against a task that can be solved exactly."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces

import espjax
from espjax import agents, loops
from espjax.envs import Env
from espjax.envs.features import Feature, terminal
from espjax.errors import InputError

LEVELS, DISCOUNT = 6, 0.8


@flax.struct.dataclass
class State(environment.EnvState):
    level: jax.Array
    luck: jax.Array


class Ladder(environment.Environment):
    """Climb by 0, 1 or 2 rungs. Half of the steps then slip by one. The top rung ends it all."""

    default_params = environment.EnvParams(max_steps_in_episode=12)
    feature_sets = {  # noqa: RUF012
        "all": (
            terminal("arrivals"),
            Feature("effort", lambda step: step.action**2),
            Feature("slips", lambda step: step.next_state.luck),
        )
    }

    def action_space(self, params=None):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Discrete(LEVELS)

    def reset_env(self, key, params):
        level = jax.random.randint(key, (), 0, LEVELS - 1)
        return level, State(0, level, jnp.int32(0))

    def step_env(self, key, state, action, params):
        slip = jnp.int32(jax.random.bernoulli(key))
        level = jnp.clip(state.level + action - slip, 0, LEVELS - 1)
        top = level == LEVELS - 1
        return level, State(state.time + 1, level, slip), 10.0 * top - action**2, top, {}


class Steep(Ladder):
    """Only the first rung allows a double step."""

    def legal_actions(self, level):
        return jnp.array([True, True, level == 0])


def true_gvfs(policy):
    """[levels, actions, features], by value iteration in a plain loop."""
    gvfs = np.zeros((LEVELS, 3, 3))
    for _ in range(200):
        later, gvfs = (policy[..., None] * gvfs).sum(axis=1), np.zeros_like(gvfs)
        for level, action, slip in np.ndindex(LEVELS, 3, 2):
            after = np.clip(level + action - slip, 0, LEVELS - 1)
            top = after == LEVELS - 1
            step = np.array([top, action**2, slip]) + DISCOUNT * (not top) * later[after]
            gvfs[level, action] += step / 2
    return gvfs


class Climber(agents.Agent):
    """Always takes one rung, and learns nothing."""

    batches = ("branches",)

    def init(self, key, spec):
        return agents.AgentState.start(spec, jnp.zeros(()), None)

    def greedy(self, state, observation, mask=None):
        return jnp.ones(observation.shape, "int32")

    def act(self, state, key, observation, mask=None):
        return self.greedy(state, observation)

    def update(self, state, batch):
        return state, {}


def stored(env, **settings):
    sizes = {"num_envs": 2, "rollout_length": 3, "branches": 12, "branch_length": 2}
    loop = loops.Branching(**sizes | settings, buffer_size=240, steps=1200)
    agent, env = Climber(discount=DISCOUNT), Env.create(env).set({"features": "all"})

    @jax.jit
    def batch():
        carry = loop.advance(agent, env, 0, loop.init(agent, env, 0), 0, 40)
        return carry.memory.get(np.arange(160), 40)

    return jax.tree.map(np.asarray, batch())


def test_each_branch_is_a_discounted_path_and_all_of_a_state_meet_the_same_luck():
    batch = stored(Ladder())
    assert (batch.branches.action[:, 0] == 1).all()
    assert (np.sort(batch.branches.action) == [0, 1, 2]).all()

    def played(level, action, slips):
        """The reward, its discount, and the last level."""
        total, left = 0.0, 1.0
        for slip in slips:
            level = np.clip(level + action - slip, 0, LEVELS - 1)
            total, left = total + left * (10 * (level == LEVELS - 1) - action**2), left * DISCOUNT
            if level == LEVELS - 1:
                return total, 0, level
            action = 1
        return total, left, level

    def has_one_luck(batch, row):
        own = jax.tree.map(lambda array: array[row], batch.branches)
        found = np.stack([own.reward, own.discount, own.observation], axis=1)
        lucks = [(0, 0), (0, 1), (1, 0), (1, 1), (0,), (1,)]  # A time limit cuts the last two.
        paths = ([played(batch.observation[row], a, luck) for a in own.action] for luck in lucks)
        return any(np.allclose(found, path) for path in paths)

    assert all(has_one_luck(batch, row) for row in range(160))
    apart = stored(Ladder(), paired=False)
    assert np.mean([has_one_luck(apart, row) for row in range(160)]) < 0.7


def test_only_legal_actions_are_sampled():
    batch = stored(Steep(), branch_actions=2, branches=8)
    others = batch.branches.action[:, 1]
    assert set(others[batch.observation == 0]) == {0, 2} and not others[batch.observation > 0].any()
    every = stored(Steep())
    np.testing.assert_array_equal(every.branches.legal.sum(axis=1), 2 + (every.observation == 0))


@pytest.fixture(scope="module")
def experiment():
    changes = {"agent.discount": DISCOUNT, "agent.gvf_discount": DISCOUNT, "agent.hidden": [32]}
    changes |= {"agent.softness": 1.5}  # far enough from greedy to tell the two apart
    changes |= {"loop.branch_length": 4, "loop.rollout_length": 2, "loop.steps": 272 * 2000}
    return espjax.preset("esp_vine", Ladder()).set(
        changes | {"loop.evaluations": 2, "loop.buffer_size": 5000}
    )


def test_the_gvfs_are_those_of_the_softmax_policy_and_every_step_counts(experiment):
    run = espjax.train(experiment, progress=False)[0]
    assert (run.step, run.state.updates) == (2000 * (16 * 2 + 60 * 4), 2000 * 4)
    levels = np.arange(LEVELS)
    policy = np.asarray(experiment.agent.gvf_policy(run.state, levels))
    assert 0.5 < policy[:-1].max(axis=1).mean() < 0.99
    found, true = np.asarray(run.gvfs(levels))[:-1], true_gvfs(policy)[:-1]
    np.testing.assert_allclose(found, true, atol=0.1, rtol=0.06)
    of_greedy = true_gvfs(np.eye(3)[policy.argmax(axis=1)])[:-1]
    assert np.abs(found - true).mean() < np.abs(found - of_greedy).mean() / 2
    np.testing.assert_allclose(run.q_values(levels)[:-1], found @ [10, -1, 0], atol=0.05)

    why = espjax.explain(run, 3, 2, 0, state=State(0, jnp.int32(3), jnp.int32(0)))
    assert "softmax" in why.sentence and set(why.verdicts[:2]) == {"confirmed"}
    assert (np.abs(why.measured_delta - (true[3, 2] - true[3, 0])) < 4 * why.measured_error).all()


def test_the_rewards_never_bend_the_gvfs(experiment):
    agent, spec = experiment.agent.replace(fit_weights=False), experiment.env.spec
    batch, state = stored(Ladder()), agent.init(jax.random.key(0), spec)
    other = batch.replace(branches=batch.branches._replace(reward=batch.branches.reward[::-1]))
    one, two = (jax.jit(agent.update)(state, each)[0].params for each in (batch, other))
    jax.tree.map(np.testing.assert_array_equal, one["predictor"], two["predictor"])
    assert not np.array_equal(*(each["combiner"]["layer_1"]["kernel"] for each in (one, two)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loop.branches": 2}, "too few for the 3 actions"),
        ({"agent.gvf_epsilon": 0.1}, "set agent.softness"),
        ({"loop.preferences": 10}, "cannot learn from preferences"),
    ],
)
def test_what_cannot_work_is_refused(experiment, changes, message):
    with pytest.raises(InputError, match=message):
        espjax.train(experiment.set(changes))
