"""What this process has to compute with."""

import dataclasses
import functools
import importlib.metadata
import itertools
import os
import platform
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ClassVar

import jax
import psutil

from espjax import __version__
from espjax._jax.cores import cores
from espjax.envs import suites
from espjax.errors import InputError

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "gymnax", "numpy")
# Variables with which a user can ask for the CPU.
_HIDING = (("JAX_PLATFORMS", "cpu"), ("CUDA_VISIBLE_DEVICES", ""))
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroup versions 2 and 1
_A_YEAR_MS, _barriers = 365 * 86_400_000, itertools.count()


@dataclasses.dataclass(frozen=True)
class Machine:
    devices: tuple[jax.Device, ...]
    threads: int  # calls under way at once: the cores of a lone CPU device, else one for each
    host: ClassVar[str] = "this host"  # as messages call it

    @classmethod
    def local(cls) -> "Machine":
        devices = tuple(jax.local_devices())
        lone_cpu = len(devices) == 1 and devices[0].platform == "cpu"
        return cls(devices, cores() if lone_cpu else len(devices))

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @functools.cached_property
    def host_memory(self) -> int:
        return min([psutil.virtual_memory().total, *memory_limits(), *_left_by_ulimit()])

    @functools.cached_property
    def memory(self) -> int | None:
        """The bytes that one wave may use, on the host or on one accelerator, if that is known."""
        if self.is_cpu:
            return self.host_memory
        limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in self.devices]
        return min(limits) or None

    def check_allocation(self, gpus_asked: bool = False) -> None:
        """Refuse to train on the CPU in a GPU job, as JAX would with only a warning."""
        allocated = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
        hiding = [f"{name}={value}" for name, value in _HIDING if os.environ.get(name) == value]
        if self.is_cpu and (gpus_asked or (allocated and not hiding)):
            other = f"Unset {hiding[0]}" if hiding else "Install espjax with a CUDA extra"
            raise InputError(
                f"This job has a GPU, but JAX sees only the CPU. {other}, or ask for no GPU."
            )

    def __str__(self) -> str:
        if self.is_cpu and len(self.devices) == 1:
            return f"{self.threads} CPU core{'s' * (self.threads > 1)}"
        return f"{len(self.devices)} × {self.devices[0].device_kind}"


def wait_for_hosts() -> None:
    """Wait until every process of `jax.distributed` has come here, or one has died.

    Shards can end days apart. JAX's barrier at exit ends all of them after five minutes, and its
    `shutdown_timeout_seconds` does not reach the client, so this needs the client itself.
    """
    from jax._src.distributed import global_state

    client: Any = global_state.client
    name, passed = f"espjax-{next(_barriers)}", Future[None]()

    def wait() -> None:
        try:
            passed.set_result(client.wait_at_barrier(name, _A_YEAR_MS))
        except Exception as error:
            passed.set_exception(error)

    threading.Thread(target=wait, daemon=True).start()  # so that Ctrl-C is heard
    passed.result()


def separate_cpu() -> jax.Device | None:
    """The CPU, where JAX has one beside its default device."""
    platforms = jax.config.values["jax_platforms"] or "cpu"
    is_separate = jax.default_backend() != "cpu" and "cpu" in platforms
    return jax.local_devices(backend="cpu")[0] if is_separate else None


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """The limits, in bytes, that a container or a scheduler sets on this process's cgroups."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, kind, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents) if kind in _LIMIT_FILES else ():
            path = root / "sys/fs/cgroup" / kind / level / _LIMIT_FILES[kind]
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
                yield int(limit)


def _left_by_ulimit() -> Iterator[int]:
    """What `ulimit -v` and `-d` leave. They count address space, of which JAX holds gigabytes."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(0, limit - taken)


def versions(envs: Iterable[str] = ()) -> dict[str, str]:
    """The versions of Python, of the packages that training uses, and of these `envs`' suites."""
    named = {name.partition("/")[0] for name in envs}
    used = [suite for suite in suites.EXAMPLES if suite in named and suites.is_installed(suite)]
    found = {name: _version(name) for name in (*_PACKAGES, *used)}
    return {"python": platform.python_version(), "espjax": __version__, **found}


_version = functools.cache(importlib.metadata.version)
