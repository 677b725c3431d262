"""Getting the log to the broker, when each upload may reach another replica and none says which it is."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sealgate.errors import SealgateError
from sealgate.protocol.messages import LogLines
from sealgate_server.boot import checks

# How many answers a replica may miss before it counts as gone. So this many can take turns.
_MEMORY = 8
_MAX_IDLE_UPLOADS = 8 * _MEMORY
_CATCH_UP_SECONDS = 2.0


class HandOver:
    """Of the first `size` records. `send` returns how many the replica that it reached holds."""

    def __init__(
        self,
        size: int,
        read_from: Callable[[int], Awaitable[LogLines]],
        send: Callable[[LogLines], Awaitable[int]],
        *,
        last_heard: int,
    ) -> None:
        self._size, self._read_from, self._send = size, read_from, send
        self._heard = deque([last_heard], maxlen=_MEMORY)
        self._behind = last_heard if last_heard < size else None  # where one shorter copy ends

    async def _upload(self, upload: LogLines) -> int:
        held = await self._send(upload)
        if held == upload.start:  # it was this replica's turn, and it took nothing
            raise checks.UNWITNESSED.error(f"{self._size} records at the broker", held)
        self._heard.append(held)
        if self._behind == upload.start and held == upload.start + len(upload.lines):
            self._behind = held if held < self._size else None
        elif self._behind is None and held < self._size:
            self._behind = held
        return held

    async def to_any_replica(self) -> None:
        """Returns once one holds them all."""
        seen, idle = set(self._heard), 0
        while max(self._heard) < self._size:
            # An upload that suits all is best. Else the longest copy grows each time that it is reached.
            upload = await self._read_from(min(self._heard))
            if upload.start + len(upload.lines) < self._size and upload.start < max(self._heard):
                upload = await self._read_from(max(self._heard))
            held = await self._upload(upload)
            idle = idle + 1 if held in seen else 0
            seen.add(held)
            if idle > _MAX_IDLE_UPLOADS:
                raise checks.UNWITNESSED.error(f"{self._size} records at the broker", max(self._heard))

    async def to_those_behind(self) -> None:
        """Briefly, as no lease depends on it. The next renewal goes on from where this stops."""
        with suppress(SealgateError, TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                misses = 0
                while self._behind is not None and misses < _MEMORY:
                    start = self._behind
                    await self._upload(await self._read_from(start))
                    misses = misses + 1 if self._behind == start else 0
