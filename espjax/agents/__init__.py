"""Agents: frozen pytrees of settings, with pure `init`, `act` and `update`."""

from espjax.agents.actor_critic import ActorCritic, Critic
from espjax.agents.base import Agent, AgentState, Explainable, HasPolicy, HasQValues, HasTarget
from espjax.agents.dqn import DQN
from espjax.agents.esp import ESPDQN, DQNFull
from espjax.agents.esp_table import ESPTable
from espjax.agents.policy_gradient import Reinforce
from espjax.agents.ppo import PPO
from espjax.agents.tabular import MonteCarlo, QLearning, Sarsa
from espjax.agents.trpo import TRPO

__all__ = [
    "DQN",
    "ESPDQN",
    "PPO",
    "TRPO",
    "ActorCritic",
    "Agent",
    "AgentState",
    "Critic",
    "DQNFull",
    "ESPTable",
    "Explainable",
    "HasPolicy",
    "HasQValues",
    "HasTarget",
    "MonteCarlo",
    "QLearning",
    "Reinforce",
    "Sarsa",
]
