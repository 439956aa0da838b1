"""How many threads or processes are worth running. This needs no JAX."""

import os


def cores() -> int:
    """The cores that this process may use, which under a scheduler is not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
