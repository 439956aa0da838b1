"""Where the fused kernel is used, and that it lowers for CUDA. None of this needs a GPU."""

import fnmatch
import logging
from unittest import mock

import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import espjax
from espjax import presets
from espjax.envs import registry
from espjax.loops import Pace
from espjax.networks import MLP, Network, fused
from espjax.networks.fused import Use, comparison
from espjax.training import kernel, machine, memo, programs


def preset_experiments():
    """Every neural algorithm on each environment for which it has settings of its own."""
    for algorithm, (agent, _) in presets.ALGORITHMS.items():
        patterns = [pattern for pattern, variant, _ in presets.tables(algorithm) if not variant]
        names = [name for pattern in patterns if pattern != "*" for name in pattern.split("|")]
        tuned = {env for name in names for env in fnmatch.filter(registry.names(), name)}
        tuned.add("Pendulum-v1" if algorithm == "sac" else "CartPole-v1")
        if hasattr(agent, "hidden") and algorithm != "dqn_full":  # which has ESP-DQN's networks
            yield from (espjax.preset(algorithm, env) for env in sorted(tuned))


def stacks_of(experiment):
    agent, loop = experiment.agent, experiment.loop
    state = jax.eval_shape(lambda key: agent.init(key, experiment.env.spec), jax.random.key(0))
    steps = loop.num_envs * getattr(loop, "rollout_length", 1) // getattr(agent, "minibatches", 1)
    batch = max(getattr(loop, "batch_size", steps), 32)  # with fewer, more rows may be scored
    arrays = flax.traverse_util.flatten_dict(state.params)
    for *path, _, _ in (path for path in arrays if path[-2:] == ("layer_1", "kernel")):
        shapes = [a.shape for p, a in arrays.items() if [*p[:-2], p[-1]] == [*path, "kernel"]]
        activation = "relu" if {"combiner", "baseline"} & {*path} else agent.activation
        sizes = shapes[0][0], *(shape[1] for shape in shapes)
        is_flat_image = "MinAtar" in experiment.env.name and not agent.channels
        layer_norm = (*path, "layer_0", "scale") in arrays
        yield Use(activation, sizes, batch, binary=is_flat_image, layer_norm=layer_norm)


def lowered_for_cuda(use):
    """Both kernels of a stack, under a vmap of seeds."""

    def both(*case):
        gradients = use._replace(backward=True, of_inputs=use.sizes[0] > 500 and not use.binary)
        return comparison.results(use, *case), comparison.results(gradients, *case)

    with fused.using_kernel(True):
        traced = jax.jit(jax.vmap(both)).trace(*comparison.draw(use, 2))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("which", ["widest", pytest.param("others", marks=pytest.mark.exhaustive)])
def test_the_kernel_lowers_for_cuda_at_the_sizes_of_the_presets(which):
    stacks = {use for experiment in preset_experiments() for use in stacks_of(experiment)}
    assert len(stacks) > 20 and any(use.layer_norm for use in stacks)
    by_width = sorted(stacks, key=lambda use: (sum(use.sizes), use))
    widest = {*{(use.activation, use.binary, use.layer_norm): use for use in by_width}.values()}
    for use in sorted(widest if which == "widest" else stacks - widest):
        text = lowered_for_cuda(use)
        assert text.count("custom_call @mosaic_gpu") == 2, use
        for operation in "dot_general", "pad", "concatenate", "transpose":
            assert f"stablehlo.{operation}" not in text, use
        assert use.binary or "stablehlo.convert" not in text, use


@pytest.mark.parametrize(
    ("hidden", "layer_norm"),
    [((256, 256), False), ((256, 256, 256), False), ((1,), False), ((256, 256, 256), True)],
)
def test_the_largest_and_smallest_stacks_fit_in_shared_memory(hidden, layer_norm):
    use = Use("swish", (1000, *hidden, 300), 333, layer_norm=layer_norm)
    assert "mosaic_gpu" in lowered_for_cuda(use)


def traced_uses(network, inputs):
    params = jax.eval_shape(network.init, jax.random.key(0), inputs)
    with fused.recording() as found:
        jax.eval_shape(jax.grad(lambda params: network.apply(params, inputs).sum()), params)
    return found


@pytest.mark.parametrize(
    ("network", "batch"),
    [
        (MLP((64, 64), 2), 16),
        (MLP((), 2), 64),
        (MLP((257,), 2), 64),
        (MLP((8, 8, 8, 8), 2), 64),
        (MLP((64,), 2, "gelu"), 64),
    ],
)
def test_other_stacks_take_the_plain_path(network, batch):
    assert not traced_uses(network, np.zeros((batch, 4), np.float32))


@pytest.mark.parametrize(("channels", "width"), [((), 50), ((4,), 36)])
def test_inputs_get_a_gradient_only_after_a_convolution(channels, width):
    found = traced_uses(Network(3, (8,), channels=channels), np.zeros((32, 5, 5, 2), np.float32))
    forward = Use("relu", (width, 8, 3), 32)
    assert found == {forward, forward._replace(backward=True, of_inputs=bool(channels))}


def test_flattened_boolean_images_reach_the_kernel_uncast():
    found = traced_uses(Network(3, (8,)), np.zeros((32, 5, 5, 2), bool))
    assert [use.binary for use in found] == [True, True]


def test_a_trace_of_one_path_never_serves_the_other():
    network, inputs = MLP((8,), 2), jnp.zeros((32, 4))
    params, apply = jax.eval_shape(network.init, jax.random.key(0), inputs), jax.jit(network.apply)
    for enabled in False, True, False:
        with fused.using_kernel(enabled):
            assert ("dot_general" in str(apply.trace(params, inputs).jaxpr)) != enabled


@pytest.fixture
def on_hopper(monkeypatch):
    """The CPU, posing as a card that has the kernel. Lowering the kernel for it fails."""
    monkeypatch.setattr(fused, "runs_on", lambda device: True)
    monkeypatch.setattr(memo, "_known", {})
    monkeypatch.setattr(memo, "folder", lambda: None)
    with jax.default_matmul_precision(None):
        yield jax.devices("cpu")[0]


@pytest.mark.parametrize("layer_norm", [False, True])
def test_a_program_names_the_kernels_that_it_calls(tiny, layer_norm, monkeypatch):
    changes = {"loop.batch_size": 32, "agent.dueling": False, "agent.layer_norm": layer_norm}
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda traced: mock.Mock())
    experiment = tiny("dqn").set(changes | {"agent.hidden": (17,)})
    found = programs.compiled(experiment, 2, jax.devices()[0], True, Pace(True, 4)).kernels
    forward = Use("relu", (4, 17, 2), 32, layer_norm=layer_norm)
    assert found == {forward, forward._replace(backward=True)}


@pytest.mark.parametrize("algorithm", ["esp_dqn", "dqn", "ppo"])
def test_only_a_large_wave_pays_for_the_kernel(algorithm, on_hopper, monkeypatch):
    use, experiment = Use("relu", (4, 64, 2), 64), espjax.preset(algorithm, "CartPole-v1")
    monkeypatch.setattr(programs, "compiled", built := mock.Mock())
    built.return_value.kernels = frozenset([use])
    monkeypatch.setattr(comparison, "errors", lambda uses, device: {use: 1e-5})
    assert kernel.choose(experiment, 8, on_hopper, Pace()) == "plain"
    assert not built.called
    assert kernel.choose(experiment, 1024, on_hopper, Pace()) == "fused"
    assert kernel.choose(experiment, 8, on_hopper, Pace(), begun=True) == "fused"


def test_a_card_is_checked_once_for_each_kernel_and_set_of_versions(
    on_hopper, tmp_path, monkeypatch
):
    def errors_in_a_new_process(*uses):
        memo._known.clear()
        return {use: kernel.checked_error(use, on_hopper) for use in uses}

    def measure(uses, device):
        measured.extend(uses)
        return {use: use.batch / 1e6 for use in uses}

    measured, one, other = [], Use("relu", (4, 8, 2), 32), Use("relu", (4, 8, 2), 64)
    monkeypatch.setattr(comparison, "errors", measure)
    monkeypatch.setattr(memo, "folder", lambda: tmp_path / "checks")
    assert errors_in_a_new_process(one) == {one: 32e-6}
    assert errors_in_a_new_process(one, other) == {one: 32e-6, other: 64e-6}
    assert measured == [one, other]
    for record in tmp_path.glob("checks/*"):
        record.write_text(record.read_text()[:-3])
    assert errors_in_a_new_process(one) == {one: 32e-6}
    monkeypatch.setattr(machine, "versions", lambda: {"jax": "99"})
    errors_in_a_new_process(one)
    assert measured == [one, other, one, one]


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [("trpo", {"loop.rollout_length": 25}), ("dqn", {"loop.batch_size": 32})],
)
def test_a_kernel_that_fails_to_lower_gives_a_warning_and_the_plain_path(
    algorithm, changes, tiny, on_hopper, caplog
):
    with caplog.at_level(logging.WARNING, "espjax"):
        path = kernel.choose(tiny(algorithm).set(changes), 2, on_hopper, Pace(), begun=True)
    assert path == "plain"
    assert "the fused kernel failed" in caplog.text


@pytest.mark.parametrize("strides", [(), (2,), (3, 2)])
def test_strides_are_those_of_a_convolution(strides):
    images = np.random.default_rng(0).random((2, 17, 14, 3), np.float32)
    network = Network(4, (), channels=(5, 6), strides=strides)
    params = jax.device_get(jax.jit(network.init)(jax.random.key(0), images))
    maps = images
    for index, stride in enumerate((*strides, 1, 1)[:2]):
        layer = params["params"][f"convolution_{index}"]
        windows = np.lib.stride_tricks.sliding_window_view(maps, (3, 3), (1, 2))
        kernel = layer["kernel"].reshape(3, 3, maps.shape[-1], -1)
        sums = np.einsum("bhwcij,ijco->bhwo", windows[:, ::stride, ::stride], kernel)
        maps = np.maximum(sums + layer["bias"], 0)
    head = params["params"]["mlp"]["layer_0"]
    expected = maps.reshape(2, -1) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(jax.jit(network.apply)(params, images), expected, atol=1e-5)
