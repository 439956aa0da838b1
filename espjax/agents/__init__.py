"""Agents: frozen pytrees of settings, with pure `init`, `act` and `update`."""

from espjax.agents.actor_critic import ActorCritic, Critic
from espjax.agents.base import Agent, AgentState, Explainable, HasPolicy, HasQValues, HasTarget
from espjax.agents.dqn import DQN, PlainQ
from espjax.agents.esp import ESP, ESPDQN, DQNFull
from espjax.agents.esp_table import ESPTable
from espjax.agents.neural import DeepQ, NeuralAgent, NeuralQ, NeuralState, QState
from espjax.agents.policy_based import PolicyBased, PolicyState
from espjax.agents.policy_gradient import PolicyGradient, Reinforce
from espjax.agents.ppo import PPO
from espjax.agents.ppo_rnn import RecurrentPPO
from espjax.agents.pqn import ESPPQN, PQN, QLambda
from espjax.agents.sac import SAC
from espjax.agents.tabular import MonteCarlo, QLearning, Sarsa, TableState, Tabular
from espjax.agents.trpo import TRPO
from espjax.agents.value_based import ValueBased

__all__ = [
    "DQN",
    "ESP",
    "ESPDQN",
    "ESPPQN",
    "PPO",
    "PQN",
    "SAC",
    "TRPO",
    "ActorCritic",
    "Agent",
    "AgentState",
    "Critic",
    "DQNFull",
    "DeepQ",
    "ESPTable",
    "Explainable",
    "HasPolicy",
    "HasQValues",
    "HasTarget",
    "MonteCarlo",
    "NeuralAgent",
    "NeuralQ",
    "NeuralState",
    "PlainQ",
    "PolicyBased",
    "PolicyGradient",
    "PolicyState",
    "QLambda",
    "QLearning",
    "QState",
    "RecurrentPPO",
    "Reinforce",
    "Sarsa",
    "TableState",
    "Tabular",
    "ValueBased",
]
