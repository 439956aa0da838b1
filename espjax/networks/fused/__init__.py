"""A stack of dense layers as one GPU kernel forwards and one backwards.

It is an ordinary function with a reverse-mode derivative, and `vmap` gives each seed its own
blocks of threads. The kernels are imported on use, since they load JAX's GPU compiler.

It reads float32 parameters as they are stored, so runs open and act anywhere, and booleans as
bytes. Each factor of a product is split into two bfloat16 numbers, and three products on the
tensor cores are summed in float32. That keeps 16 significant bits, where XLA's default keeps 11,
and all of float32's range. The backward pass keeps the slopes of `tanh` and `swish`, and layer
norm's standardised values, in float16.
"""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from espjax.networks.fused.stack import Layers, Use, sizes_of

MODE = jax.make_user_context(False)  # part of the key under which `jit` keeps a trace
_MIN_BATCH, _MAX_WIDTH, _MAX_HIDDEN = 32, 256, 3


def using_kernel(enabled: bool) -> contextlib.AbstractContextManager:
    """A context within which the networks that this thread traces use the kernel, or do not.

    Training chooses for itself. In a loop of your own the kernel is off unless you enter this,
    which makes no check of the device or of the results.

    Args:
        enabled: Whether the stacks that the kernel covers take it.

    Returns:
        The context manager.
    """
    return MODE(bool(enabled))


class _Record:
    """A mode that equals no earlier one, so that no cached trace hides a use."""

    def __init__(self) -> None:
        self.uses: set[Use] = set()


@contextlib.contextmanager
def recording() -> Iterator[set[Use]]:
    """As `using_kernel(True)`, and gives a set that collects the kernels that are traced."""
    record = _Record()
    with MODE(record):
        yield record.uses


def runs_on(device: jax.Device) -> bool:
    """Whether this is a Hopper card. Only those have the kernel's tensor core instructions."""
    return device.platform == "gpu" and device.compute_capability == "9.0"


def covers(activation: str, layers: Layers, inputs: jax.Array) -> bool:
    """Whether the kernel takes these layers on inputs [batch, inputs]."""
    from espjax.networks.fused import block

    sizes = sizes_of(layers)
    return (
        activation in block.ACTIVATIONS
        and 1 <= len(sizes[1:-1]) <= _MAX_HIDDEN
        and max(sizes[1:-1]) <= _MAX_WIDTH
        and len(inputs) >= _MIN_BATCH
        and inputs.shape[1] == sizes[0]
        and max(len(inputs), _MAX_WIDTH) * max(sizes) < 2**30  # offsets have 32 bits
        and inputs.dtype in (jnp.float32, jnp.bool)
        and all(array.dtype == jnp.float32 for array in jax.tree.leaves(layers))
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def layer_stack(activation: str, layers: Layers, inputs: jax.Array) -> jax.Array:
    """Hidden layers and a linear output: [batch, inputs] to [batch, outputs]."""
    from espjax.networks.fused import kernels

    return kernels.forward(_use(activation, layers, inputs), layers, inputs)


def _forward(
    activation: str, layers: Layers, inputs: jax.custom_derivatives.CustomVJPPrimal
) -> tuple:
    values = jax.custom_derivatives.custom_vjp_primal_tree_values((layers, inputs))
    # Residuals are pytrees, so their structure says whether the inputs need a gradient.
    return layer_stack(activation, *values), (*values, () if inputs.perturbed else None)


def _backward(activation: str, residuals: tuple, cotangents: jax.Array) -> tuple:
    from espjax.networks.fused import kernels

    if isinstance(cotangents, jax.custom_derivatives.SymbolicZero):
        return None, None
    layers, inputs, wanted = residuals
    use = _use(activation, layers, inputs, backward=True, of_inputs=wanted is not None)
    return kernels.backward(use, layers, inputs, cotangents)


layer_stack.defvjp(_forward, _backward, symbolic_zeros=True)


def _use(activation: str, layers: Layers, inputs: jax.Array, **gives: bool) -> Use:
    kinds = {"binary": inputs.dtype == bool, "layer_norm": len(layers[0]) > 2}
    use = Use(activation, sizes_of(layers), len(inputs), **kinds, **gives)
    if isinstance(MODE.value, _Record):
        MODE.value.uses.add(use)
    return use
