"""SHA-256 over reused buffers. It is half the work of unsealing, so a spare thread can take it over."""

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from sealgate.sealed.cipher import PLAIN_BLOCK_BYTES

_BLOCKS_IN_FLIGHT = 8


class InlineHash:
    """Fill `buffer()`, pass the filled part to `update`, and repeat. Always `close` it."""

    def __init__(self) -> None:
        self._sha256 = hashlib.sha256()
        self._buffer = memoryview(bytearray(PLAIN_BLOCK_BYTES))

    def buffer(self) -> memoryview:
        return self._buffer

    def update(self, block: memoryview) -> None:
        self._sha256.update(block)

    def digest(self) -> bytes:
        return self._sha256.digest()

    def close(self) -> None:
        pass


class BackgroundHash(InlineHash):
    """Hashes in a thread of its own, while the caller fills the next buffers."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = ThreadPoolExecutor(1, "sealgate-hash")
        self._in_flight: deque[tuple[Future[None], memoryview]] = deque()

    def buffer(self) -> memoryview:
        if len(self._in_flight) < _BLOCKS_IN_FLIGHT:
            self._buffer = memoryview(bytearray(PLAIN_BLOCK_BYTES))
        else:
            hashed, self._buffer = self._in_flight.popleft()
            hashed.result()
        return self._buffer

    def update(self, block: memoryview) -> None:
        self._in_flight.append((self._thread.submit(self._sha256.update, block), self._buffer))

    def digest(self) -> bytes:
        for hashed, _ in self._in_flight:
            hashed.result()
        return super().digest()

    def close(self) -> None:
        self._thread.shutdown()
