"""Turning espjax's GPU mechanisms on and off, whatever the device and the size of the job."""

import math

import jax

from espjax import rollout
from espjax.loops import off_policy
from espjax.training import kernel, programs


def all_on_but(off):
    """`off` lists any of "kernel", "blocks" and "hoisting"."""
    kernel.LEAST_ACTIVATIONS = math.inf if "kernel" in off else 0
    pace_of, platform = programs.pace_of, "cpu" if "blocks" in off else "gpu"
    programs.pace_of = lambda experiments, _: pace_of(experiments, platform)
    if "hoisting" in off:
        for module in rollout, off_policy:
            assert module.hoisting_scan
            module.hoisting_scan = lambda body, carry, xs, **_: jax.lax.scan(body, carry, xs)
