"""Runs the start-up probes beside an engine.

Their process imports torch while the engine loads. It touches the GPU only once the engine has sized its
memory and is idle, and it is gone before the first request.
"""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from sealgate.errors import SealgateError
from sealgate_server.config.engine import EngineConfig
from sealgate_server.engine import settings, warden
from sealgate_server.engine.account import switch_to_engine
from sealgate_server.overhead import live_probe_program as program
from sealgate_server.overhead.setup import GRAPH_KERNELS, LARGE_COPY_BYTES, SMALL_COPY_BYTES, ProbeTimings

NO_HOME = Path("/nonexistent")

_SHARE_OF_START = 0.08
_SHORTEST_LIMIT_SECONDS = 2.0
_LONGEST_LIMIT_SECONDS = 30.0
_EXIT_SECONDS = 0.2

_log = logging.getLogger("sealgate.overhead")


class ProbeRun:
    """Create it as the engine starts, and always `close` it. Nothing here raises for a failed probe."""

    def __init__(self, config: EngineConfig, *, confidential_gpus: bool) -> None:
        self._began = time.monotonic()
        self._process: subprocess.Popen[bytes] | None = None
        self._talking = False
        if config.device != "cuda" or config.url is not None:
            return
        python, sizes = settings.interpreter(config), (GRAPH_KERNELS, SMALL_COPY_BYTES, LARGE_COPY_BYTES)
        try:
            as_engine = [sys.executable, "-I", "-S", warden.__file__, json.dumps(switch_to_engine(config))]
            # As text, since our files may be closed to the engine's user.
            self._process = subprocess.Popen(
                [*as_engine, str(python), "-c", Path(program.__file__).read_text(), *map(str, sizes)],
                cwd=python.parent,  # `-c` imports from it
                env=settings.environment(config, NO_HOME, confidential_gpus=confidential_gpus),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except (OSError, SealgateError) as error:
            _log.warning("the probes did not start", extra={"fields": {"error": str(error)}})

    async def timings(self) -> ProbeTimings:
        """Those that finish within the time limit."""
        if (process := self._process) is None:
            return ProbeTimings()
        began = time.monotonic()
        share = _SHARE_OF_START * (began - self._began)
        limit = min(_LONGEST_LIMIT_SECONDS, max(_SHORTEST_LIMIT_SECONDS, share))
        self._talking = True
        timings = _parse(await asyncio.to_thread(self._talk, process, limit))
        fields: dict[str, object] = {"seconds": round(time.monotonic() - began, 3), "limit": round(limit, 3)}
        if missing := [name for name, seconds in timings if seconds is None]:
            fields |= {"missing": missing, "status": process.returncode}
            _log.warning("some probes failed; serving without them", extra={"fields": fields})
        else:
            _log.info("probes done", extra={"fields": fields})
        return timings

    def _talk(self, process: subprocess.Popen[bytes], limit: float) -> bytes:
        try:
            return process.communicate(f"{limit}\n".encode(), limit)[0]
        except subprocess.TimeoutExpired as late:
            self._kill(process)
            # A process that hangs in the driver can outlast even a kill, and serving must not wait for it.
            threading.Thread(target=process.communicate, daemon=True).start()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            return late.output or b""

    def close(self) -> None:
        if process := self._process:
            self._kill(process)
            if not self._talking:
                threading.Thread(target=process.communicate, daemon=True).start()

    @staticmethod
    def _kill(process: subprocess.Popen[bytes]) -> None:
        if process.returncode is None:  # until it is reaped, its id is no one else's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _parse(output: bytes) -> ProbeTimings:
    found: dict[str, float] = {}
    for line in output.decode(errors="replace").split("\n")[:-1]:  # the last may be cut short
        with suppress(ValueError, ValidationError):
            mark, name, seconds = line.split()
            if mark == program.MARK:
                found |= ProbeTimings.model_validate({name: seconds}).model_dump(exclude_none=True)
    return ProbeTimings.model_validate(found)
