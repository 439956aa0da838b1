"""A press that wears out. Its true GVFs are one linear solve, and `mechanic` knows them."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

import espjax
from espjax.agents import Agent
from espjax.envs import Env, features

LEVELS, DISCOUNT = 8, 0.9
WEIGHTS = np.array([1.0, -4.0, -2.0])
FEATURES = features.each(("parts", "breakdowns", "services"), lambda step: step.next_state.amounts)


@flax.struct.dataclass
class State(environment.EnvState):
    wear: jax.Array
    amounts: jax.Array


@flax.struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 12
    wrap: int = LEVELS  # the sensor shows the wear modulo this
    frailty: float = 0.1  # the chance of a breakdown, for each level of wear


class Press(environment.Environment):
    """Running makes two parts unless it breaks down, and may add wear. A service removes it all."""

    default_params = Params()
    action_names = ("run", "service")
    feature_sets = {"press": FEATURES}  # noqa: RUF012

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        wear = jax.random.randint(key, (), 0, LEVELS)
        return jnp.float32(wear % params.wrap)[None], State(jnp.int32(0), wear, jnp.zeros(3))

    def step_env(self, key, state, action, params):
        breaks, wears = jax.random.uniform(key, (2,)) < jnp.array(
            [params.frailty * state.wear, 0.5]
        )
        amounts = jnp.where(action, jnp.array([0.0, 0, 1]), jnp.array([2.0 * ~breaks, breaks, 0]))
        wear = jnp.where(action, 0, jnp.minimum(state.wear + wears, LEVELS - 1))
        state = State(state.time + 1, wear, amounts)
        return jnp.float32(wear % params.wrap)[None], state, amounts @ WEIGHTS, False, {}


PRESS = Env.create(Press()).set({"features": "default"})


def true_gvfs(policy, epsilon=0.0, frailty=0.1):
    """[wear, actions, features], if `policy[wear]` follows, or with chance ε either action."""
    moves, amounts = np.zeros((LEVELS, 2, LEVELS)), np.zeros((LEVELS, 2, 3))
    for wear in range(LEVELS):
        moves[wear, 0, wear] += 0.5
        moves[wear, 0, min(wear + 1, LEVELS - 1)] += 0.5
        moves[wear, 1, 0] = 1
        amounts[wear] = [[2 * (1 - frailty * wear), frailty * wear, 0], [0, 0, 1]]
    chances = (1 - epsilon) * np.eye(2)[np.int32(policy)] + epsilon / 2
    onward = (moves[..., None] * chances).reshape(2 * LEVELS, -1)
    solved = np.linalg.solve(np.eye(2 * LEVELS) - DISCOUNT * onward, amounts.reshape(-1, 3))
    return solved.reshape(amounts.shape)


class Mechanic(Agent):
    """An ESP agent whose state is a table of GVFs and the weights of a linear combiner."""

    explains = True
    gvf_epsilon: float = 0.0

    def gvfs(self, state, observation, action=None):
        gvfs = state[0][observation[..., 0].astype(int)]
        return gvfs if action is None else gvfs[jnp.arange(len(gvfs)), action]

    def q_values(self, state, observation, mask=None):
        return self.gvfs(state, observation) @ state[1]

    def greedy(self, state, observation, mask=None):
        return self.q_values(state, observation).argmax(axis=-1)

    def gvf_discounts(self, spec):
        return jnp.full(3, self.discount)

    def combiner_layers(self, state):
        return [(state[1][:, None], jnp.zeros(1))]


def mechanic(gvf_epsilon=0.0, weights=WEIGHTS, offset=0.0, **params):
    """The best agent by these weights. Its GVFs are true, but for `offset` and a faulty sensor."""
    env, policy = PRESS.set(params), np.zeros(LEVELS)
    for _ in range(LEVELS):
        table = true_gvfs(policy, gvf_epsilon, env.params.frailty)
        policy = (table @ weights).argmax(axis=-1)
    experiment = espjax.Experiment(Mechanic(discount=DISCOUNT, gvf_epsilon=gvf_epsilon), None, env)
    return espjax.Run(0, 0, 0, experiment, (np.float32(table + offset), np.float32(weights)))


def states(wear):
    """The arguments of `espjax.explain` for these levels of wear."""
    wear = np.int32(wear)
    state = State(np.zeros_like(wear), wear, np.zeros((*wear.shape, 3)))
    return {"observation": np.float32(wear)[..., None], "state": state}
