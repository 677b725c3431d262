"""Signals in commands that have something to clean up."""

import signal
import sys


def unwind_on_sigterm() -> None:
    """Make it an exception, like Ctrl-C, so that an unfinished folder is removed."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
