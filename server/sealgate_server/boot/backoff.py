"""Growing, jittered delays between tries."""

import random


class Backoff:
    def __init__(self, *, longest: float) -> None:
        self._longest = longest
        self.reset()

    def reset(self) -> None:
        self._seconds = 1.0

    def next_delay(self) -> float:
        delay, self._seconds = self._seconds, min(2 * self._seconds, self._longest)
        return delay * random.uniform(0.75, 1)
