"""The boot's state machine: the model is served exactly while there is a lease."""

import asyncio
import gc
import logging
from contextlib import suppress

from sealgate.collect import Hardware
from sealgate.errors import SealgateError
from sealgate.protocol.records import Stopped
from sealgate_server.boot.grantor import Grantor
from sealgate_server.boot.journal import Journal
from sealgate_server.boot.lease import LeaseKeeper
from sealgate_server.boot.models import Model
from sealgate_server.boot.runner import ModelRunner
from sealgate_server.config.server import ServerConfig
from sealgate_server.overhead.live import LiveOverhead
from sealgate_server.status import Status

_COUNT_INTERVAL_SECONDS = 60
_LAST_UPLOAD_SECONDS = 5
_COLLECT_AFTER_SECONDS = 2
_log = logging.getLogger("sealgate.boot")


class Boot:
    def __init__(
        self,
        config: ServerConfig,
        *,
        model: Model,
        hardware: Hardware,
        grantor: Grantor,
        journal: Journal,
        status: Status,
        overhead: LiveOverhead,
    ) -> None:
        self._grantor, self._journal = grantor, journal
        self._lease = LeaseKeeper(grantor, journal, status)
        self._runner = ModelRunner(config, model, hardware, journal, status, overhead)

    async def run(self) -> None:
        """Runs until cancelled, and leaves no engine behind."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._lease.keep())
            tasks.create_task(self._lease.watch_expiry())
            tasks.create_task(self._count_requests())
            while True:
                await self._serve_one_tenure()
                # A failed start leaves the key in a cycle of tracebacks, which its thread briefly holds.
                asyncio.get_running_loop().call_later(_COLLECT_AFTER_SECONDS, gc.collect)

    async def _serve_one_tenure(self) -> None:
        """A function of its own, so that the model key is dropped when it returns."""
        tenure = await self._lease.tenure()
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(self._runner.run(tenure))
            await tenure.ended.wait()
            serving.cancel()

    async def _count_requests(self) -> None:
        while True:
            await asyncio.sleep(_COUNT_INTERVAL_SECONDS)
            with suppress(SealgateError):  # the next renewal reports a disk that takes nothing
                await self._journal.record_requests()

    async def sign_off(self) -> None:
        """Close the log and hand the rest of it to its witness."""
        journal = self._journal
        try:
            await journal.record_requests()
            await journal.record(Stopped, reason="shutdown")
            async with asyncio.timeout(_LAST_UPLOAD_SECONDS):
                await self._grantor.hand_over_log()
        except (SealgateError, TimeoutError) as error:
            _log.warning("the log's end is not witnessed", extra={"fields": {"error": str(error)}})
