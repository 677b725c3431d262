"""A bound on how fast one customer can make the broker work, write and call the vendors."""

import time

# A challenge and its evidence are two requests, so 1,000 servers can boot at once.
BURST = 2000
PER_SECOND = 50


class Quota:
    """A token bucket for each customer."""

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float]] = {}

    def take(self, customer: str) -> bool:
        now = time.monotonic()
        tokens, updated = self._buckets.get(customer, (BURST, now))
        tokens = min(BURST, tokens + (now - updated) * PER_SECOND)
        allowed = tokens >= 1
        self._buckets[customer] = (tokens - allowed, now)
        return allowed
