"""Pictures of recorded episodes, from a simulator's own `render`."""

import logging
import weakref

import numpy as np

from espjax.simulators.examination import Findings
from espjax.simulators.simulator import Simulator


class Viewer:
    """It has a simulator of its own, so a later step of the same episode needs no replay."""

    def __init__(self, findings: Findings) -> None:
        self._simulator, self._works = Simulator(findings.blueprint), findings.can_render
        self._seed, self._log = -1, np.zeros(0)
        weakref.finalize(self, self._simulator.env.close)

    def picture(self, seed: int, log: np.ndarray) -> np.ndarray | None:
        """[height, width, 3], or None if the simulator cannot render here."""
        if not self._works:
            return None
        simulator, taken = self._simulator, len(self._log)
        outcome = np.zeros(simulator.blueprint.size, np.float32)
        if seed != self._seed or not np.array_equal(log[:taken], self._log):
            simulator.reset(seed, outcome)
            taken = 0
        simulator.follow(log[taken:], outcome)
        self._seed, self._log = seed, log
        try:
            return simulator.render()
        except Exception as error:  # It may lack pygame, or a display.
            self._works = False
            logging.getLogger("espjax").warning(
                f"{simulator}.render failed, so its observations are shown instead: {error}"
            )
            return None
