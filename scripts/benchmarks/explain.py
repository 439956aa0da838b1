"""Time and peak memory of `espjax.explain` on 100,000 CartPole decisions.

    python scripts/benchmarks/explain.py [VARIANT]

The agent is the preset's, trained briefly. Times are CPU seconds of a second call, so they leave
out compilation. Beside them is exact integrated gradients alone, on the same pairs.
"""

import resource
import sys
import time

import jax
import numpy as np

import espjax

DECISIONS = 100_000


def seconds(fn, *arguments):
    jax.block_until_ready(fn(*arguments))
    start = time.process_time()
    result = jax.block_until_ready(fn(*arguments))
    return time.process_time() - start, result


def main(variant=None):
    experiment = espjax.preset("esp_dqn", "CartPole-v1", variant=variant)
    run = espjax.train(experiment, steps=2_000, progress=False)[0]
    observations = np.random.default_rng(0).normal(0, [0.5, 0.5, 0.05, 0.5], (DECISIONS, 4))
    whole, why = seconds(espjax.explain, run, observations)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    layers = experiment.agent.combiner_layers(run.state)
    integrate = jax.jit(espjax.ops.relu_integrated_gradients)
    alone, _ = seconds(integrate, layers, why.preferred_gvfs, why.other_gvfs)
    print(why)
    print(f"explain {whole:.2f} s, its IG alone {alone:.2f} s, peak of the process {peak:.2f} GiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
