"""Settings that name files: demonstrations, answers, and the stored policies to start from."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from espjax.goals.data_file import DataFile
from espjax.inputs import policies
from espjax.store import answers, demonstrations

_READERS: dict[str, Callable[[Any], DataFile]] = {
    "loop.demonstrations": demonstrations.read,
    "loop.answers": answers.read,
    "loop.start_from": policies.stored_policies,
}


def with_files_read(changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes`, in which a path to demonstrations, answers or runs is replaced by their data."""

    def read(path: str, value: Any) -> Any:
        named = isinstance(value, str | os.PathLike) and str(value).strip().lower() != "none"
        return _READERS[path](value) if named and path in _READERS else value

    return {path: read(path, value) for path, value in changes.items()}
