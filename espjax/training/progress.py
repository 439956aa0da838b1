"""Progress on standard error: a bar in a terminal or notebook, plain lines in a file."""

import datetime
import math
import time

import rich.console
import rich.progress

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, total: int, shown: bool) -> None:
        self._total, self._done = total, 0
        self._timed_steps, self._timed_seconds, self._return = 0, 0.0, math.nan
        self._console = rich.console.Console(stderr=True, quiet=not shown, markup=False)
        self._live = self._console.is_terminal or self._console.is_jupyter
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            "{task.description}",
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not (shown and self._live),
        )
        self._task = self._bar.add_task("compiling", total=total)
        self._last_line, self._timed_until = time.monotonic(), 0.0

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._timed_steps:
            self.say(self._status())

    def say(self, line: str) -> None:
        self._console.print(line, highlight=False, soft_wrap=True)

    def evaluated(self, mean_return: float) -> None:
        self._return = mean_return

    def resumed(self, steps: int) -> None:
        self._done += steps

    def advanced(self, steps: int, began: float) -> None:
        """Count steps over all runs. The chunks of several devices overlap in time."""
        now = time.perf_counter()
        self._done += steps
        self._timed_steps += steps
        self._timed_seconds += now - max(began, self._timed_until)
        self._timed_until = now
        self._bar.update(self._task, completed=self._done, description=self._status())
        if not self._live and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(self._status())

    def _status(self) -> str:
        rate = self._timed_steps / self._timed_seconds
        left = datetime.timedelta(seconds=round((self._total - self._done) / rate))
        score = "" if math.isnan(self._return) else f"  return {self._return:,.5g}"
        return f"{self._done * 100 // self._total:3d}%  {rate:,.0f} steps/s  {left} left{score}"
