"""Gymnasium environments as users write them."""

import gymnasium
import numpy as np
from gymnasium import spaces

PRICES = {"sold": 3.0, "turned away": -1.0, "kept": -0.3, "bought": -1.0, "deliveries": -2.0}


def day(stock, action, demand):
    """The next stock of the shop, and the day's amounts in the order of `PRICES`."""
    held = min(stock + 4 * action, 20)
    sold = min(held, demand)
    return held - sold, np.array([sold, demand - sold, held - sold, 4 * action, action > 0], float)


class Shop(gymnasium.Env):
    """Order 0, 4 or 8 units a day, for a demand of 0 to 5."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space, observation_space = spaces.Discrete(3), spaces.Box(0, 20, (1,))
    action_names = "order nothing", "order 4", "order 8"
    open = 0  # of all shops in this process

    def __init__(self, most_demand=5):
        self.most_demand = most_demand
        Shop.open += 1

    def __setstate__(self, state):  # of a copy
        vars(self).update(state)
        Shop.open += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = int(self.np_random.integers(21))
        return np.float32([self.stock]), {}

    def demand(self):
        return int(self.np_random.integers(self.most_demand + 1))

    def step(self, action):
        self.stock, amounts = day(self.stock, action, self.demand())
        info = dict(zip(PRICES, amounts, strict=True))
        return np.float32([self.stock]), amounts @ [*PRICES.values()], False, False, info

    def render(self):
        return np.full((4, 6, 3), 10 * self.stock, np.uint8)

    def close(self):
        Shop.open -= 1


def shop(most_demand=5):
    return gymnasium.wrappers.TimeLimit(Shop(most_demand), 30)


class Echo(gymnasium.Env):
    """It checks that each action is in its space, and shows it as the next observation."""

    def __init__(self, space):
        self.action_space = self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        reward = float(spaces.flatten(self.action_space, action)[0])
        return action, reward, self.np_random.random() < 0.3, False, {}
