"""Random ReLU networks and their integrated gradients in NumPy float64, to check espjax against.

The method shares nothing with espjax's: list every breakpoint, a layer at a time, then
back-propagate from the middle of each piece.
"""

import itertools
from pathlib import Path

import numpy as np

Layers = list[tuple[np.ndarray, np.ndarray]]
Problem = tuple[Layers, np.ndarray, np.ndarray]  # a combiner; preferred and other [pairs, features]


def load_problem(path: str | Path) -> Problem:
    """From an .npz with w0, b0, w1, b1, ... (weights as inputs × outputs), preferred and other."""
    with np.load(path) as arrays:
        depths = itertools.takewhile(lambda depth: f"w{depth}" in arrays, itertools.count())
        layers = [(arrays[f"w{depth}"], arrays[f"b{depth}"]) for depth in depths]
        return layers, arrays["preferred"], arrays["other"]


def save_problem(path: Path, layers: Layers, preferred: np.ndarray, other: np.ndarray) -> None:
    arrays = {"preferred": preferred, "other": other}
    for depth, (weights, bias) in enumerate(layers):
        arrays |= {f"w{depth}": weights, f"b{depth}": bias}
    np.savez(path, **arrays)


def random_layers(rng: np.random.Generator, sizes: tuple[int, ...]) -> Layers:
    """He-scaled weights, so that units keep switching at any depth."""
    return [
        (
            rng.normal(0, np.sqrt(2 / inputs), (inputs, outputs)).astype(np.float32),
            rng.normal(0, 0.3, outputs).astype(np.float32),
        )
        for inputs, outputs in itertools.pairwise(sizes)
    ]


def random_pairs(
    rng: np.random.Generator, count: int, features: int, length: float
) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal points, and others about `length` away in each feature."""
    preferred, step = rng.standard_normal((2, count, features), np.float32)
    return preferred, preferred + length * step


def reference(
    layers: Layers, preferred: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """θ [pairs, features] and the number of linear pieces [pairs]."""
    precise = [(weights.astype(float), bias.astype(float)) for weights, bias in layers]
    pairs = zip(preferred.astype(float), other.astype(float), strict=True)
    theta, pieces = zip(*(_integrate(precise, *pair) for pair in pairs), strict=True)
    return np.array(theta), np.array(pieces)


def relative_errors(
    contributions: np.ndarray, theta: np.ndarray, preferred: np.ndarray, other: np.ndarray
) -> np.ndarray:
    """For each pair, the total absolute error over the total magnitude, given the true θ."""
    expected = theta * (preferred.astype(float) - other)
    errors = np.abs(np.asarray(contributions) - expected).sum(-1)
    return errors / np.maximum(np.abs(expected).sum(-1), np.finfo(float).tiny)


def _integrate(layers: Layers, end: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, int]:
    def inputs(times: np.ndarray, depth: int) -> list[np.ndarray]:
        values, found = start + np.outer(times, end - start), []
        for weights, bias in layers[:depth]:
            found.append(values @ weights + bias)
            values = np.maximum(found[-1], 0)
        return found

    times = np.array([0.0, 1.0])
    for depth in range(1, len(layers)):
        values = inputs(times, depth)[-1]
        piece, unit = np.nonzero(values[:-1] * values[1:] < 0)
        before, after = values[piece, unit], values[piece + 1, unit]
        times = np.union1d(times, times[piece] + np.diff(times)[piece] * before / (before - after))

    gradient = np.outer(np.diff(times), layers[-1][0])
    middles = inputs((times[:-1] + times[1:]) / 2, len(layers) - 1)
    for (weights, _), values in zip(layers[-2::-1], middles[::-1], strict=True):
        gradient = (gradient * (values > 0)) @ weights.T
    return gradient.sum(0), len(times) - 1
