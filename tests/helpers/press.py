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

    def observation_space(self, params):
        return spaces.Box(0, LEVELS - 1, (1,))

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


def model(frailty=0.1):
    """The chance of each next wear [wear, actions, wear], and the mean features of a step."""
    moves, amounts = np.zeros((LEVELS, 2, LEVELS)), np.zeros((LEVELS, 2, 3))
    for wear in range(LEVELS):
        moves[wear, 0, wear] += 0.5
        moves[wear, 0, min(wear + 1, LEVELS - 1)] += 0.5
        moves[wear, 1, 0] = 1
        amounts[wear] = [[2 * (1 - frailty * wear), frailty * wear, 0], [0, 0, 1]]
    return moves, amounts


def true_gvfs(policy, epsilon=0.0, frailty=0.1):
    """[wear, actions, features], if a service follows with chance `policy[wear]`, but for ε."""
    (moves, amounts), services = model(frailty), np.float64(policy)
    chances = (1 - epsilon) * np.stack([1 - services, services], axis=1) + epsilon / 2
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
        return jnp.full(len(spec.features), self.discount)

    def combiner_layers(self, state):
        return [(state[1][:, None], jnp.zeros(1))]


class SoftMechanic(Mechanic):
    """Its GVFs describe a policy that services with the chances in its state."""

    def gvf_policy(self, state, observation, mask=None):
        services = state[2][observation[..., 0].astype(int)]
        return jnp.stack([1 - services, services], axis=-1)


class Follower(Agent):
    """Its state is the action for each value of the observation's first entry."""

    def greedy(self, state, observation, mask=None):
        return state[observation[..., 0].astype(int)]


def follower(policy, env=PRESS):
    """A run without beliefs. All policies for one task share its compiled programs."""
    experiment = espjax.Experiment(Follower(discount=DISCOUNT), None, env)
    return espjax.Run(0, 0, 0, experiment, jnp.array(policy, jnp.int32))


def mechanic(gvf_epsilon=0.0, weights=WEIGHTS, offset=0.0, soft=None, **params):
    """The best agent by these weights. Its GVFs are true, but for `offset` and a faulty sensor."""
    env, policy = PRESS.set(params), np.zeros(LEVELS)
    if soft is not None:
        state = tuple(map(np.float32, (true_gvfs(soft), weights, soft)))
        return espjax.Run(
            0, 0, 0, espjax.Experiment(SoftMechanic(discount=DISCOUNT), None, env), state
        )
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
