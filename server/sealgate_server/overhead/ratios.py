"""Ratios of means, with confidence intervals from the spread between repeats."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance


@dataclass(frozen=True)
class Ratio:
    off: float
    on: float
    error: float | None  # the standard error of its logarithm; None without repeats
    freedom: int

    @classmethod
    def of(cls, off: Sequence[float], on: Sequence[float]) -> "Ratio | None":
        """Each value is one repeat's. Requests of one repeat share batches, so they are not independent."""
        if not off or not on or fmean(off) <= 0:
            return None
        if min(len(off), len(on)) < 2 or fmean(on) <= 0:
            return cls(fmean(off), fmean(on), None, 0)
        # The delta method, with Welch's degrees of freedom, rounded down.
        parts = [(variance(side) / fmean(side) ** 2 / len(side), len(side) - 1) for side in (off, on)]
        total = sum(part for part, _ in parts)
        freedom = 1 / sum((part / total) ** 2 / each for part, each in parts) if total else 1
        return cls(fmean(off), fmean(on), math.sqrt(total), max(1, int(freedom + 1e-9)))

    @property
    def value(self) -> float:
        return self.on / self.off

    def interval(self, confidence: float = 0.95) -> tuple[float, float] | None:
        if self.error is None:
            return None
        factor = math.exp(student_t(confidence, self.freedom) * self.error)
        return self.value / factor, self.value * factor

    def differs_from_one(self, confidence: float) -> bool:
        interval = self.interval(confidence)
        return interval is not None and not interval[0] <= 1 <= interval[1]


@functools.cache
def student_t(confidence: float, freedom: int) -> float:
    """The t within which, on either side of zero, that share of Student's distribution lies."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _share_within(middle, freedom) < confidence else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _share_within(angle: float, freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the density is cos(angle) ** (freedom - 1), integrated by parts."""
    sine, cosine = math.sin(angle), math.cos(angle)
    part, whole = (angle, math.pi / 2) if freedom % 2 else (sine, 1.0)
    for power in range(3 - freedom % 2, freedom, 2):
        part = (cosine ** (power - 1) * sine + (power - 1) * part) / power
        whole *= (power - 1) / power
    return part / whole
