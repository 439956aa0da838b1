"""How long a warm start was trained before, as its stored setting records it. It needs no JAX.

A folder stores `loop.start_from` as `NAME, trained for N steps (sha256 DIGEST)`. Folders of
version 0.1.0 lack the steps.
"""

import re
from typing import NamedTuple

_LABEL = re.compile(r"(.*?)(?:, trained for (\d+) steps)? \(sha256 (\w+)\)", re.DOTALL)


class WarmStart(NamedTuple):
    name: str = ""
    steps: int | None = 0  # including those of its own warm start. None if they are not known
    digest: str = ""

    @classmethod
    def parse(cls, label: str | None) -> "WarmStart":
        """Read a stored `loop.start_from`. Without one, there were 0 earlier steps."""
        if not (found := _LABEL.fullmatch(label or "")):
            return cls()
        return cls(found[1], int(found[2]) if found[2] else None, found[3])


def with_steps(name: str, steps: int, start_from: str | None) -> str:
    """The name of policies that were trained for `steps`, with this stored `loop.start_from`."""
    earlier = WarmStart.parse(start_from).steps
    return name if earlier is None else f"{name}, trained for {earlier + steps} steps"
