"""Sums over the last few minutes, in constant time and memory."""

from collections import defaultdict, deque

_STEP_SECONDS = 10
_STEPS = 30


class Window:
    """Named sums over the last five minutes. Times must not go back."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, defaultdict[object, float]]] = deque(maxlen=_STEPS)

    def sums_at(self, now: float) -> defaultdict[object, float]:
        """The sums to add to."""
        step = now // _STEP_SECONDS
        if not self._steps or self._steps[-1][0] != step:
            self._steps.append((step, defaultdict(float)))
        return self._steps[-1][1]

    def total(self, name: object, now: float) -> float:
        oldest = now // _STEP_SECONDS - _STEPS
        return sum(sums.get(name, 0) for step, sums in self._steps if step > oldest)
