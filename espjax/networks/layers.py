"""Dense and convolutional networks over a batch of observations."""

import functools
import itertools
import math
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from espjax.networks import fused, torso
from espjax.networks.fused.stack import EPSILON
from espjax.networks.statistics import Statistics
from espjax.types import PyTree

ACTIVATIONS = {"relu": nn.relu, "tanh": nn.tanh, "swish": nn.swish, "gelu": nn.gelu, "elu": nn.elu}
"""The activation functions, by name."""
_WINDOW = 3
_LARGE = 2**16  # beyond the cache, a separate transpose costs more than it saves
_THIN = 16  # with fewer outputs than this, transposing δ is much cheaper than transposing x


def apply(network: "Network", params: PyTree, name: str, *inputs: jax.Array) -> jax.Array:
    """Run one of an agent's networks. It reads observations through the normaliser, if any.

    Args:
        network: the module.
        name: its entry in `params`.
        *inputs: observations [batch, ...], and any second input of the module.
    """
    inputs = Statistics.of(params).standardize(inputs[0]), *inputs[1:]
    if network.torso is not None:
        return torso.apply(network, params, name, *inputs)[0]
    return cast(jax.Array, network.apply({"params": params[name]}, *inputs))


class MLP(nn.Module):
    """Hidden layers and a linear output, named `layer_0`, `layer_1`, ..."""

    hidden: tuple[int, ...]  # the sizes of the hidden layers
    outputs: int  # how many
    activation: str = "relu"  # a name in `ACTIVATIONS`
    output_gain: float | None = None  # given one, weights start orthogonal; else uniform
    layer_norm: bool = False  # before each activation

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """The outputs: [..., outputs].

        Args:
            inputs: [..., inputs].
        """
        sizes, layers = (inputs.shape[-1], *self.hidden, self.outputs), []
        for index, shape in enumerate(itertools.pairwise(sizes)):
            name, is_last = f"layer_{index}", index == len(self.hidden)
            if self.is_initializing():
                gain = self.output_gain if is_last else _hidden_gain(self.output_gain)
                _Weights(gain, self.layer_norm and not is_last, name=name)(*shape)
            layer: PyTree = self.get_variable("params", name)
            norm = (layer["scale"], layer["offset"]) if "scale" in layer else ()
            layers.append((layer["kernel"], layer["bias"], *norm))

        rows = inputs.reshape(-1, sizes[0])
        if fused.MODE.value and fused.covers(self.activation, layers, rows):
            rows = fused.layer_stack(self.activation, layers, rows)
        else:
            rows = rows.astype(jnp.float32) if rows.dtype == bool else rows
            dense = normalized if self.layer_norm else affine
            for layer in layers[:-1]:
                rows = ACTIVATIONS[self.activation](dense(rows, *layer))
            rows = affine(rows, *layers[-1])
        return rows.reshape(*inputs.shape[:-1], self.outputs)


class Network(nn.Module):
    """From observations to outputs: convolutions for images, then an MLP."""

    outputs: int  # how many
    hidden: tuple[int, ...]  # the sizes of the hidden layers
    activation: str = "relu"  # a name in `ACTIVATIONS`
    channels: tuple[int, ...] = ()  # of each 3×3 convolution
    torso: nn.Module | None = None  # the user's own, in place of the hidden layers
    num_states: int = 0  # a scalar observation is one of these, and is read one-hot
    output_gain: float | None = None  # given one, weights start orthogonal; else uniform
    strides: tuple[int, ...] = ()  # of the first convolutions; the others have 1
    layer_norm: bool = False  # before each activation
    first_state: int = 0  # the number of the first of the `num_states`

    @nn.compact
    def __call__(self, observation: jax.Array, extra: jax.Array | None = None) -> jax.Array:
        """The outputs: [batch, outputs].

        Args:
            extra: [batch, size], such as an action, which joins after the convolutions.
        """
        if observation.ndim == 1 and self.num_states:
            observation = observation - self.first_state if self.first_state else observation
            observation = jax.nn.one_hot(observation.astype(int), self.num_states)
        if not (self.torso or self.channels):  # before the cast, which then runs along whole rows
            observation = observation.reshape(len(observation), -1)
        # The fused kernel reads booleans as they are, in a quarter of the bytes.
        as_is = observation.dtype == bool and observation.ndim == 2 and not self.torso
        inputs = observation if as_is else observation.astype(jnp.float32)
        inputs = inputs / 255 if observation.dtype == jnp.uint8 else inputs
        if self.torso:
            inputs = self.torso(inputs)
        elif inputs.ndim == 4:
            inputs = self._convolve(inputs)
        inputs = inputs.reshape(len(inputs), -1)
        if extra is not None:
            inputs = jnp.concatenate([inputs, extra], axis=-1)
        # An action that joins after the user's torso needs hidden layers to mix with it.
        hidden = () if self.torso and extra is None else self.hidden
        options = self.activation, self.output_gain, self.layer_norm
        return MLP(hidden, self.outputs, *options, name="mlp")(inputs)

    def _convolve(self, images: jax.Array) -> jax.Array:
        strides = itertools.chain(self.strides, itertools.repeat(1))
        for index, (channels, stride) in enumerate(zip(self.channels, strides, strict=False)):
            if min(images.shape[1:3]) >= _WINDOW:
                gain, name = _hidden_gain(self.output_gain), f"convolution_{index}"
                weights = _Weights(gain, self.layer_norm, name=name)
                kernel, bias, *norm = weights(_WINDOW**2 * images.shape[-1], channels)
                images = ACTIVATIONS[self.activation](convolve(images, kernel, bias, stride, *norm))
        return images


class _Weights(nn.Module):
    """A layer's kernel and bias: orthogonal with a `gain`, else uniform in ±1/√inputs."""

    gain: float | None
    layer_norm: bool = False  # then also its scale and offset

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> tuple[jax.Array, ...]:
        bound, orthogonal = inputs**-0.5, self.gain is not None
        uniform = functools.partial(jax.random.uniform, minval=-bound, maxval=bound)
        start = nn.initializers.orthogonal(self.gain) if orthogonal else uniform
        kernel = self.param("kernel", start, (inputs, outputs))
        bias = self.param("bias", nn.initializers.zeros if orthogonal else uniform, (outputs,))
        if not self.layer_norm:
            return kernel, bias
        scale = self.param("scale", nn.initializers.ones, (outputs,))
        return kernel, bias, scale, self.param("offset", nn.initializers.zeros, (outputs,))


def _hidden_gain(output_gain: float | None) -> float | None:
    return None if output_gain is None else math.sqrt(2)


def convolve(
    images: jax.Array, kernel: jax.Array, bias: jax.Array, stride: int, *norm: jax.Array
) -> jax.Array:
    """A 3×3 convolution without padding, as the product of each window with `kernel`.

    Under `vmap` that is one batched product, where XLA's own becomes a grouped convolution. That
    is slower on a CPU, and on a GPU its gradient repeats its bits only under XLA's slower options.
    """
    rows, columns = (size - _WINDOW + 1 for size in images.shape[1:3])
    corners = itertools.product(range(_WINDOW), repeat=2)
    shifted = [images[:, i : i + rows : stride, j : j + columns : stride] for i, j in corners]
    windows = jnp.concatenate(shifted, axis=-1)
    dense = normalized if norm else affine
    outputs = dense(windows.reshape(-1, len(kernel)), kernel, bias, *norm)
    return outputs.reshape(*windows.shape[:3], -1)


def normalized(
    inputs: jax.Array, kernel: jax.Array, bias: jax.Array, scale: jax.Array, offset: jax.Array
) -> jax.Array:
    """Layer norm of x W + b (Ba et al., 2016)."""
    if len(kernel) < len(inputs):  # centring the weights centres every row, in less work
        centred = affine(inputs, kernel - kernel.mean(axis=1, keepdims=True), bias - bias.mean())
    else:
        outputs = affine(inputs, kernel, bias)
        centred = outputs - outputs.mean(axis=1, keepdims=True)
    variance = jnp.mean(centred**2, axis=1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + EPSILON) * scale + offset


@jax.custom_jvp  # not `custom_vjp`, which would rule out forward mode
def affine(inputs: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """x W + b, from [batch, inputs] to [batch, outputs]."""
    return inputs @ kernel + bias


@affine.defjvp
def _affine_derivative(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The same derivative, in a form that XLA's CPU backend runs quickly.

    The gradient of W is xᵀ δ. XLA folds that transpose into the product and then leaves it to a
    slower library. Padding the transposed operand keeps it apart, and a row of ones as the padding
    gives the gradient of b from the same product.
    """
    (inputs, kernel, _), (d_inputs, d_kernel, d_bias) = primals, tangents
    if inputs.size > _LARGE or jax.default_backend() != "cpu":
        own = inputs @ d_kernel + d_bias
    elif kernel.shape[1] < min(_THIN, kernel.shape[0]):
        padded = jnp.pad(d_kernel.T, ((0, 1), (0, 0)))
        own = jnp.einsum("oi,bi->ob", padded, inputs)[:-1].T + d_bias
    else:
        padded = jnp.pad(inputs.T, ((0, 1), (0, 0)), constant_values=1)
        own = jnp.einsum("ib,io->bo", padded, jnp.concatenate([d_kernel, d_bias[None]]))
    return affine(*primals), d_inputs @ kernel + own
