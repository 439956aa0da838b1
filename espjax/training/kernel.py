"""Whether a run's networks take the fused kernel or the plain path."""

from typing import Literal

import jax

from espjax.experiment import Experiment


def choose(experiment: Experiment, device: jax.Device) -> Literal["fused", "plain"]:
    return "plain"
