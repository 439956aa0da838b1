"""Gymnasium environments as a pure function of their past. Nothing here imports JAX.

An episode is its seed, and the action and the random noise of each step. Live simulators are only a
cache of such episodes: one that is missing is played again from its seed.
"""

import atexit
from typing import Any

caches: set[Any] = set()  # those that hold simulators now


def are_open() -> bool:
    return bool(caches)


@atexit.register
def close() -> None:
    """Close every live simulator. Any later step makes the ones that it needs anew."""
    for cache in [*caches]:
        cache.close()
