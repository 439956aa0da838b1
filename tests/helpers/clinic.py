"""A clinic without chance, whose default features leave out a cost. GVFs come from a plain loop."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces
from press import Mechanic

import espjax
from espjax.envs import Env, features
from espjax.envs.features import Feature

WAIT, TREAT, DISCHARGE = range(3)
FATAL, DISCOUNT = 6, 0.9
WEIGHTS = np.array([10, -6, -10, -0.3, -0.1, 0])
FEATURES = (
    features.terminal("recovery", lambda state: state.outcome == 1),
    features.terminal("relapse", lambda state: state.outcome == 2),
    features.terminal("death", lambda state: state.outcome == 3),
    features.indicator("fever", lambda state: state.illness >= 3),
    Feature("days", lambda step: step.action != DISCHARGE),
    Feature("doses", lambda step: step.action == TREAT),
)
CURE = np.array([DISCHARGE] + [TREAT] * FATAL)  # the best action at each level of illness


@flax.struct.dataclass
class State(environment.EnvState):
    illness: jax.Array
    doses: jax.Array
    outcome: jax.Array


@flax.struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 20
    death_cost: float = 10.0
    dose_cost: float = 0.2  # paid at discharge, and not among the features


class Clinic(environment.Environment):
    """Waiting worsens an illness, and a dose eases it. Whoever leaves while ill has a relapse."""

    default_params = Params()
    action_names = ("wait", "treat", "discharge")
    observation_names = ("illness", "doses so far")

    def action_space(self, params=None):
        return spaces.Discrete(3)

    def reset_env(self, key, params):
        illness = jax.random.randint(key, (), 1, FATAL)
        return jnp.float32(jnp.array([illness, 0])), State(0, illness, jnp.int32(0), jnp.int32(0))

    def step_env(self, key, state, action, params):
        leaves, dose = action == DISCHARGE, action == TREAT
        illness = jnp.maximum(state.illness + (action == WAIT) - dose, 0)
        outcome = jnp.where(leaves, 1 + (illness > 0), 3 * (illness == FATAL))
        reward = jnp.array([0, 10, -6, -params.death_cost])[outcome] - 0.3 * (illness >= 3)
        reward -= jnp.where(leaves, params.dose_cost * state.doses, 0.1)
        state = State(state.time + 1, illness, state.doses + dose, outcome)
        return jnp.float32(jnp.array([illness, state.doses])), state, reward, outcome > 0, {}


CLINIC = Env.create(Clinic()).set({"features": FEATURES})


def steps(policy, illness, action):
    """The features of each step to the end of the episode: [steps, features]."""
    rows = []
    while len(rows) < 100:
        leaves = action == DISCHARGE
        illness = max(illness + (action == WAIT) - (action == TREAT), 0)
        ends = [leaves and not illness, leaves and illness > 0, not leaves and illness >= FATAL]
        rows.append([*ends, illness >= 3, not leaves, action == TREAT])
        if any(ends):
            break
        action = policy[illness]
    return np.array(rows, float)


def doctor(policy=CURE, weights=WEIGHTS, env=CLINIC, **params):
    """An ESP agent with the true GVFs of a policy. It follows that policy if it is the best."""
    rows = [[steps(policy, illness, action) for action in range(3)] for illness in range(FATAL + 1)]
    table = [[DISCOUNT ** np.arange(len(each)) @ each for each in row] for row in rows]
    experiment = espjax.Experiment(Mechanic(discount=DISCOUNT), None, env.set(params))
    return espjax.Run(0, 0, 0, experiment, (np.float32(table), np.float32(weights)))


def patient(illness):
    """The arguments of `espjax.explain` for a new patient."""
    return {"observation": np.float32([illness, 0]), "state": State(0, illness, 0, 0)}
