"""A bound on how much one customer can make the broker work, write and call the vendors."""

import asyncio
import time
from collections import defaultdict

# In requests. A challenge and its evidence are two, so several hundred servers can boot at once.
BURST = 2000
PER_SECOND = 50
BYTES_PER_REQUEST = 128 << 10  # a larger one counts as several
AT_ONCE = 16  # the rest wait, and leave the broker's other threads to other customers


class Quota:
    """A token bucket for each customer."""

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float]] = {}
        self.turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))

    def take(self, customer: str) -> bool:
        allowed = self._tokens(customer) >= 1
        if allowed:
            self._spend(customer, 1)
        return allowed

    def charge_for(self, customer: str, size: int) -> None:
        self._spend(customer, size // BYTES_PER_REQUEST)

    def _tokens(self, customer: str) -> float:
        now = time.monotonic()
        tokens, updated = self._buckets.get(customer, (BURST, now))
        return min(BURST, tokens + (now - updated) * PER_SECOND)

    def _spend(self, customer: str, tokens: int) -> None:
        self._buckets[customer] = self._tokens(customer) - tokens, time.monotonic()
