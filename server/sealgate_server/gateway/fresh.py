"""CPU evidence over a caller's nonce. Anyone may ask, and renewal needs the same hardware."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

from sealgate.errors import SealgateError
from sealgate.evidence.types import CpuEvidence
from sealgate.protocol.binding import fresh_report_data
from sealgate_server.gateway.allowance import Allowance
from sealgate_server.gateway.errors import ApiError, not_ready, try_later
from sealgate_server.listener import describe_bug
from sealgate_server.status import Status

BURST = 10
MAX_WAITING = 10
WAIT_SECONDS = 30

_LEAST_REST_SECONDS = 0.01
_MOST_REST_SECONDS = 1.0

_log = logging.getLogger("sealgate.gateway")


class FreshEvidence:
    def __init__(self, status: Status, per_minute: int) -> None:
        self.results = Counter(dict.fromkeys(("served", "limited", "failed"), 0))
        self.quotes, self.quote_seconds = 0, 0.0
        self._status = status
        self._per_minute = per_minute
        self._allowance = Allowance()
        self._waiting: asyncio.Queue[tuple[bytes, asyncio.Future[bytes | None]]] = asyncio.Queue(MAX_WAITING)

    async def document(self, nonce: bytes) -> bytes:
        """The published document with `fresh` in it."""
        wait = 1 if self._waiting.full() else self._allowance.take(self._per_minute, burst=BURST)
        if wait:
            self.results["limited"] += 1
            raise try_later(429, "rate_limit_exceeded", "Too many callers want fresh evidence.", wait)
        answer = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((nonce, answer))
        try:
            document: bytes | None = await asyncio.wait_for(answer, WAIT_SECONDS)
        except TimeoutError:
            document = None
        self.results["failed" if document is None else "served"] += 1
        if document is None:
            raise self._failure()
        return document

    async def keep_quoting(self) -> None:
        """The only task that asks the hardware, so a caller that hangs up cannot start a second quote."""
        while True:
            nonce, answer = await self._waiting.get()
            if answer.done():
                continue
            began = time.perf_counter()
            document = await self._quoted(nonce)
            if not answer.done():
                answer.set_result(document)
            # The collectors' locks are not fair. In this rest, a renewal that waits gets its turn.
            await asyncio.sleep(
                min(max(time.perf_counter() - began, _LEAST_REST_SECONDS), _MOST_REST_SECONDS)
            )

    async def _quoted(self, nonce: bytes) -> bytes | None:
        # Read together, as a renewal may replace them during the quote.
        document, digest = self._status.attestation_document, self._status.bundle_digest
        if document is None or digest is None or self._status.prover is None:
            return None
        began = time.perf_counter()
        try:
            evidence = await _in_own_thread(
                self._status.prover.cpu_evidence, fresh_report_data(nonce, digest)
            )
        except Exception as error:
            fields = {"error": str(error)} if isinstance(error, SealgateError) else describe_bug(error)
            _log.warning("no fresh evidence", extra={"fields": fields})
            return None
        self.quotes += 1
        self.quote_seconds += time.perf_counter() - began
        return b'%b,"fresh":%b}' % (document.removesuffix(b"}"), evidence.to_json())

    def _failure(self) -> ApiError:
        if self._status.attestation_document is None:
            return not_ready(self._status.stage)
        return try_later(503, "no_fresh_evidence", "The hardware gave no evidence in time.", 5)


async def _in_own_thread(quote: Callable[[bytes], CpuEvidence], report_data: bytes) -> CpuEvidence:
    """Renewal uses the loop's executor. And unlike an executor's, this thread cannot hold up the exit."""
    result: Future[CpuEvidence] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(quote(report_data))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, name="fresh-evidence", daemon=True).start()
    return await asyncio.wrap_future(result)
