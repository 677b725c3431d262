"""A bound on how much one customer can make the broker work, write and call the vendors."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sealgate.endorse.allowance import Allowance
from sealgate_server.config.broker import Limits

BYTES_PER_REQUEST = 128 << 10  # a larger one counts as several
_WAITING_PER_TURN = 8  # each holds a connection, and all customers share the descriptors
_DAY = 86400


class Quota:
    def __init__(self, limits: Limits) -> None:
        log_bytes = limits.log_megabytes_per_day * 1_000_000
        self.requests = Allowance(burst=limits.burst, per_second=limits.requests_per_second)
        self.log_bytes = Allowance(burst=log_bytes, per_second=log_bytes / _DAY)
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(limits.at_once))
        self._present: Counter[str] = Counter()
        self._most_present = limits.at_once * (1 + _WAITING_PER_TURN)

    def has_room(self, customer: str) -> bool:
        return self._present[customer] < self._most_present

    @asynccontextmanager
    async def turn(self, customer: str) -> AsyncIterator[None]:
        """Those who wait for one leave the broker's other threads to other customers."""
        self._present[customer] += 1
        try:
            async with self._turns[customer]:
                yield
        finally:
            self._present[customer] -= 1
