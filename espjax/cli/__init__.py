"""The command line."""

import signal


def main() -> None:
    # Ctrl-C ends the process at once. As an exception it can be swallowed by an import or by the
    # garbage collector, and has to wait for XLA. Training puts it off until it has saved.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from espjax.cli.commands import run

    run()
