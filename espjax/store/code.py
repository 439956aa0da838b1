"""What a folder remembers of the code that made its runs. Reading it needs no JAX."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

# The programs, each building on those before it, and where to look if one has changed.
PROGRAMS = {
    "reset": "the environment's reset",
    "step": "the environment's step",
    "shaping": "the shaping of rewards",
    "features": "the features",
    "init": "the agent's network or its init",
    "act": "the agent's network or how it acts",
    "update": "the agent's loss, optimiser or update",
    "loop": "the training loop, or what the agent or the environment keeps or reports",
}
OF_THE_TASK = ("reset", "step")
OF_A_POLICY = (*OF_THE_TASK, "shaping", "features", "init", "act")
_ROUNDING = 3e-3  # as a share of the size of a probe's results


class Code(NamedTuple):
    """The programs of some of a plan's configs."""

    configs: list[int]  # The probes were taken with the settings of the first.
    digests: dict[str, dict[str, str]]  # by the versions that traced them, and then by program
    # By program, for each group of its results, their size and three weighted sums. Runs that are
    # only in memory have none.
    probes: dict[str, list[list[float]]]

    def first_difference(self, other: "Code", programs: Collection[str] = PROGRAMS) -> str | None:
        """The first of these programs that is known to compute something else in `other`.

        Digests decide where the same versions traced both. Probes decide wherever both have them.
        """
        shared = [(self.digests[v], other.digests[v]) for v in self.digests if v in other.digests]
        for name in (name for name in PROGRAMS if name in programs):
            if any(then.get(name) != now.get(name) for then, now in shared):
                return name
            probed = name in self.probes and name in other.probes
            if probed and not _agree(self.probes[name], other.probes[name]):
                return name
        return None


def _agree(*probes: list[list[float]]) -> bool:
    then, now = (np.reshape(results, (-1, 4)) for results in probes)
    room = np.nan_to_num(_ROUNDING * then[:, :1])
    return then.shape == now.shape and np.allclose(now, then, _ROUNDING, room, equal_nan=True)
