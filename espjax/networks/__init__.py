"""Flax modules, and the networks that score actions.

Args:
    params: an agent's parameters, with an entry for each of its networks.
    key: a JAX random key.
    observation: [batch, *observation_shape].
    action: [batch], or None for every action.
    batch: transitions [batch].
"""

from espjax.networks.esp import ESPNetwork
from espjax.networks.gru import GRU
from espjax.networks.layers import ACTIVATIONS, MLP, Network, apply
from espjax.networks.q import QNetwork
from espjax.networks.statistics import Statistics

__all__ = ["ACTIVATIONS", "GRU", "MLP", "ESPNetwork", "Network", "QNetwork", "Statistics", "apply"]
