"""Flax modules, and the networks that score actions."""

from espjax.networks.esp import ESPNetwork
from espjax.networks.gru import GRU
from espjax.networks.layers import ACTIVATIONS, MLP, Network, apply
from espjax.networks.q import QNetwork

__all__ = ["ACTIVATIONS", "GRU", "MLP", "ESPNetwork", "Network", "QNetwork", "apply"]
