"""A token bucket for each name."""

import threading
import time


class Allowance:
    """Thread-safe. What is spent may be known only afterwards, so a name can run into debt."""

    def __init__(self, *, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._buckets: dict[str, tuple[float, float]] = {}
        self._lock = threading.Lock()

    def has_left(self, name: str) -> bool:
        return self._left(name, time.monotonic()) >= 1

    def spend(self, name: str, amount: float = 1) -> None:
        with self._lock:
            now = time.monotonic()
            self._buckets[name] = self._left(name, now) - amount, now

    def _left(self, name: str, now: float) -> float:
        left, updated = self._buckets.get(name, (self._burst, now))
        return min(self._burst, left + max(0.0, now - updated) * self._per_second)
