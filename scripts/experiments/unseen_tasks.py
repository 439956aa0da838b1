"""Tasks for which espjax has no preset, for defaults.py. A third of them was never tuned on."""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper

from espjax import presets


class Task(NamedTuple):
    make: Any  # a registered name, a class, or `module:factory`
    best: float | None  # the best return known from elsewhere; a better one of ours replaces it
    features: str = "default"
    reward_scale: float = 1.0
    settings: tuple = ()  # of the environment
    held_out: bool = False

    def env(self):
        """Inside a wrapper, whose name no preset matches."""
        made = self.make if isinstance(self.make, str) else self.make()
        inner = presets.blank("dqn", made).env.set(dict(self.settings))
        return Scaled(inner.gymnax, self.reward_scale), inner.params


class Scaled(GymnaxWrapper):
    def __init__(self, env, scale):
        super().__init__(env)
        self.scale = scale

    def step(self, key, state, action, params=None):
        observation, state, reward, *rest = self._env.step(key, state, action, params)
        return observation, state, self.scale * reward, *rest


@flax.struct.dataclass
class State(environment.EnvState):
    values: jax.Array


class Simple(environment.Environment):
    """A task whose state is its observation. A subclass gives `first` and `move`."""

    default_params = environment.EnvParams(max_steps_in_episode=100)

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, self.first(jax.random.key(0)).shape)

    def reset_env(self, key, params):
        values = self.first(key)
        return values, State(0, values)

    def step_env(self, key, state, action, params):
        values, reward = self.move(key, state.values, action)
        return values, State(state.time + 1, values), reward, False, {}


class Kiln(Simple):
    """Hold a slow kiln at a set point near 450 K, with a heater that is off, low or high."""

    def action_space(self, params=None):
        return spaces.Discrete(3)

    def power(self, action):
        return action / 2

    def first(self, key):
        start, wanted = 450 + jnp.array([20, 10]) * jax.random.uniform(key, (2,), minval=-1)
        return jnp.array([start, start, wanted])

    def move(self, key, values, action):
        wall, air, wanted = values
        wall += 0.05 * (400 + 100 * self.power(action) - wall) + 0.3 * jax.random.normal(key)
        air += 0.2 * (wall - air)
        return jnp.array([wall, air, wanted]), 1e-3 * (1 - jnp.abs(air - wanted) / 5)


class DialKiln(Kiln):
    """The same, with a heater of 0 to 3,000 W."""

    def action_space(self, params=None):
        return spaces.Box(0, 3000, (1,))

    def power(self, action):
        return action[0] / 3000


class Workshop(Simple):
    """Serve one of three queues of orders. Switching costs a step, and waiting costs money."""

    def action_space(self, params=None):
        return spaces.Discrete(3)

    def first(self, key):
        return jnp.append(jax.random.randint(key, (3,), 0, 6), jnp.array([1.0, 0, 0]))

    def move(self, key, values, action):
        queues, chosen = values[:3], jax.nn.one_hot(action, 3)
        served = jnp.minimum(queues, 2 * chosen * values[3:])
        arrived = jax.random.bernoulli(key, jnp.array([0.5, 0.4, 0.3]))
        queues = jnp.minimum(queues - served + arrived, 20)
        reward = served @ jnp.array([2000.0, 3000, 5000]) - queues @ jnp.array([100.0, 200, 400])
        return jnp.append(queues, chosen), reward


class Battery(Simple):
    """Buy electricity when it is cheap and sell it when it is dear, in kWh and cents."""

    def action_space(self, params=None):
        return spaces.Box(-20, 20, (1,))

    def first(self, key):
        return jnp.array([50.0, 30.0, jax.random.randint(key, (), 0, 24)])

    def move(self, key, values, action):
        charge, price, hour = values
        bought, hour = jnp.clip(action[0], -charge, 100 - charge), (hour + 1) % 24
        later = 30 + 12 * jnp.sin(hour * jnp.pi / 12) + 3 * jax.random.normal(key)
        return jnp.array([charge + bought, later, hour]), -price * bought - 0.1 * bought**2


TASKS = {
    "CartPole": Task("CartPole-v1", 500, "generic"),
    "CartPole, own features": Task("CartPole-v1", 500),
    "Acrobot × 0.001": Task("Acrobot-v1", -0.063, reward_scale=0.001),
    "MountainCar": Task("MountainCar-v0", -98, "generic"),
    "Lunar Lander": Task("LunarLander-v3", 281),
    "FourRooms": Task("FourRooms-misc", 1),
    "Catch × 1,000": Task("Catch-bsuite", 1000, reward_scale=1000),
    "Kiln": Task(Kiln, None),
    "Pendulum": Task("Pendulum-v1", -140),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 94),
    "Kiln with a dial": Task(DialKiln, None),
    "Reacher": Task("Reacher-misc", None),
    "Workshop": Task(Workshop, None, held_out=True),
    "FrozenLake": Task("FrozenLake-misc", None, held_out=True),
    "DeepSea": Task("DeepSea-bsuite", 0.99, held_out=True),
    "Cliff × 30": Task(
        "GridWorld-v0", None, reward_scale=30, settings=[("map", "cliff")], held_out=True
    ),
    "navix, random start": Task("navix/Navix-Empty-Random-6x6-v0", 1, held_out=True),
    "Battery": Task(Battery, None, held_out=True),
    "Swimmer × 0.01": Task("Swimmer-misc", None, reward_scale=0.01, held_out=True),
    "brax pendulum": Task("brax/inverted_pendulum", 1000, held_out=True),
}
