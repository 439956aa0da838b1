"""Settings whose values are arrays from a file. A run folder keeps only their name and digest."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import flax.struct
import numpy as np

from espjax.errors import InputError
from espjax.settings import Rule

_LABEL = re.compile(r".* \(sha256 [0-9a-f]{16}\)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class DataFile:
    """Arrays, compared by their label. A value that was restored from a run folder has none."""

    reader: ClassVar[str]  # names the function that reads such a file, for messages

    label: str  # NAME (sha256 DIGEST)
    arrays: Mapping[str, np.ndarray] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )

    @classmethod
    def named(cls, name: str, arrays: Mapping[str, np.ndarray], **more: Any) -> Self:
        digest = hashlib.sha256()
        for field, array in sorted(arrays.items()):
            digest.update(f"{field}{len(array)}".encode() + array.tobytes())
        return cls(f"{name} (sha256 {digest.hexdigest()[:16]})", arrays, **more)

    @property
    def name(self) -> str:
        return self.label.rpartition(" (")[0]

    def needed(self) -> Mapping[str, np.ndarray]:
        """The arrays, or an error that asks for the file again."""
        if self.arrays is None:
            raise InputError(
                f"A run folder does not hold {self.label}; to train with it, give that file again."
            )
        return self.arrays

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        """The label, which is what a run folder stores for this value."""
        return np.array(self.label)


@dataclasses.dataclass(frozen=True)
class _FileRule(Rule):
    @property
    def wanted(self) -> str:
        return "a path, or none"

    def read(self, path: str, value: Any) -> Any:
        if value is None or isinstance(value, self.kind):
            return value
        if isinstance(value, str) and value.strip().lower() == "none":
            return None
        if isinstance(value, str) and _LABEL.fullmatch(value):
            return self.kind(value)
        assert issubclass(self.kind, DataFile)
        raise InputError(
            f"{path}={value!r:.60} has not been read. Name the file in --set, [set] or "
            f"preset(changes=...), or pass what {self.kind.reader}(PATH) returns."
        )


def file_setting(kind: type[DataFile], doc: str) -> Any:
    rule = _FileRule(kind, doc, optional=True)
    return flax.struct.field(pytree_node=False, default=None, metadata={"rule": rule})
