"""Which records an archive needs: those of its period, and the few that they rest on."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sealgate.audit.events import Event
from sealgate.audit.examination import event_of
from sealgate.audit.index import ReadLog
from sealgate.audit.results import Period
from sealgate.protocol.answer import Lease


@dataclass
class Excerpt:
    """Records go by their number from 1, which is the size of the log that ends with them."""

    read: ReadLog
    first: int
    last: int
    extras: set[int] = field(default_factory=lambda: {1})

    def __contains__(self, size: int) -> bool:
        return self.first <= size <= self.last or size in self.extras

    @cached_property
    def end(self) -> int:
        return min(max(self.last, *self.extras), self.read.summary.records)

    @property
    def name(self) -> str:
        summary = self.read.summary
        return f"broker/{summary.replica}" if summary.side == "broker" else f"server/{summary.server}"


def _with_neighbours(read: ReadLog, index: sqlite3.Connection, period: Period) -> Excerpt:
    """A record on each side shows that none of the period is left out."""
    first, last = index.execute(
        "SELECT min(size) FILTER (WHERE time >= ifnull(?, time)),"
        " max(size) FILTER (WHERE time < ifnull(?, time + 1)) FROM records WHERE log = ?",
        (period.start, period.end, read.number),
    ).fetchone()
    return Excerpt(read, (first or read.summary.records + 1) - 1, (last or 0) + 1)


def _holds_period(excerpt: Excerpt) -> bool:
    return excerpt.last - excerpt.first > 1


def _is_named(read: ReadLog, index: sqlite3.Connection, period: Period) -> bool:
    times = index.execute("SELECT time FROM sightings WHERE origin = ?", (read.log.origin,))
    return any(time in period for (time,) in times)


def _lease_in(event: Event) -> Lease | None:
    if event.answer:
        return event.answer.grant.lease if event.answer.grant else None
    return (
        (event.decision.lease or Lease()) if event.decision and event.decision.outcome == "granted" else None
    )


def _reach_back(excerpt: Excerpt, index: sqlite3.Connection) -> None:
    """To the grant in force, and the answer that the period's first records are dated from."""
    read, latest = excerpt.read, None
    for row in index.execute(
        "SELECT size, line, time, leaf FROM records WHERE log = ? AND size <= ? AND leaf IS NOT NULL"
        " ORDER BY size DESC",
        (read.number, excerpt.first),
    ):
        event = event_of(read, *row)
        if event.answer or event.decision:
            latest = latest or row[0]
        if lease := _lease_in(event):
            excerpt.extras |= {row[0], latest or row[0]}
            if lease.renew_every is not None:  # then a gap could hide a revocation
                excerpt.first = row[0]
            return
    excerpt.extras.add(latest or 1)
    if latest is None and not read.summary.public:
        excerpt.first = 1
        (answer,) = index.execute(
            "SELECT min(r.size) FROM sightings s JOIN records r USING (log, line) WHERE s.log = ?",
            (read.number,),
        ).fetchone()
        excerpt.last = max(excerpt.last, answer or read.summary.records)


def _server_excerpt(excerpt: Excerpt, index: sqlite3.Connection, brokers: dict[int, Excerpt]) -> Excerpt:
    read = excerpt.read
    witness = index.execute(
        "SELECT s.size, r.log, r.size FROM sightings s JOIN records r USING (log, line)"
        " WHERE s.origin = ? ORDER BY s.size < ?2, abs(s.size - ?2), s.time LIMIT 1",
        (read.log.origin, excerpt.last - 1),
    ).fetchone()
    _reach_back(excerpt, index)
    if witness is not None and witness[1] in brokers:
        excerpt.last = max(excerpt.last, witness[0])
        brokers[witness[1]].extras.add(witness[2])
    by_origin = {broker.read.log.origin: broker for broker in brokers.values()}
    for own_size, origin, size in index.execute(
        "SELECT r.size, s.origin, s.size FROM sightings s JOIN records r USING (log, line) WHERE s.log = ?",
        (read.number,),
    ):
        if own_size in excerpt and origin in by_origin and size not in by_origin[origin]:
            by_origin[origin].extras.add(size)
    return excerpt


def choose_excerpts(
    reads: Sequence[ReadLog], index: sqlite3.Connection, customer: str | None, period: Period
) -> list[Excerpt]:
    """Empty if the period holds nothing of this customer. None stands for the public models."""
    own = [
        _with_neighbours(read, index, period)
        for read in reads
        if (read.summary.customer, read.summary.public) == (customer, customer is None)
        and not read.summary.duplicate
    ]
    if not any(map(_holds_period, own)):
        return []
    brokers = {each.read.number: each for each in own if each.read.summary.side == "broker"}
    servers = [
        _server_excerpt(each, index, brokers)
        for each in own
        if each.read.number not in brokers and (_holds_period(each) or _is_named(each.read, index, period))
    ]
    return [*brokers.values(), *servers]
