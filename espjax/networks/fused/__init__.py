"""A stack of dense layers as one GPU kernel forwards and one backwards.

`layer_stack` is an ordinary function with a reverse-mode derivative. Under `vmap`, each seed gets
its own thread blocks. The kernels are imported on first use, because they load JAX's GPU compiler.

The kernels read the usual float32 parameters, so a run can be opened on any device. They read
boolean inputs as bytes. Each factor of a matrix product is split into two bfloat16 numbers, and
three tensor-core products are summed in float32. That keeps 16 significant bits, where XLA's
default keeps 11, and all of float32's range. The backward pass stores the slopes of `tanh` and
`swish`, and layer norm's standardised values, in float16.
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
    """A context that turns the kernel on or off for the networks that this thread traces.

    espjax's own training decides by itself. In a loop of your own, the kernel is off unless you
    enter this context, which checks neither the device nor the results.
    """
    return MODE(bool(enabled))


class _Record:
    """A value of `MODE` that collects uses. Each is unique, so `jit` traces again under it."""

    def __init__(self) -> None:
        self.uses: set[Use] = set()


@contextlib.contextmanager
def recording() -> Iterator[set[Use]]:
    """Like `using_kernel(True)`, but yields a set that collects each kernel that is traced."""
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
    # A flag would become a tracer, so () or None says whether the inputs need a gradient.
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
