"""Small tasks with faults that can be switched on, and fixed rules as policies for them."""

import flax.struct
import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces
from gymnax.environments.classic_control import Pendulum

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
    low_water_cost: float = 0.5
    highest_reading: float = 2.0  # of the level's gauge
    swapped: bool = False  # the turbine and the spillway


SALES = Feature("sales", lambda step: step.next_state.sales, sign=1)
SPILLS = Feature("spills", lambda step: step.action == SPILL)
FLOODS = features.terminal("floods", sign=-1)
LOW_WATER = features.indicator("days of low water", lambda state: state.level < 0.2, sign=-1)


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
        reward = sales - params.flood_cost * floods - params.low_water_cost * (level < 0.2)
        return self.get_obs(state, params), state, reward, floods, {}


def dam_keeper(observation):
    """The fuller the reservoir, the lower the price at which it sells."""
    level, _, price = observation
    sells = (level > 0.85) | ((level > 0.3) & (price > 0.75 - 0.45 * level))
    return jnp.where(sells, TURBINE, HOLD)


@flax.struct.dataclass
class BakeryState(environment.EnvState):
    loaves: jax.Array
    weekend: jax.Array
    counts: jax.Array  # of the last day: sold, baked, thrown away, customers turned away


@flax.struct.dataclass
class BakeryParams(environment.EnvParams):
    max_steps_in_episode: int = 40
    waste_cost: float = 1.0
    knows_the_day: bool = True


BAKERY = (
    Feature("loaves sold", lambda step: step.next_state.counts[0], sign=1),
    Feature("loaves baked", lambda step: step.next_state.counts[1], sign=-1),
    Feature("loaves thrown away", lambda step: step.next_state.counts[2], sign=-1),
    Feature("customers turned away", lambda step: step.next_state.counts[3], sign=-1),
)


class Bakery(environment.Environment):
    """Bake for an uncertain demand, which doubles at weekends. Half of what is left goes stale."""

    default_params = BakeryParams()
    action_names = ("bake none", "bake 4", "bake 8", "bake 12")
    observation_names = ("loaves", "weekend")
    feature_sets = {"bakery": BAKERY}  # noqa: RUF012

    def action_space(self, params=None):
        return spaces.Discrete(4)

    def observation_space(self, params):
        return spaces.Box(0, jnp.array([12.0, 1.0]), (2,))

    def get_obs(self, state, params, key=None):
        return jnp.array([state.loaves, state.weekend * params.knows_the_day], jnp.float32)

    def reset_env(self, key, params):
        state = BakeryState(0, jax.random.randint(key, (), 0, 5), jnp.int32(0), jnp.zeros(4))
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        demand_key, day_key = jax.random.split(key)
        demand = jax.random.randint(demand_key, (), 3, 7) * (1 + state.weekend)
        sold = jnp.minimum(state.loaves + 4 * action, demand)
        left = state.loaves + 4 * action - sold
        counts = jnp.array([sold, 4 * action, left - left // 2, demand - sold], jnp.float32)
        weekend = jax.random.bernoulli(day_key, 2 / 7).astype(jnp.int32)
        state = BakeryState(state.time + 1, left // 2, weekend, counts)
        reward = counts @ jnp.array([3, -1, -params.waste_cost, -2])
        return self.get_obs(state, params), state, reward, False, {}


def baker(observation):
    loaves, weekend = observation
    return jnp.round((5.5 * (1 + weekend) - loaves) / 4).clip(0, 3).astype(int)


class ClippedPendulum(Pendulum):
    """The sensor of the spin saturates at 1 rad/s."""

    def get_obs(self, state, params=None, key=None):
        return super().get_obs(state).at[2].set(jnp.clip(state.theta_dot, -1, 1))


def balancer(observation):
    return observation @ jnp.array([0.02, 0.1, 1, 0.5]) > 0


def swinger(observation):
    """For the pendulum: pump energy in, and catch it near the top."""
    cos, sin, spin = observation
    energy = spin**2 / 2 + 15 * (cos - 1)
    catch = -10 * jnp.arctan2(sin, cos) - 2 * spin
    return jnp.clip(jnp.where(cos > 0.85, catch, -energy * jnp.sign(spin)), -2, 2)
