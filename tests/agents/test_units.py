"""With the default settings, the units of a task change nothing."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces

import espjax
from espjax.envs.features import Feature, terminal

# Powers of two round nothing. Each row has the units of two observations, the reward and a feature.
UNITS = 2.0 ** np.array([[0, 0, 0, 0], [-10, -10, -10, -10], [10, 10, 10, 10], [10, -7, -10, 9]])
SMALL = {
    "agent.hidden": [8],
    "agent.minibatches": 2,
    "loop.num_envs": 4,
    "loop.rollout_length": 8,
    "loop.steps_per_update": 4,
    "loop.batch_size": 16,
    "loop.buffer_size": 256,
    "loop.branches": 6,
    "loop.branch_length": 4,
    "loop.steps": 1600,
}


@flax.struct.dataclass
class State(environment.EnvState):
    values: jax.Array  # position and speed


@flax.struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 20
    units: jax.Array = flax.struct.field(default_factory=lambda: np.ones(4, "f"))


class Puck(environment.Environment):
    """Keep a puck on a table. The features leave the cost of speed out."""

    default_params = Params()
    feature_sets = {  # noqa: RUF012
        "puck": (
            Feature("distance", lambda s: abs(s.next_state.values[0]) * s.params.units[3]),
            terminal("falls"),
        )
    }

    def __init__(self, discrete):
        self.discrete = discrete

    def action_space(self, params=None):
        return spaces.Discrete(3) if self.discrete else spaces.Box(0, 2, (1,))

    def observation_space(self, params):
        return spaces.Box(-np.inf, np.inf, (2,))

    def reset_env(self, key, params):
        values = jax.random.uniform(key, (2,), minval=-0.5, maxval=0.5)
        return values * params.units[:2], State(0, values)

    def step_env(self, key, state, action, params):
        speed = state.values[1] + 0.2 * (jnp.sum(action) - 1) + 0.05 * jax.random.normal(key)
        values = jnp.stack([state.values[0] + 0.3 * speed, speed])
        falls = abs(values[0]) > 1
        reward = (-abs(values[0]) - speed**2 - 5 * falls) * params.units[2]
        return values * params.units[:2], State(state.time + 1, values), reward, falls, {}


@pytest.mark.parametrize(
    "algorithm", ["dqn", "esp_dqn", "pqn", "esp_pqn", "esp_vine", "ppo", "sac"]
)
def test_an_agent_takes_the_same_actions_in_any_units(algorithm):
    experiment = espjax.preset(algorithm, Puck(discrete=algorithm != "sac"))
    experiment = experiment.set({k: v for k, v in SMALL.items() if k in experiment.settings})
    agent, loop = experiment.agent, experiment.loop
    seen = np.float32(np.random.default_rng(0).uniform(-1, 1, (200, 2)))

    @jax.jit
    def trained(units):
        env = experiment.env.replace(params=experiment.env.params.replace(units=units))
        carry = loop.advance(agent, env, 0, loop.init(agent, env, 0), 0, loop.iterations)
        played = carry.tally.finished.value[:, 0] / units[2]
        return agent.greedy(carry.agent, seen * units[:2]), played

    (actions, returns), *others = map(trained, np.float32(UNITS))
    assert len(np.unique(actions)) > 1
    for other_actions, other_returns in others:
        np.testing.assert_array_equal(other_actions, actions)
        np.testing.assert_array_equal(other_returns, returns)
