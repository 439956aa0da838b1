"""Small tasks with faults that can be switched on, and hand-made policies for them."""

import flax.struct
import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces
from gymnax.environments.classic_control import CartPole

from espjax.envs import features
from espjax.envs.features import Feature

HOLD, TURBINE, SPILL = range(3)


@flax.struct.dataclass
class DamState(environment.EnvState):
    level: jax.Array
    rain: jax.Array
    price: jax.Array
    sales: jax.Array  # in the last step


@flax.struct.dataclass
class DamParams(environment.EnvParams):
    max_steps_in_episode: int = 80
    flood_cost: float = 20.0
    highest_reading: float = 2.0  # of the level's gauge
    swapped: bool = False  # the turbine and the spillway


SALES = Feature("sales", lambda step: step.next_state.sales, sign=1)
SPILLS = Feature("spills", lambda step: step.action == SPILL)
FLOODS = features.terminal("floods", sign=-1)
LOW_WATER = features.indicator("days of low water", lambda state: state.level < 0.2)


class Dam(environment.Environment):
    """Sell power when it is dear, and keep the reservoir from running low or over the top."""

    default_params = DamParams()
    action_names = ("hold", "run the turbine", "spill")
    observation_names = ("level", "rain", "price")
    feature_sets = {"dam": (SALES, SPILLS, FLOODS, LOW_WATER)}  # noqa: RUF012

    def action_space(self, params=None):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Box(0, 2, (3,))

    def get_obs(self, state, params, key=None):
        level = jnp.minimum(state.level, params.highest_reading)
        return jnp.stack([level, state.rain, state.price])

    def reset_env(self, key, params):
        level, rain, price = jax.random.uniform(key, (3,), minval=0.2, maxval=0.8)
        state = DamState(0, level, rain, price, jnp.zeros(()))
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        action = jnp.where(params.swapped & (action != HOLD), TURBINE + SPILL - action, action)
        weather, price = jax.random.uniform(key, (2,))
        used = jnp.minimum(state.level, 0.12) * (action == TURBINE)
        level = jnp.maximum(state.level + 0.12 * state.rain - used - 0.3 * (action == SPILL), 0)
        sales, floods = 10 * used * state.price, level > 1
        rain = 0.7 * state.rain + 0.3 * weather
        state = DamState(state.time + 1, level, rain, price, sales)
        reward = sales - params.flood_cost * floods - 0.5 * (level < 0.2)
        return self.get_obs(state, params), state, reward, floods, {}


def dam_keeper(observation):
    """The fuller the reservoir, the lower the price at which it sells."""
    level, _, price = observation
    sells = (level > 0.85) | ((level > 0.3) & (price > 0.75 - 0.45 * level))
    return jnp.where(sells, TURBINE, HOLD)


class BlindCartPole(CartPole):
    """The sensor of the pole's spin is dead."""

    observation_names = ("cart position", "cart velocity", "pole angle", "pole spin")

    def get_obs(self, state, params=None, key=None):
        return jnp.array([state.x, state.x_dot, state.theta, 0.0])


def balancer(observation):
    return observation @ jnp.array([0.02, 0.1, 1, 0.5]) > 0


def swinger(observation):
    """For the pendulum: pump energy in, and catch it near the top."""
    cos, sin, spin = observation
    energy = spin**2 / 2 + 15 * (cos - 1)
    catch = -10 * jnp.arctan2(sin, cos) - 2 * spin
    return jnp.clip(jnp.where(cos > 0.85, catch, -energy * jnp.sign(spin)), -2, 2)
