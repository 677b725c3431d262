"""Times when a check could not be made. One lasts until a server that met it is approved again."""

from dataclasses import dataclass, field

from sealgate.audit.report.folding import Seen
from sealgate.errors import Failure

_KEPT = 10


@dataclass
class Outage:
    failure: Failure
    seen: Seen
    over_by: int | None = None
    lapsed: set[str | None] = field(default_factory=set)  # servers whose lease ran out in it


class Outages:
    def __init__(self) -> None:
        self._kept: list[Outage] = []
        self.count = 0

    def _open_for(self, server: str | None) -> list[Outage]:
        return [each for each in self._kept if each.over_by is None and server in each.seen.servers]

    def failed(self, failure: Failure, time: int, server: str | None) -> None:
        same = (each for each in self._kept if each.over_by is None and each.failure.id == failure.id)
        if (outage := next(same, None)) is None:
            self.count += 1
            # Open ones first, since they may yet become the longest.
            self._kept.sort(key=lambda each: (each.over_by is None, *self._weight(each)), reverse=True)
            self._kept[2 * _KEPT :] = [outage := Outage(failure, Seen(time, time))]
        outage.seen.add(time, server)

    def granted(self, time: int, server: str | None) -> None:
        for outage in self._open_for(server):
            outage.over_by = time

    def lapsed(self, server: str | None) -> None:
        for outage in self._open_for(server):
            outage.lapsed.add(server)

    @staticmethod
    def _weight(outage: Outage) -> tuple[int, int]:
        return len(outage.lapsed), outage.seen.last - outage.seen.first

    @property
    def gravest(self) -> list[Outage]:
        """In the order of time."""
        return sorted(sorted(self._kept, key=self._weight)[-_KEPT:], key=lambda outage: outage.seen.first)
