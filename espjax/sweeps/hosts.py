"""Many hosts as one job of `jax.distributed`. Each trains a shard on its own devices."""

import atexit
import contextlib
import os
import re
import sys
from collections.abc import Iterator

import jax

from espjax.errors import InputError
from espjax.store.folder import Shard


@contextlib.contextmanager
def joined(coordinator: str, shard: Shard) -> Iterator[None]:
    """Join the other shards within this block, which must begin before gymnax is imported.

    JAX's detection of a cluster is off, because it may query a cloud's metadata service. Shard 0
    listens only on the coordinator's address, unless `JAX_COORDINATOR_BIND_ADDRESS` gives another.
    Each process waits for the others, however long they take. Hosts without a shared file system
    each store their own runs.
    """
    found = re.fullmatch(r"[\w.:\[\]-]+:(\d{1,5})", coordinator)
    if not (found and 0 < int(found[1]) < 2**16):
        raise InputError(f"The coordinator {coordinator!r} is not HOST:PORT, such as node1:29500.")
    jax.config.update("jax_enable_preemption_service", False)  # SIGTERM is ours to handle
    jax.distributed.initialize(
        coordinator,
        num_processes=shard.total,
        process_id=shard.number,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface.
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
    )
    try:
        yield
    except BaseException:
        atexit.register(_leave)  # JAX's own exit handler would wait five minutes for the others
        raise
    jax.distributed.shutdown()


def _leave() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
