"""How many requests were in flight over a stretch of time: the `concurrency` of results and expectations."""

from typing import NamedTuple


class Mark(NamedTuple):
    time: float
    request_seconds: float
    in_flight: int

    def mean_since(self, earlier: "Mark") -> float:
        """The mean number in flight between two marks, both taken during one request."""
        seconds = self.time - earlier.time
        if seconds < 1e-6:
            return max(1, earlier.in_flight)
        return max(1, round((self.request_seconds - earlier.request_seconds) / seconds, 3))


class Occupancy:
    """Integrates the number in flight, at a constant cost for each request. Times must not go back."""

    def __init__(self) -> None:
        self._last = Mark(0, 0, 0)

    def enter(self, now: float) -> Mark:
        return self._step(now, 1)

    def mark(self, now: float) -> Mark:
        return self._step(now, 0)

    def leave(self, now: float) -> Mark:
        return self._step(now, -1)

    def _step(self, now: float, change: int) -> Mark:
        time, request_seconds, in_flight = self._last
        self._last = Mark(now, request_seconds + in_flight * (now - time), in_flight + change)
        return self._last
