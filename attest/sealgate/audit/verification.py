"""An audit from start to end."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from sealgate.audit import checks
from sealgate.audit.checkpoints import latest_notes, load_checkpoints
from sealgate.audit.events import Event
from sealgate.audit.examination import Examination
from sealgate.audit.index import ReadLog, new_index
from sealgate.audit.reading import read_logs
from sealgate.audit.reconciling import Reconciler
from sealgate.audit.results import Audit, Findings, LogSummary, Period, count_of, iso_time
from sealgate.audit.sources import Sources
from sealgate.errors import InputError, SealgateError
from sealgate.log.notes import VerifierKey
from sealgate.policy import Policy
from sealgate.protocol.records import server_origin

ALL_TIME = Period()


@dataclass(frozen=True)
class OpenLogs:
    """Read and reconciled, but not yet replayed."""

    reads: list[ReadLog]
    index: sqlite3.Connection
    findings: Findings
    period: Period
    reconciler: Reconciler
    examination: Examination

    def result(self, *, allow_simulated: bool, earlier: Sequence[str] = ()) -> Audit:
        logs = tuple(read.summary for read in self.reads)
        simulated = next((log for log in logs if log.simulated), None)
        if simulated is not None and not allow_simulated:
            self.findings.add(checks.SIMULATED.failure("real hardware", "a simulation"), simulated.file)
        replays = self.examination.replays
        return Audit(
            findings=self.findings.gravest_first(),
            finding_counts=self.findings.counts,
            logs=logs,
            not_checked=(
                *self.reconciler.not_checked,
                *_limits(logs, replays["excused"], self.period, anchored=bool(earlier)),
            ),
            period=self.period,
            replays=replays,
            absent_decisions=self.reconciler.absent_decisions,
            checkpoints=latest_notes([*(read.note for read in self.reads if read.note), *earlier]),
        )


@contextmanager
def open_logs(
    paths: Iterable[Path],
    broker_key: VerifierKey | None,
    period: Period = ALL_TIME,
    *,
    only_server: bytes | None = None,
) -> Iterator[OpenLogs]:
    with ExitStack() as cleanup:
        sources, findings = Sources(paths, cleanup), Findings()
        for manifest in sources.manifests:
            if period.reaches_beyond(manifest.period):
                raise InputError(
                    f"an archive covers only the time {manifest.period}",
                    next_step="Ask for an export of the whole period, or narrow --from and --to.",
                )
        period = reduce(Period.within, (manifest.period for manifest in sources.manifests), period)
        if period.start is not None and period.is_before(period.start):
            raise InputError(
                f"the period is empty: it runs {period}",
                next_step="Give an end after the start. Archives count only for the time that they share.",
            )
        index = cleanup.enter_context(closing(new_index()))
        try:
            reads = read_logs(sources, index, findings, broker_key, only_server=only_server)
            if not (reads or findings.listed or only_server):
                raise InputError("the logs hold no record yet")
            reconciler = Reconciler(reads, index, findings)
            reconciler.run(period, only_origin=server_origin(only_server) if only_server else None)
            if broker_key is not None and only_server is None:
                reconciler.require_a_broker()
            reconciler.not_checked += (
                f"what is in {link}, a link that is followed only if it is given as a path"
                for link in sources.skipped_links
            )
            examination = Examination(reads, index, findings, period)
            yield OpenLogs(reads, index, findings, period, reconciler, examination)
        except sqlite3.OperationalError as error:
            raise SealgateError(
                f"cannot keep the audit's temporary index: {error}",
                next_step="Set TMPDIR to a folder with three times the room of the records.jsonl files.",
            ) from None


def _limits(
    every_copy: Sequence[LogSummary], excused: int, period: Period, *, anchored: bool
) -> Iterator[str]:
    yield from (f"what follows the first bad line of {log.file}" for log in every_copy if log.damaged)
    logs = [log for log in every_copy if not log.duplicate]
    if period != ALL_TIME:
        yield f"decisions and requests outside the period, which runs {period}"
    if any(log.excerpt for log in logs):
        yield "whether the archive omits a replica or a server that none of its records of the period names"
        if not period.is_before(last := max(log.last_time or 0 for log in logs)):
            yield f"whether the logs go on after {iso_time(last)}, where the archive's records end"
    if any(log.witnessed for log in logs):
        yield "whether a log and its witness were rolled back together, " + (
            "in records that no earlier checkpoint covers"
            if anchored
            else "which takes an earlier checkpoint"
        )
    if any(log.public for log in logs):
        yield "whether a public model's unwitnessed logs are complete, and its own policy and clock sound"
    if not all(log.witnessed or log.public for log in logs):
        yield "whether the logs are complete, where no record is witnessed by the other side"
    if any(log.witnessed and log.unwitnessed for log in logs):
        yield "whether records were cut after the witnessed ones"
    if count := sum(log.requests_at_lease_end for log in logs):
        yield f"on which side of a lease's end {count_of(count, 'request')} fell, as the count ran across it"
    if excused:
        yield f"the stated cause of {count_of(excused, 'refusal')}, as an outage leaves no evidence"


def audit_logs(
    paths: Iterable[Path],
    broker_key: VerifierKey | None,
    *,
    allow_simulated: bool = False,
    policy: Policy | None = None,
    since: Iterable[Path] = (),
    period: Period = ALL_TIME,
    on_event: Callable[[Event], None] | None = None,
    workers: int | None = None,
) -> Audit:
    """Audit every log at or below `paths`, and in those that are archives. Findings are not raised.

    `on_event` gets each verified record of the period once, in the order of time, and each log's in its own
    order. An event's `log` is complete by then, but for its counts of outcomes and requests.
    """
    earlier = [saved for path in since for saved in load_checkpoints(path)]
    with open_logs(paths, broker_key, period) as logs:
        logs.reconciler.check_earlier(earlier)
        for event in logs.examination.events(broker_key, policy, workers):
            if on_event is not None:
                on_event(event)
        return logs.result(allow_simulated=allow_simulated, earlier=[saved.note for saved in earlier])


def verify_logs(
    paths: Iterable[Path], broker_key: VerifierKey | None, *, allow_simulated: bool
) -> list[LogSummary]:
    """As `audit_logs`, but raises a Refusal that lists the findings."""
    audit = audit_logs(paths, broker_key, allow_simulated=allow_simulated)
    audit.raise_for_findings()
    return list(audit.logs)
