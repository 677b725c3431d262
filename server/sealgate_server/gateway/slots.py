"""The bound on requests at the engine, and the queue in front of it."""

import asyncio
from collections import deque

from sealgate_server.gateway.errors import overloaded


class Slots:
    """Waiting tenants take turns, so that one tenant's burst does not shut out the others."""

    def __init__(self, most_active: int, most_queued: int, timeout: float) -> None:
        self.active = 0
        self.queued = 0
        self._most_active = most_active
        self._most_queued = most_queued
        self._timeout = timeout
        # In turn order. A waiter's result is whether it got a slot.
        self._lines: dict[str, deque[asyncio.Future[bool]]] = {}

    async def acquire(self, tenant: str) -> None:
        if self.active < self._most_active:
            self.active += 1
            return
        if self.queued >= self._most_queued:
            self._make_room(tenant)
        waiter: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._lines.setdefault(tenant, deque()).append(waiter)
        self.queued += 1
        try:
            await asyncio.wait([waiter], timeout=self._timeout)
        except asyncio.CancelledError:
            if waiter.done() and waiter.result():
                self.release()
            raise
        finally:
            if not waiter.done():
                self._answer(tenant, waiter, granted=False)
        if not waiter.result():
            raise overloaded()

    def release(self) -> None:
        if not self._lines:
            self.active -= 1
            return
        tenant = next(iter(self._lines))
        line = self._lines[tenant] = self._lines.pop(tenant)  # to the back of the order
        self._answer(tenant, line[0], granted=True)

    def _make_room(self, newcomer: str) -> None:
        """Turn away the last request of the longest line, or else the newcomer."""
        longest = max(self._lines, key=lambda tenant: len(self._lines[tenant]), default=newcomer)
        if len(self._lines.get(longest, ())) <= len(self._lines.get(newcomer, ())) + 1:
            raise overloaded()
        self._answer(longest, self._lines[longest][-1], granted=False)

    def _answer(self, tenant: str, waiter: asyncio.Future[bool], *, granted: bool) -> None:
        self._lines[tenant].remove(waiter)
        if not self._lines[tenant]:
            del self._lines[tenant]
        self.queued -= 1
        waiter.set_result(granted)
