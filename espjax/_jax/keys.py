"""Random keys, folded from (seed, stream, iteration).

No key is carried from one iteration to the next, so chunk length, evaluation and the
other seeds of a sweep never change a run's random numbers.

JAX's own generators run their cipher at every `split` and `fold_in`. In a small training
step that is a third of the kernels, to compile and to launch. Here deriving a key only hashes
its path into 64 bits, as DotMix does (Leiserson et al., 2012), and the cipher, Philox-2x32-10
(Salmon et al., 2011), runs once, where numbers are drawn.
"""

import enum
import functools
import math
from typing import Any

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np

# Odd, and different for the two words of a key, so that the words are independent hashes.
_PATH_FACTORS = np.array([0x7FEB352D, 0x846CA68B], np.uint32)
_INDEX_FACTORS = np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32)
_PHILOX_FACTOR, _PHILOX_STEP = np.uint32(0xD256D193), np.uint32(0x9E3779B9)


class Stream(enum.IntEnum):
    INIT = 0
    TRAIN = 1
    EVALUATE = 2
    INSPECT = 3  # explanations, audits and recordings of a trained agent


def stream_key(seed: int | jax.Array, stream: Stream) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed, impl=_GENERATOR), int(stream))


def standard_key(key: jax.Array) -> jax.Array:
    """A Threefry key drawn from any key. Some samplers, such as Poisson's, accept no other."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def as_threefry(key: jax.Array) -> jax.Array:
    """One of our keys as a standard one with the same words, which costs nothing.

    Every agent is given such keys, since a user's method may need them. Our own methods turn them
    back with `fast_key`, so overriding a method changes no random number.
    """
    return _rewrapped(key, _GENERATOR, "threefry2x32")


def fast_key(key: jax.Array) -> jax.Array:
    """A standard key as one that is quicker to split and to draw from, with other numbers."""
    return _rewrapped(key, "threefry2x32", _GENERATOR)


def _rewrapped(key: jax.Array, given: Any, wanted: Any) -> jax.Array:
    if jax.random.key_impl(key) != given:
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=wanted)


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def key_for(user: Any, key: jax.Array) -> jax.Array:
    """The key to hand to a function: a standard one, unless it is espjax's own."""
    return key if is_ours(user) or jax.random.key_impl(key) != _GENERATOR else standard_key(key)


def is_ours(code: Any) -> bool:
    while isinstance(code, functools.partial):
        code = code.func
    return (getattr(code, "__module__", None) or "").partition(".")[0] == "espjax"


def philox(key: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Encrypt a counter of two 32-bit words with a key of one."""
    # XLA's own operation fails to compile for several devices, and is tested only on a CPU.
    lone_cpu = [device.platform for device in jax.devices()] == ["cpu"]
    high = jax.lax.mulhi if lone_cpu else high_word
    # JAX traces this again for each shape that it lowers, and `lax` traces faster than operators.
    for _ in range(10):
        mixed = jax.lax.bitwise_xor(high(first, _PHILOX_FACTOR), second)
        first, second = jax.lax.bitwise_xor(mixed, key), jax.lax.mul(first, _PHILOX_FACTOR)
        key = jax.lax.add(key, _PHILOX_STEP)
    return first, second


def high_word(x: jax.Array, factor: np.uint32) -> jax.Array:
    """The upper 32 bits of a product, from products of 16-bit halves."""
    low, high, small, large = x & 0xFFFF, x >> 16, factor & 0xFFFF, factor >> 16
    middle = high * small + (low * small >> 16)
    return high * large + (middle >> 16) + ((middle & 0xFFFF) + low * large >> 16)


def _child(words: jax.Array, index: jax.Array) -> jax.Array:
    index = jnp.asarray(index).astype(jnp.uint32)[..., None] + 1
    return (words ^ words >> 15) * _PATH_FACTORS + index * _INDEX_FACTORS


def _counters(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _bits(words: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    first, second = philox(words[0], _counters(shape), words[1])
    if width == 64:
        return first.astype("uint64") << 32 | second
    return (first ^ second).astype(f"uint{width}")


_GENERATOR = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _child(_PATH_FACTORS, seed),  # type: ignore[arg-type]
    split=lambda words, shape: _child(words, _counters(shape)),
    fold_in=_child,  # type: ignore[arg-type]
    random_bits=jax.jit(_bits, static_argnums=(1, 2)),
    name="hashed_philox",
    tag="hphx",
)
