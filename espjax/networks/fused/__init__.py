"""A stack of dense layers as one GPU kernel forwards and one backwards."""

from contextlib import AbstractContextManager

import jax

_ENABLED = jax.make_user_context(False)


def using_kernel(enabled: bool) -> AbstractContextManager:
    """Networks that this thread traces within the context use the kernel, or do not."""
    return _ENABLED(enabled)
