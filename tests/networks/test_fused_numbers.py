"""The fused kernel's outputs and gradients, against backpropagation in float64 NumPy.

A Hopper card runs the kernel itself. Elsewhere Pallas's interpreter does, which needs jax 0.12.
"""

import contextlib
import logging
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from espjax.loops import Pace
from espjax.networks import MLP, fused
from espjax.networks.fused import Use, comparison, kernels, memory
from espjax.training import kernel, memo, programs

ON_HOPPER = fused.runs_on(jax.devices()[0])
pytestmark = pytest.mark.skipif(
    not ON_HOPPER and jax.__version_info__ < (0, 12), reason="needs a Hopper card or jax 0.12"
)


def gather(ref, offsets, inside):
    flat = ref[...].ravel().astype(jnp.float32)
    read = flat.at[offsets].get(mode="fill", wrap_negative_indices=False)
    return jnp.where(inside, read, 0)  # NaN wherever the kernel reads out of bounds


def scatter(ref, offsets, inside, values):
    """Touches only the band of rows that is written, so a race between blocks is a real one."""
    rows = math.gcd(ref.shape[0], 16)
    size = rows * math.prod(ref.shape[1:])
    bands = offsets // size

    @pl.loop(bands.min(where=inside, initial=ref.size), bands.max(where=inside, initial=-1) + 1)
    def _(band):
        part = ref.at[pl.ds(band * rows, rows)]  # the interpreter refuses one out of bounds
        within = jnp.where(inside & (bands == band), offsets % size, size)
        part[...] = part[...].ravel().at[within].set(values, mode="drop").reshape(part.shape)


@pytest.fixture(autouse=True)
def interpreter():
    """It cannot run the two instructions of `memory`, so those get their plain definitions."""
    with contextlib.ExitStack() as stack:
        if not ON_HOPPER:
            options = plgpu.InterpretGPUParams(detect_races=True, uninitialized_memory="nan")
            stack.enter_context(plgpu.force_gpu_interpret_mode(options))
            stack.enter_context(mock.patch.multiple(memory, gather=gather, scatter=scatter))
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        yield


def activate(name, z):
    if name == "relu":
        return np.maximum(z, 0), z > 0
    if name == "tanh":
        return np.tanh(z), 1 - np.tanh(z) ** 2
    gate = (1 + np.tanh(z / 2)) / 2
    return z * gate, gate + z * gate * (1 - gate)


def normalize(layer, sums):
    """Layer norm's outputs, and the Jacobian [rows, units, units] of its standardised values."""
    size, deviation = sums.shape[1], np.sqrt(sums.var(axis=1, keepdims=True) + 1e-6)
    standard = (sums - sums.mean(axis=1, keepdims=True)) / deviation
    jacobian = np.eye(size) - (1 + standard[:, :, None] * standard[:, None, :]) / size
    return standard * layer["scale"] + layer["offset"], (standard, jacobian / deviation[..., None])


def backpropagate(activation, params, inputs, cotangents):
    params, inputs, pulled = jax.tree.map(np.float64, (params, inputs, cotangents))
    values, slopes, norms = [inputs], [1], {}
    for name, layer in params.items():
        outputs = values[-1] @ layer["kernel"] + layer["bias"]
        if "scale" in layer:
            outputs, norms[name] = normalize(layer, outputs)
        value, slope = activate(activation, outputs)
        values, slopes = [*values, value], [*slopes, slope]
    gradients = {name: {} for name in params}
    for index, (name, layer) in reversed(list(enumerate(params.items()))):
        if name in norms:
            standard, jacobian = norms[name]
            gradients[name] = {"scale": (pulled * standard).sum(0), "offset": pulled.sum(0)}
            pulled = np.einsum("ri,rij->rj", pulled * layer["scale"], jacobian)
        gradients[name] |= {"kernel": values[index].T @ pulled, "bias": pulled.sum(axis=0)}
        pulled = pulled @ layer["kernel"].T * slopes[index]
    return outputs, gradients, pulled


def run_kernel(use, case):
    def one(*case):
        gradients = comparison.results(use._replace(backward=True, of_inputs=True), *case)
        return comparison.results(use, *case), *gradients

    with fused.recording() as traced:
        found = jax.device_get(jax.jit(jax.vmap(one))(*case))
    assert len(traced) == 2
    return found


def of_seed(seed, tree):
    return jax.tree.map(lambda array: array[seed], tree)


def assert_close(found, exact, axis=None):
    for ours, expected in zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True):
        error = np.linalg.norm(ours - expected, axis=axis)
        assert np.all(error <= 1e-3 * np.linalg.norm(expected, axis=axis))


@pytest.mark.parametrize(
    ("use", "seeds"),
    [
        (Use("relu", (4, 64, 64, 2), 128), 2),
        (Use("tanh", (7, 32, 1), 150), 1),  # the second block is partly empty
        (Use("relu", (132, 100, 19, 67), 40), 1),  # no tile is whole
        (Use("swish", (6, 256, 80, 208, 3), 48), 1),  # shared memory holds only 32 rows
        (Use("relu", (4, 64, 5, 2), 150, layer_norm=True), 2),  # mostly padding, in units and rows
        (Use("swish", (70, 100, 200, 3), 40, layer_norm=True), 1),  # means run over several tiles
    ],
)
def test_outputs_and_gradients_are_right(use, seeds):
    case = comparison.draw(use, seeds)
    found = run_kernel(use, case)
    for seed in range(seeds):
        assert_close(of_seed(seed, found), backpropagate(use.activation, *of_seed(seed, case)))


def test_values_far_beyond_the_range_of_float16_are_right():
    use = Use("relu", (4, 16, 16, 2), 32)
    params, inputs, cotangents = case = comparison.draw(use, 5)
    first, second, last = params.values()
    # Scaling a ReLU network's layers moves no kink. Each seed has one kind of extreme.
    for seed, scale in enumerate(np.float32([1e15, 1e-15])):
        for array in first["kernel"], first["bias"], second["bias"], last["bias"], cotangents:
            array[seed] *= scale
    units = np.float32([1e20, 1, 1e-20, 1e6])  # of the features
    inputs[2] *= units
    first["kernel"][2] /= units[:, None]
    inputs[3, 0] *= 1e25  # an outlier must not cost the other rows their precision
    cotangents[4] *= np.logspace(-25, 25, use.batch, dtype=np.float32)[:, None]

    found = run_kernel(use, case)
    for seed in range(5):
        ours, exact = of_seed(seed, found), backpropagate("relu", *of_seed(seed, case))
        assert_close(ours, exact)
        assert_close(ours[::2], exact[::2], axis=1)  # each row of outputs and input gradients
        assert_close(ours[1]["layer_0"]["kernel"], exact[1]["layer_0"]["kernel"], axis=1)


@pytest.mark.parametrize("activation", ["tanh", "swish"])
def test_smooth_activations_saturate_without_overflow(activation):
    use = Use(activation, (4, 16, 2), 32)
    _, inputs, _ = case = comparison.draw(use, 1)
    inputs[0, :8] *= 1e10
    found = run_kernel(use, case)
    assert_close(of_seed(0, found), backpropagate(activation, *of_seed(0, case)))


def test_layer_norm_is_right_where_the_mean_or_its_epsilon_dwarfs_the_variance():
    use = Use("tanh", (4, 20, 2), 32, layer_norm=True)
    params, _, _ = case = comparison.draw(use, 3)
    first = params["layer_0"]
    first["bias"][0] += 30
    for seed, scale in (1, 1e-4), (2, 1e12):
        first["kernel"][seed] *= scale
        first["bias"][seed] *= scale
    found = run_kernel(use, case)
    for seed in range(3):
        assert_close(of_seed(seed, found), backpropagate("tanh", *of_seed(seed, case)))


def test_boolean_inputs_count_as_zero_and_one():
    use = Use("relu", (70, 16, 2), 32, binary=True)
    case = of_seed(0, comparison.draw(use, 1))
    backward = use._replace(backward=True)
    with fused.recording() as traced:
        found = jax.jit(lambda *c: (comparison.results(use, *c), comparison.results(backward, *c)))(
            *case
        )
    assert traced == {use, backward}
    assert_close(found, backpropagate("relu", *case)[:2])


def test_a_gradient_through_a_vmap_with_shared_layers_sums_over_it():
    use = Use("tanh", (3, 16, 2), 32)
    params, inputs, cotangents = jax.device_put(comparison.draw(use, 2))
    params, network = of_seed(0, params), MLP((16,), 2, "tanh")

    def loss(params):
        return (jax.vmap(network.apply, (None, 0))({"params": params}, inputs) * cotangents).sum()

    with fused.recording() as traced:
        found = jax.jit(jax.grad(loss))(params)
    assert use._replace(backward=True) in traced
    assert_close(found, backpropagate("tanh", params, *map(np.vstack, (inputs, cotangents)))[1])


def test_a_run_gets_the_kernel_only_if_it_agrees_with_the_plain_network(tiny, monkeypatch, caplog):
    device = jax.devices()[0] if ON_HOPPER else jax.devices("cpu")[0]
    use = Use("relu", (4, 16, 2), 32, backward=True, layer_norm=True)
    monkeypatch.setattr(fused, "runs_on", lambda device: True)
    monkeypatch.setattr(programs, "compiled", lambda *_: mock.Mock(kernels=frozenset([use])))
    monkeypatch.setattr(memo, "folder", lambda: None)

    def choice():
        monkeypatch.setattr(memo, "_known", {})
        with jax.default_matmul_precision(None), caplog.at_level(logging.WARNING):
            return kernel.choose(tiny(), 1, device, Pace(), begun=True)

    assert choice() == "fused"
    right = kernels.backward
    monkeypatch.setattr(kernels, "backward", lambda *a: jax.tree.map(lambda x: x * 1.01, right(*a)))
    assert choice() == "plain"
    assert "is off by" in caplog.text
