"""A job writes only while its folders are the ones that it claimed.

A claim is a lock file that the job keeps open. If that path later leads nowhere, or to another
file, the folder was removed, renamed or replaced, and may be another job's by now.
"""

import contextlib
import contextvars
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path

from espjax.errors import StoreError

# For each folder that this thread has claimed, the path and identity of its lock file.
_CLAIMS = contextvars.ContextVar[Mapping[Path, tuple[Path, os.stat_result]]](
    "claims", default=types.MappingProxyType({})
)


@contextlib.contextmanager
def owning(folder: Path, lock: Path) -> Iterator[None]:
    """Inside, `check` watches this folder. The caller holds `lock` open all the while."""
    token = _CLAIMS.set({**_CLAIMS.get(), folder: (lock, lock.stat())})
    try:
        yield
    finally:
        _CLAIMS.reset(token)


def check() -> None:
    """Raise `StoreError` if this job has lost a folder."""
    for folder, (lock, claimed) in _CLAIMS.get().items():
        try:
            kept = os.path.samestat(lock.stat(), claimed)
        except (FileNotFoundError, NotADirectoryError):
            kept = False
        except OSError as error:
            raise StoreError(f"Cannot reach {folder} any more: {error.strerror}.") from error
        if not kept:
            raise lost(folder)


def lost(folder: Path) -> StoreError:
    return StoreError(
        f"{folder} was removed, renamed or replaced while this job trained in it, so the job has "
        "stopped and writes nothing more. If it was renamed, repeat the command with its new name."
    )
