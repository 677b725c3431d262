"""Large bodies are rebuilt in a child process. In a thread, the parser would hold the GIL against streams."""

import asyncio
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

from sealgate_server.engine.upstream import ModelLimits
from sealgate_server.gateway.bodies import Prepared, Preparer
from sealgate_server.gateway.errors import ApiError, internal_error, overloaded
from sealgate_server.gateway.routes import ROUTES, Route
from sealgate_server.gateway.slots import Slots
from sealgate_server.process import keep_memory_private

# Up to these, a body takes a few milliseconds at worst.
_MAX_SMALL_BYTES = 256 << 10
_MAX_SMALL_PARTS = 1000
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import work; work()"


def is_small(raw: bytes) -> bool:
    return len(raw) <= 2 * _MAX_SMALL_PARTS or (
        len(raw) <= _MAX_SMALL_BYTES and raw.count(b"{") + raw.count(b",") // 10 <= _MAX_SMALL_PARTS
    )


class BodyWorker:
    """One body at a time, so that only one exists in parsed form. Tenants take turns."""

    def __init__(self, preparer: Preparer, turns: Slots) -> None:
        self._preparer = preparer
        self._turns = turns
        self._pipes = ThreadPoolExecutor(1, "large-bodies")  # the only thread that starts or talks to it
        self._child: subprocess.Popen[bytes] | None = None

    async def prepare(
        self, tenant: str, route: Route, raw: bytes, key_hash: str, limits: ModelLimits | None
    ) -> Prepared:
        await self._turns.acquire(tenant)
        try:
            job = (self._preparer, route.path, key_hash, limits)
            return await asyncio.get_running_loop().run_in_executor(self._pipes, self._ask, job, raw)
        finally:
            self._turns.release()

    async def close(self) -> None:
        if child := self._child:
            child.kill()
        await asyncio.get_running_loop().run_in_executor(self._pipes, self._end_child)
        self._pipes.shutdown(wait=False)

    def _ask(self, job: object, raw: bytes) -> Prepared:
        try:
            if self._child is None or self._child.poll() is not None:
                self._end_child()
                self._child = subprocess.Popen(
                    [sys.executable, "-I", "-B", "-c", _START, *sys.path],
                    env={},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C must not end it while requests drain
                )
            assert self._child.stdin and self._child.stdout
            _send(self._child.stdin, job, raw)
            outcome, body = _receive(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._end_child()
            raise overloaded() from None
        if isinstance(outcome, Prepared):
            return outcome._replace(body=body)
        status, code, message, param = outcome
        raise ApiError(status, code, message, param=param)

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(OSError), child:
                child.kill()


def _send(pipe: IO[bytes], head: object, body: bytes) -> None:
    """The body goes around pickle, which would copy it with the GIL held."""
    pickle.dump((head, len(body)), pipe)
    pipe.write(body)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> tuple[Any, bytes]:
    head, size = pickle.load(pipe)
    if len(body := pipe.read(size)) < size:
        raise EOFError
    return head, body


def _answer_one() -> None:
    (preparer, path, key_hash, limits), raw = _receive(sys.stdin.buffer)
    try:
        prepared = preparer.prepare(ROUTES[path], raw, key_hash, limits)
    except Exception as caught:
        error = caught if isinstance(caught, ApiError) else internal_error()
        _send(sys.stdout.buffer, (error.status, error.code, str(error), error.param), b"")
    else:
        _send(sys.stdout.buffer, prepared._replace(body=b""), prepared.body)


def work() -> None:
    """The child's main program. It ends when the server does, which closes its input."""
    keep_memory_private()
    with suppress(EOFError):
        while True:
            _answer_one()
