"""The broker and the server as processes that cannot outlive the demo."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sealgate.errors import SealgateError

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 60
_LINES_QUOTED = 8


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    output: Path

    def require_running(self) -> None:
        if (code := self.process.poll()) is not None:
            lines = self.output.read_text(errors="replace").splitlines()[-_LINES_QUOTED:]
            raise SealgateError(
                "\n    ".join([f"the {self.name} ended with status {code}", *lines]),
                next_step=f"Its whole output is in {self.output}.",
            )


@contextmanager
def child(name: str, arguments: list[str], output: Path) -> Iterator[Child]:
    prctl = ctypes.CDLL(None).prctl
    with output.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sealgate_server", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            # Ctrl-C reaches only the demo, which stops the server first, so that the broker gets its log.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
    try:
        yield Child(name, process, output)
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
