"""A rack in a process of its own, so that slow simulators use every core.

`multiprocessing` would either fork JAX's threads or run the user's script again. So a worker is a
plain subprocess, which reads pickled calls from its standard input until that is closed.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle
import numpy as np

from espjax.errors import EspjaxError
from espjax.simulators.examination import Findings, probe
from espjax.simulators.rack import Rack
from espjax.simulators.simulator import Simulator

_SECONDS_TO_CLOSE = 5
_ONE_CORE = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Worker:
    """Any thread may call it. The calls are answered in turn."""

    def __init__(self, findings: Findings) -> None:
        environment = os.environ | _ONE_CORE | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        self._thread = ThreadPoolExecutor(1)
        # It is true if the simulator can be made there, and gives the same steps as it does here.
        self.is_fit = self._thread.submit(self._greet, findings)

    def call(self, method: str, *arguments: Any) -> Future:
        """Call a method of its `Rack`."""
        return self._thread.submit(self._exchange, (method, arguments))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        try:
            self._process.wait(_SECONDS_TO_CLOSE if self.is_fit.done() else 0)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._thread.shutdown()
        self._process.stdout.close()

    def _greet(self, findings: Findings) -> bool:
        try:
            outcomes = self._exchange(cloudpickle.dumps(findings.blueprint))
        except Exception:  # The simulators then stay in the main process.
            return False
        return np.array_equal(outcomes, findings.outcomes, equal_nan=True)

    def _exchange(self, message: Any) -> Any:
        try:
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            raise EspjaxError(f"A simulator ended its process, with the status {status}.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve() -> None:
    # The main process decides when to stop, and what a simulator prints must not reach the pipe.
    for name in {"SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"} & vars(signal).keys():
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers, rack = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)
    answer: Any
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            message = pickle.load(sys.stdin.buffer)
            try:
                if rack:
                    answer = getattr(rack, message[0])(*message[1])
                else:
                    blueprint = pickle.loads(message)
                    rack = stack.enter_context(contextlib.closing(Rack(blueprint)))
                    with (simulator := Simulator(blueprint)).env:
                        answer = probe(simulator)
            except Exception as error:
                answer = _with_traceback(error)
            answers.write(pickle.dumps(answer))
            answers.flush()


def _with_traceback(error: Exception) -> Exception:
    """The error in a form that survives pickling, which would drop its traceback."""
    text = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(f"It was raised in a simulator's own process:\n{text}")
    return error


if __name__ == "__main__":
    _serve()
