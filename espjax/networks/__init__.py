"""Flax modules, and the shapes in which a network can give values per action."""

from espjax.networks.layers import ACTIVATIONS, MLP, Network, apply, forward
from espjax.networks.predictor import Predictor

__all__ = ["ACTIVATIONS", "MLP", "Network", "Predictor", "apply", "forward"]
