"""Small environments whose right answers are known in closed form."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

from espjax import rollout
from espjax._jax import keys

KEY = keys.stream_key(0, keys.Stream.INIT)


def play(env, length, action=0):
    """The transitions [length] of one environment that always takes this action."""

    def steps(env):
        policy = lambda *_: np.array([action])  # noqa: E731
        return rollout.unroll(env, policy, KEY, env.reset(KEY, 1), length)[1]

    return jax.tree.map(lambda x: np.asarray(x)[:, 0], jax.jit(steps)(env))


@flax.struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    pay: float = 1.0
    fatal_time: int = 1000


class Treadmill(environment.Environment):
    """One state, a constant reward and a time limit. It terminates only at `fatal_time`."""

    default_params = Params()
    num_actions = 2

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))

    def get_obs(self, state):
        return jnp.ones(1)

    def reset_env(self, key, params):
        state = environment.EnvState(time=0)
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return self.get_obs(state), state, params.pay, state.time == params.fatal_time, {}


class Clock(Treadmill):
    """The same, observing its time."""

    def get_obs(self, state):
        return jnp.array([state.time], jnp.float32)


class OldClock(Clock):
    """Written for gymnax 0.0.9, whose flag and `is_terminal` include the time limit."""

    def is_terminal(self, state, params):
        return (state.time == params.fatal_time) | (state.time >= params.max_steps_in_episode)

    def step_env(self, key, state, action, params):
        observation, state, reward, _, _ = super().step_env(key, state, action, params)
        info = {"discount": self.discount(state, params)}
        return observation, state, reward, self.is_terminal(state, params), info
