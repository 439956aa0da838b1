"""Putting off a request to stop until a checkpoint is written."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Slurm warns with SIGUSR1 by convention, and submitit asks it for SIGUSR2.
_STOPS = [
    getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, n)
]


class Stopped(KeyboardInterrupt):
    """The runs are saved and unfinished, and the signal's own handler let the process live."""


@contextlib.contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """Inside, a stop signal only sets the event. On leaving, it gets the handler it had before.

    A second Ctrl-C leaves at once, without saving.
    """
    asked, received = threading.Event(), []
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        asked.set()

    previous = {number: signal.signal(number, note) for number in _STOPS}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if signal.SIGINT in received and previous[signal.SIGINT] is signal.SIG_DFL:
            # Otherwise the exit after an exception would wait for XLA.
            signal.raise_signal(signal.SIGINT)
    for number in dict.fromkeys(received):  # submitit ignores SIGTERM, and requeues on SIGUSR2
        signal.raise_signal(number)
    if received:
        raise Stopped
