"""A rate limit."""

import math
import time


class Allowance:
    """A token bucket that starts full. The rate comes with each call, as it can change."""

    def __init__(self) -> None:
        self._left = math.inf
        self._refilled = time.monotonic()

    def take(self, per_minute: int, *, burst: int) -> int:
        """Takes one and returns 0, or returns the seconds until there is one."""
        now = time.monotonic()
        self._left = min(burst, self._left + (now - self._refilled) * per_minute / 60)
        self._refilled = now
        if self._left < 1:
            return math.ceil((1 - self._left) * 60 / per_minute)
        self._left -= 1
        return 0
