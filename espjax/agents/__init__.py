"""Agents: frozen pytrees of settings, with pure `init`, `act` and `update`.

An agent's constructor takes its settings as keywords. A subclass has the methods of its bases, so
start at [`Agent`][espjax.agents.Agent].

Args:
    state: the agent's, from `init` or `update`.
    key: a JAX random key.
    spec: the task.
    observation: [..., *observation_shape].
    mask: [..., actions], true where legal. None leaves it to the task.
    action: [...], or [..., dimensions] if it is continuous.
    batch: transitions, with the leading axes that `batches` names.
    params: parameters like `state.params`. In a loss, only these get a gradient.
"""

from espjax.agents.actor_critic import ActorCritic, Critic
from espjax.agents.base import (
    Agent,
    AgentState,
    Explainable,
    HasPolicy,
    HasQValues,
    HasTarget,
    over_batch,
)
from espjax.agents.dqn import DQN
from espjax.agents.esp import ESP
from espjax.agents.esp_dqn import ESPDQN, DQNFull
from espjax.agents.esp_pqn import ESPPQN
from espjax.agents.esp_table import ESPTable
from espjax.agents.esp_vine import ESPVine
from espjax.agents.neural import NeuralAgent, NeuralState
from espjax.agents.neural_q import NeuralQ, QState
from espjax.agents.policy_based import PolicyBased, PolicyState
from espjax.agents.policy_gradient import PolicyGradient, Reinforce
from espjax.agents.ppo import PPO
from espjax.agents.ppo_rnn import RecurrentPPO
from espjax.agents.pqn import PQN
from espjax.agents.sac import SAC
from espjax.agents.tabular import MonteCarlo, QLearning, Sarsa, TableState, Tabular
from espjax.agents.trpo import TRPO
from espjax.agents.value_based import ValueBased

DeepQ = DQN
"""Another name for `DQN`, as a base."""
QLambda = PQN
"""Another name for `PQN`, as a base."""
PlainQ = NeuralQ
"""Another name for `NeuralQ`."""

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
    "ESPVine",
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
    "over_batch",
]
