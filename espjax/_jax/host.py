"""Calling plain Python from a compiled program, and getting its errors back out."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

_halted = threading.Event()
_raised: list[BaseException] = []


def call(fn: Callable, like: Sequence[jax.ShapeDtypeStruct], *arrays: jax.Array) -> list[jax.Array]:
    """The results of `fn`, which takes and gives NumPy arrays that all start with [rows].

    The `arrays` and the shapes in `like` are those of one row. All the `vmap`s around the call make
    a single batch. `fn` must be pure, and must not keep its arguments.
    """
    first_axes = arrays[0].ndim

    def on_rows(*given: Any) -> list[np.ndarray]:
        given = tuple(map(np.asarray, given))
        leading = given[0].shape[: given[0].ndim - first_axes]
        try:
            if _halted.is_set():
                raise KeyboardInterrupt
            results = fn(*[array.reshape(-1, *array.shape[len(leading) :]) for array in given])
        except BaseException as error:
            _raised[:] = _raised or [error]
            raise
        return [each.reshape(leading + one.shape) for each, one in zip(results, like, strict=True)]

    def in_place(_: Any, results: Any, *given: Any) -> None:
        for buffer, result in zip(results, on_rows(*given), strict=True):
            np.asarray(buffer)[...] = result

    # A `pure_callback` copies its arrays. That takes 80 µs, where a CPU's own buffers take 4.
    return jax.lax.platform_dependent(
        *arrays,
        cpu=buffer_callback(in_place, [*like], vmap_method="broadcast_all"),
        default=functools.partial(jax.pure_callback, on_rows, [*like], vmap_method="broadcast_all"),
    )


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """Raise what a called function raised, with its traceback, in place of JAX's account of it."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (_raised and "callback" in str(error).lower()):
            raise
        raise _raised.pop() from None


@contextlib.contextmanager
def halting() -> Iterator[None]:
    """Inside, every program that is under way fails at its next call."""
    _halted.set()
    try:
        yield
    finally:
        _halted.clear()
        _raised.clear()


def _is_news(record: logging.LogRecord) -> bool:
    """JAX would log each of those errors as well."""
    return not (record.exc_info and record.exc_info[1] in _raised)


logging.getLogger("jax._src.callback").addFilter(_is_news)
