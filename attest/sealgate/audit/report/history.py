"""An audit's events, folded into what the page tells. Memory grows with servers, and not with records."""

from collections.abc import Sequence

from sealgate.audit.checkpoints import claimed_checkpoint
from sealgate.audit.events import Event, Replay
from sealgate.audit.index import ReadLog
from sealgate.audit.report.firmware import Firmware, firmware_in
from sealgate.audit.report.folding import Tally
from sealgate.audit.report.outages import Outages
from sealgate.audit.report.policies import describe_change
from sealgate.audit.report.timeline import Timeline
from sealgate.errors import Failure, Kind, printable, refusal
from sealgate.protocol.answer import Answer, Lease
from sealgate.protocol.records import Booted, Decision, Failed, Served, StageEntered, Stopped


class History:
    def __init__(self, reads: Sequence[ReadLog]) -> None:
        self._folders = {read.summary.folder: read.source.folder for read in reads}
        self._sizes = {read.log.origin: read.summary.records for read in reads if not read.summary.duplicate}
        self._policy_in_force: dict[str, str] = {}  # by origin
        # By customer too, since any customer can send in another's identity and be refused.
        self.timelines: dict[tuple[str, str | None], Timeline] = {}
        self.releases: Tally[tuple[str | None, str | None]] = Tally()  # customer, model
        self.refusals: Tally[tuple[str, tuple[tuple[str, str], ...]]] = Tally()  # kind, checks
        self.policies: Tally[tuple[str | None, str | None, str]] = Tally()  # customer, old, new
        self.firmware: Tally[tuple[Firmware, str]] = Tally()  # and what came of it
        self.workloads: Tally[str] = Tally()
        self.unsafe: Tally[str] = Tally()
        self.outages = Outages()

    def add(self, event: Event) -> None:
        if event.server is None:
            return
        if (key := (event.server, event.customer)) not in self.timelines:
            self.timelines[key] = Timeline(event.server, event.time, event.time, event.customer)
        timeline = self.timelines[key]
        timeline.reach(event.time)
        timeline.findings += len(event.findings)
        if event.decision is not None:
            self._decided(event, timeline, event.decision)
        elif event.answer is not None:
            # It repeats a decision, so it counts only if the broker's log is absent or ends before that.
            seen = claimed_checkpoint(event.answer.checkpoint or "")
            if seen is not None and seen.size > self._sizes.get(seen.origin, 0):
                self._answered(event, timeline, event.answer)
        else:
            self._reported(event, timeline)

    def _decided(self, event: Event, timeline: Timeline, decision: Decision) -> None:
        if decision.outcome == "granted":
            self._granted(event, timeline, decision.model, decision.lease or Lease())
        else:
            self._refused(event, timeline, decision.failures, revoked=decision.outcome == "revoked")
        if event.replay is not None:
            self._note_policy(event, event.replay)
            self._note_machine(event, event.replay, granted=decision.outcome == "granted")

    def _answered(self, event: Event, timeline: Timeline, answer: Answer) -> None:
        if answer.grant is None:
            self._refused(event, timeline, answer.failures, revoked=answer.outcome == "revoked")
        else:
            self._granted(event, timeline, None, answer.grant.lease)
            self.workloads.add(answer.grant.workload, event.time, event.server)

    def _granted(self, event: Event, timeline: Timeline, model: str | None, lease: Lease) -> None:
        timeline.granted(event.time, lease)
        self.releases.add((event.customer, model), event.time, event.server)
        self.outages.granted(event.time, event.server)

    def _refused(
        self, event: Event, timeline: Timeline, failures: Sequence[Failure], *, revoked: bool
    ) -> None:
        ordered = (
            refusal(failures).failures if failures else ()
        )  # none only in a record that the audit faults
        if ordered and ordered[0].kind is Kind.COULD_NOT_CHECK:
            self._could_not_check(event, timeline, ordered[0])
            return
        kind = "revoked" if revoked else ordered[0].kind.value if ordered else "unexplained"
        reasons = tuple({printable(each.id): printable(each.message) for each in ordered}.items())
        example = f"expected {ordered[0].expected}; observed {ordered[0].observed}" if ordered else ""
        self.refusals.add((kind, reasons), event.time, event.server, printable(example))
        if revoked:
            timeline.step("revoked", event.time)
        else:
            timeline.step("refused", event.time, reasons[0][1] if reasons else "")

    def _could_not_check(self, event: Event, timeline: Timeline, failure: Failure) -> None:
        self.outages.failed(failure, event.time, event.server)
        timeline.step("outage", event.time, printable(failure.message))

    def _note_policy(self, event: Event, replay: Replay) -> None:
        old, new = self._policy_in_force.get(event.log.origin), replay.policy_digest
        if new is not None and new != old:
            self._policy_in_force[event.log.origin] = new
            key, words = (event.customer, old, new), ""
            if key not in self.policies.seen:
                words = describe_change(self._folders[event.log.folder], old, new, event.customer)
            self.policies.add(key, event.time, event.server, words)

    def _note_machine(self, event: Event, replay: Replay, *, granted: bool) -> None:
        outcome = "refused" if not granted else "grace" if replay.grace_until else "approved"
        for firmware in firmware_in(replay.claims) if replay.claims else ():
            self.firmware.add((firmware, outcome), event.time, event.server)
        if granted:
            self.workloads.add(replay.rule.workload if replay.rule else "unknown", event.time, event.server)
            for name in replay.identity.unsafe if replay.identity else ():
                self.unsafe.add(printable(name), event.time, event.server)

    def _reported(self, event: Event, timeline: Timeline) -> None:
        match event.record:
            case Booted():
                timeline.step("started", event.time)
            case StageEntered(stage="serving"):
                timeline.step("serving", event.time)
            case Served(counts=counts, since=since, uptime=uptime):
                leased_for = uptime - since if event.coverage == "leased" else None
                timeline.served(event.time, sum(counts.values()), leased_for=leased_for)
                if event.coverage == "unleased":
                    timeline.step("unleased", event.time)
            case Failed(failures=(failure, *_)) if failure.kind is Kind.COULD_NOT_CHECK:
                self._could_not_check(event, timeline, failure)
            case Failed(message=message, failures=failures):
                timeline.step("fault", event.time, printable(failures[0].message if failures else message))
            case Stopped(reason=reason):
                timeline.step(f"stop-{reason}", event.time)
                if reason == "lease-expired":
                    self.outages.lapsed(event.server)
