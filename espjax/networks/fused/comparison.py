"""Checking the fused kernel against the plain network, on random layers and inputs."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from espjax import repeatable
from espjax.networks.fused import Use, using_kernel
from espjax.networks.fused.stack import EPSILON
from espjax.networks.layers import MLP
from espjax.types import PyTree

_KINK = 2e-4  # a sum this near zero may round to either side, and flip a ReLU's slope


def is_tolerable(use: Use, error: float) -> bool:
    """Gradients get a wider tolerance, because slopes have 11 bits and their sums may cancel."""
    return error <= (3e-3 if use.backward else 1e-3)


def errors(uses: Sequence[Use], device: jax.Device) -> dict[Use, float]:
    """Each use's worst relative error, over two seeds under `vmap`, from one call on the device."""

    def error(use: Use, *case: PyTree) -> jax.Array:
        with using_kernel(True):
            found = results(use, *case)
        with using_kernel(False), jax.default_matmul_precision("highest"):
            exact = results(use, *case)
        norm = jnp.linalg.norm
        each = jax.tree.map(lambda a, b: norm(a - b) / jnp.maximum(norm(b), 1e-30), found, exact)
        return jnp.stack(jax.tree.leaves(each))

    def compare(cases: list) -> list[jax.Array]:
        pairs = zip(uses, cases, strict=True)
        return [jax.vmap(functools.partial(error, use))(*case) for use, case in pairs]

    found = repeatable.jit(compare)(jax.device_put([draw(use, 2) for use in uses], device))
    return {use: float(np.max(np.asarray(each))) for use, each in zip(uses, found, strict=True)}


def draw(use: Use, seeds: int) -> tuple[PyTree, np.ndarray, np.ndarray]:
    """Parameters, inputs and cotangents, each starting with [seeds]."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal((seeds, *shape), np.float32)

    params = {
        f"layer_{index}": {"kernel": normal(before, after) / before**0.5, "bias": normal(after)}
        for index, (before, after) in enumerate(itertools.pairwise(use.sizes))
    }
    inputs, cotangents = normal(use.batch, use.sizes[0]), normal(use.batch, use.sizes[-1])
    hidden = list(params.values())[:-1]
    for layer, size in zip(hidden, use.sizes[1:-1], strict=True) if use.layer_norm else ():
        layer |= {"scale": 1 + normal(size) / 2, "offset": normal(size) / 2}
    values = inputs = inputs > 0 if use.binary else inputs
    for layer in hidden if use.activation == "relu" else ():
        sums = values @ layer["kernel"] + layer["bias"][:, None]
        if use.layer_norm:
            sums -= sums.mean(axis=-1, keepdims=True)
            sums /= np.sqrt(sums.var(axis=-1, keepdims=True) + EPSILON)
            sums = sums * layer["scale"][:, None] + layer["offset"][:, None]
        cotangents[(np.abs(sums) < _KINK).any(axis=-1)] = 0
        values = np.maximum(sums, 0)
    return params, inputs, cotangents


def results(use: Use, params: PyTree, inputs: jax.Array, cotangents: jax.Array) -> PyTree:
    """This use's outputs or gradients, from the kernel or not as `using_kernel` says."""
    network = MLP(use.sizes[1:-1], use.sizes[-1], use.activation, layer_norm=use.layer_norm)

    def apply(params: PyTree, inputs: jax.Array = inputs) -> PyTree:
        return network.apply({"params": params}, inputs)

    if not use.backward:
        return apply(params)
    return jax.vjp(apply, *((params, inputs) if use.of_inputs else (params,)))[1](cotangents)
