"""The second pass: the verified records of all logs in the order of time, replayed and judged."""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sealgate.audit import checks
from sealgate.audit.checkpoints import claimed_checkpoint
from sealgate.audit.events import Event, Replay, decision_in
from sealgate.audit.index import ReadLog
from sealgate.audit.leases import LeaseClock
from sealgate.audit.replay import Case
from sealgate.audit.results import Finding, Findings, Period
from sealgate.audit.workers import replayed, worker_count
from sealgate.log.notes import VerifierKey
from sealgate.policy import Policy
from sealgate.protocol.answer import Answer, Lease
from sealgate.protocol.records import (
    Answered,
    SelfDecided,
    Served,
    Stopped,
    parse_record,
    replica_and_customer,
)


def event_of(read: ReadLog, size: int, line: int, time: int, leaf: bytes) -> Event:
    """From a row of the index, whose signatures the first pass has checked."""
    summary, answer = read.summary, None
    record = parse_record(json.loads(leaf), summary.file)
    decision, replica = decision_in(record), summary.replica if summary.side == "broker" else None
    if isinstance(record, Answered):
        answer = Answer.model_validate_json(record.answer.payload)
        seen = claimed_checkpoint(answer.checkpoint or "")
        replica = replica_and_customer(seen.origin)[0] if seen else None
    server = decision.identity_digest.hex() if decision else summary.server
    return Event(summary, line, size - 1, time, record, size <= summary.witnessed, replica, server, answer)


def case_of(read: ReadLog, event: Event) -> Case | None:
    customer = event.customer if read.summary.side == "broker" else None
    return Case(read.source.folder, customer, event.decision) if event.decision else None


class Examination:
    def __init__(
        self, reads: Sequence[ReadLog], index: sqlite3.Connection, findings: Findings, period: Period
    ) -> None:
        self._reads, self._index, self._findings, self._period = reads, index, findings, period
        self._clocks: dict[int, LeaseClock] = defaultdict(LeaseClock)
        self._sizes: Counter[int] = Counter()
        self.replays: Counter[str] = Counter()

    def events(self, key: VerifierKey | None, policy: Policy | None, workers: int | None) -> Iterator[Event]:
        (cases,) = self._index.execute("SELECT count(*) FROM records WHERE server IS NOT NULL").fetchone()
        for (read, event), replay in replayed(self._items(), key, policy, workers or worker_count(cases)):
            judged = event if replay is None else self.with_replay(read, event, replay)
            if event.time in self._period:
                yield judged

    def _items(self) -> Iterator[tuple[tuple[ReadLog, Event], Case | None]]:
        for log, *row in self._index.execute(
            "SELECT log, size, line, time, leaf FROM records WHERE leaf IS NOT NULL ORDER BY turn, log, size"
        ):
            read = self._reads[log]
            event = self._follow_lease(read, event_of(read, *row))
            in_period = event.time in self._period
            if in_period and (verdict := event.decision or event.answer):
                read.summary.outcomes[verdict.outcome] += 1
            # An excerpt holds a decision from outside its period because a lease within it rests on that.
            if not read.summary.duplicate and (in_period or (read.summary.excerpt and event.decision)):
                yield (read, event), case_of(read, event)

    def _follow_lease(self, read: ReadLog, event: Event) -> Event:
        clock, record = self._clocks[read.number], event.record
        if self._sizes[read.number] != event.index and read.summary.excerpt:
            clock.skipped_records()
        self._sizes[read.number] = event.index + 1
        if isinstance(record, Answered) and event.answer:
            if event.answer.grant:
                clock.granted(event.answer.grant.lease, asked_at=record.asked_at, uptime=record.uptime)
            elif event.answer.outcome == "revoked":
                clock.stopped(record.uptime)
        elif isinstance(record, SelfDecided) and record.decision.outcome == "granted":
            clock.granted(record.decision.lease or Lease(), asked_at=record.asked_at, uptime=record.uptime)
        elif isinstance(record, Stopped) and record.reason == "revoked":
            # Not `lease-expired`, which may be logged just after the next grant and is not about that one.
            clock.stopped(record.uptime)
        elif isinstance(record, Served) and event.time in self._period:
            return self._count(replace(event, coverage=clock.coverage(record)), record)
        return event

    def _count(self, event: Event, served: Served) -> Event:
        summary, count = event.log, sum(served.counts.values())
        summary.requests += count
        if event.coverage == "lease-ended":
            summary.requests_at_lease_end += count
        elif event.coverage == "unleased":
            summary.requests_unleased += count
            if not summary.duplicate:
                expected = f"a lease between the uptimes {served.since} and {served.uptime}"
                failure = checks.NO_LEASE.failure(expected, f"none, and {count:,} requests")
                return replace(event, findings=(self._findings.add(failure, summary.file, event.line),))
        return event

    def with_replay(self, read: ReadLog, event: Event, replay: Replay) -> Event:
        self.replays[replay.result] += 1
        read.summary.simulated |= bool(replay.claims and replay.claims.simulated)
        findings = [
            self._findings.add(read.source.worded(problem), event.log.file, event.line)
            for problem in replay.problems
        ]
        findings += self._check_signed_grant(read, event, replay)
        return replace(event, replay=replay, findings=tuple(findings))

    def _check_signed_grant(self, read: ReadLog, event: Event, replay: Replay) -> Iterator[Finding]:
        """Only an answer names the bundle and the workload, and callers rely on both."""
        if replay.rule is None or replay.bundle_digest is None or event.log.side != "broker":
            return
        for log, line, bundle, workload in self._index.execute(
            "SELECT s.log, s.line, bundle, workload FROM sightings s JOIN records r USING (size, root)"
            " WHERE origin = ? AND s.size = ? AND r.log = ? AND bundle IS NOT NULL AND s.gist = r.gist",
            (event.log.origin, event.index + 1, read.number),
        ):
            if (bundle, workload) != (replay.bundle_digest, replay.rule.workload):
                failure = checks.ANSWER.failure(
                    f"bundle {replay.bundle_digest.hex()} under {replay.rule.workload}",
                    f"bundle {bundle.hex()} under {workload}",
                )
                yield self._findings.add(failure, self._reads[log].summary.file, line)
