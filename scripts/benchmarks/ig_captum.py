"""The Captum side of ig.py, which runs it with a Python that has torch and captum.

Reads a combiner and pairs from an .npz; writes the contributions and the best settings to another.
"""

import itertools
import os
import sys
import time
import timeit

import captum
import numpy as np
import torch
from captum.attr import IntegratedGradients
from ig_reference import Layers, load_problem

STEPS = 50


def network(layers: Layers) -> torch.nn.Module:
    modules: list[torch.nn.Module] = []
    for weights, bias in layers:
        linear = torch.nn.Linear(*weights.shape)
        linear.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)})
        modules += [linear, torch.nn.ReLU()]
    return torch.nn.Sequential(*modules[:-1]).requires_grad_(False)


def main(source: str, target: str, clock: str) -> None:
    layers, *ends = load_problem(source)
    preferred, other = map(torch.tensor, ends)
    explainer = IntegratedGradients(network(layers))

    def attribute(batch: int) -> torch.Tensor:
        return explainer.attribute(preferred, other, n_steps=STEPS, internal_batch_size=batch)

    def seconds(threads: int, batch: int, repeat: int = 1) -> float:
        torch.set_num_threads(threads)
        timer = getattr(time, clock)
        return min(timeit.repeat(lambda: attribute(batch), timer=timer, repeat=repeat, number=1))

    # Captum's internal batch holds a whole number of steps of every pair.
    batches = [len(preferred) * steps for steps in (1, 2, 5, 10, 25, STEPS)]
    contributions = attribute(batches[-1]).numpy()
    settings = itertools.product({1, len(os.sched_getaffinity(0))}, batches)
    tried = {setting: seconds(*setting) for setting in settings}
    best = min(tried, key=tried.__getitem__)
    np.savez(
        target,
        contributions=contributions,
        seconds=min(tried[best], seconds(*best, repeat=3)),
        batch=best[1],
        versions=f"Captum {captum.__version__}, torch {torch.__version__}",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
