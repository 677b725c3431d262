"""Counts and stretches of time that stay small however many events go in."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_MAX_KEYS = 500
_MAX_STRETCHES = 60


@dataclass
class Seen:
    first: int
    last: int
    count: int = 0
    servers: set[str | None] = field(default_factory=set)
    example: str = ""

    def add(self, time: int, server: str | None = None) -> None:
        self.first, self.last = min(self.first, time), max(self.last, time)
        self.count += 1
        self.servers.add(server)


class Tally(Generic[_Key]):
    """How often and when each thing was seen. Past a limit on things, new ones are only counted."""

    def __init__(self) -> None:
        self.seen: dict[_Key, Seen] = {}
        self.total = 0

    def add(self, key: _Key, time: int, server: str | None, example: str = "") -> None:
        self.total += 1
        if key not in self.seen and len(self.seen) < _MAX_KEYS:
            self.seen[key] = Seen(time, time, example=example)
        if key in self.seen:
            self.seen[key].add(time, server)

    def latest(self, limit: int) -> list[tuple[_Key, Seen]]:
        """In the order in which they first came."""
        kept = set(sorted(self.seen, key=lambda key: self.seen[key].last)[-limit:])
        return [(key, seen) for key, seen in self.seen.items() if key in kept]

    def beyond(self, limit: int) -> int:
        """How many sightings `latest` leaves out."""
        return self.total - sum(seen.count for _, seen in self.latest(limit))


class Stretches:
    """For drawing: when there are too many, the closest two become one."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []

    def add(self, start: int, end: int) -> None:
        touching = [span for span in self.spans if span[0] <= end and start <= span[1]]
        joined = min([start, *(span[0] for span in touching)]), max([end, *(span[1] for span in touching)])
        self.spans = sorted([*(span for span in self.spans if span not in touching), joined])
        if len(self.spans) > _MAX_STRETCHES:
            before, after = min(pairwise(self.spans), key=lambda pair: pair[1][0] - pair[0][1])
            self.add(before[0], after[1])
