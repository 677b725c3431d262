"""Verified records, as an audit hands them to a report."""

from dataclasses import dataclass
from typing import Literal

from sealgate.audit.results import Finding, LogSummary
from sealgate.errors import Failure
from sealgate.evidence.claims import Claims
from sealgate.policy import Rule
from sealgate.protocol.answer import Answer
from sealgate.protocol.identity import Identity
from sealgate.protocol.records import AnyRecord, Decision, SelfDecided

# `excused`: refused for a cause that no replay can see, such as an outage. `unchecked`: a part is unreadable.
ReplayResult = Literal["confirmed", "excused", "contradicted", "unchecked"]
# `lease-ended`: a lease ended within the interval of the count, which does not say on which side they fell.
Coverage = Literal["leased", "lease-ended", "unleased"]


@dataclass(frozen=True)
class Replay:
    """What came of making a logged decision again."""

    result: ReplayResult
    policy_digest: str | None = None  # SHA-256 of the policy that was applied
    identity: Identity | None = None
    claims: Claims | None = None  # only of genuine evidence
    rule: Rule | None = None  # the one that allows it; `rule.workload` is what binds the workload
    grace_until: int | None = None  # if outdated firmware passed only by grace
    bundle_digest: bytes | None = None  # only if a rule allows it
    failures: tuple[Failure, ...] = ()  # why the replay refuses
    problems: tuple[Failure, ...] = ()  # what is wrong with the record


@dataclass(frozen=True)
class Event:
    log: LogSummary
    line: int  # in `log.file`
    index: int  # in the whole log; an excerpt has fewer lines
    time: int  # Unix seconds. A server's own clock counts only until a broker has answered it
    record: AnyRecord
    witnessed: bool
    replica: str | None  # of the broker that decided or answered
    server: str | None  # its id: the identity digest in hex
    answer: Answer | None = None  # for `Answered`
    replay: Replay | None = None  # for `Decision` and `SelfDecided`
    coverage: Coverage | None = None  # for `Served`
    findings: tuple[Finding, ...] = ()  # of its replay or its lease

    @property
    def customer(self) -> str | None:
        return self.log.customer

    @property
    def decision(self) -> Decision | None:
        return decision_in(self.record)


def decision_in(record: AnyRecord) -> Decision | None:
    """The broker's, or a public model's own."""
    if isinstance(record, SelfDecided):
        return record.decision
    return record if isinstance(record, Decision) else None
