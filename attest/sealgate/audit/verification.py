"""Signatures, trees and stored parts of each log, and what each side witnessed of the other."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sealgate.audit import checks
from sealgate.audit.logs import BrokerLog, ServerLog, identify, log_folders
from sealgate.errors import Failure, InputError, Refusal, raise_if_any
from sealgate.log import checks as log_checks
from sealgate.log.blobs import BlobStore
from sealgate.log.notes import Checkpoint, VerifierKey
from sealgate.log.reader import check_contains, has_torn_line, read_log
from sealgate.protocol.identity import parse_identity
from sealgate.protocol.records import Answered, AnyRecord, Booted, Decision, Served, record_of, server_origin


@dataclass
class LogSummary:
    folder: str
    origin: str
    side: Literal["broker", "server"]
    records: int = 0
    witnessed: int = 0  # records that the other side's given logs vouch for
    outcomes: Counter[str] = field(default_factory=Counter)
    requests: int = 0
    simulated: bool = False
    vouched: bool = True  # False for a server that never got a grant: its records are only its own word
    torn_last_line: bool = False  # a write that a crash cut short; it was never acknowledged


@dataclass
class _Read:
    log: BrokerLog | ServerLog
    key: VerifierKey
    summary: LogSummary
    roots: list[bytes] = field(default_factory=list)  # at each size from 1

    def records(self) -> Iterator[AnyRecord]:
        self.roots.clear()
        for entry in read_log(self.log.folder, self.log.origin, self.key):
            self.roots.append(entry.checkpoint.root)
            yield record_of(entry)


class _Audit:
    def __init__(self, broker_key: VerifierKey) -> None:
        self._broker_key = broker_key
        self.reads: list[_Read] = []
        self.failures: list[Failure] = []
        self._witnessed: dict[str, set[Checkpoint]] = defaultdict(set)  # by origin
        self._named_by_broker: set[bytes] = set()
        self._given: set[str] = set()  # origins
        self._granted: set[bytes] = set()
        self._copied_by_broker: set[str] = set()  # origins

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """One bad log does not hide what is wrong with the next."""
        try:
            yield
        except Refusal as error:
            self.failures += error.failures

    def read(self, folder: Path) -> None:
        with self._collecting():
            log = identify(folder)
            if log is not None:
                self._given.add(log.origin)
            if isinstance(log, BrokerLog):
                self.reads.append(self._read_broker(log))
            elif log is not None:
                self.reads.append(self._read_server(log))

    def _witness(self, note: str | None, key: VerifierKey) -> None:
        if note is not None:
            checkpoint = Checkpoint.open(note, key)
            self._witnessed[checkpoint.origin].add(checkpoint)

    def _heard_of(self, identity_digest: bytes, outcome: str) -> None:
        self._named_by_broker.add(identity_digest)
        if outcome == "granted":
            self._granted.add(identity_digest)

    def _read_broker(self, log: BrokerLog) -> _Read:
        read = _Read(log, self._broker_key, LogSummary(str(log.folder), log.origin, "broker"))
        blobs, intact = BlobStore(log.folder), set[str]()
        for record in read.records():
            if not isinstance(record, Decision):
                continue
            read.summary.outcomes[record.outcome] += 1
            read.summary.simulated |= record.simulated
            for digest in set(record.blobs.values()) - intact:
                blobs.get(digest)
                intact.add(digest)
            self._heard_of(record.identity_digest, record.outcome)
            if record.server_checkpoint is not None:
                self._copied_by_broker.add(server_origin(record.identity_digest))
            identity = parse_identity(blobs.get(record.blobs["identity"]).decode())
            self._witness(record.server_checkpoint, VerifierKey.parse(identity.keys.signing))
        return read

    def _read_server(self, log: ServerLog) -> _Read:
        read = _Read(log, log.key, LogSummary(str(log.folder), log.origin, "server"))
        for record in read.records():
            if isinstance(record, Booted):
                read.summary.simulated |= record.simulated
            elif isinstance(record, Served):
                read.summary.requests += sum(record.counts.values())
            elif isinstance(record, Answered):
                if log.identity.broker_key != str(self._broker_key):
                    raise checks.OTHER_BROKER.error(
                        self._broker_key, f"{log.identity.broker_key} in {log.folder}"
                    )
                answer = record.answer.open(self._broker_key, identity=log.identity_digest, session=None)
                read.summary.outcomes[answer.outcome] += 1
                read.summary.simulated |= answer.simulated
                self._heard_of(log.identity_digest, answer.outcome)
                self._witness(answer.checkpoint, self._broker_key)
        return read

    def reconcile(self) -> None:
        for origin in sorted(self._copied_by_broker - self._given):
            self.failures.append(checks.MISSING_LOG.failure(origin, "no such log"))
        longest: dict[str, _Read] = {}
        for read in self.reads:
            with self._collecting():
                self._check_against_witness(read)
            if len(read.roots) >= len(longest.setdefault(read.log.origin, read).roots):
                longest[read.log.origin] = read
        for read in self.reads:
            if read.roots[-1] != longest[read.log.origin].roots[len(read.roots) - 1]:
                other = longest[read.log.origin].log.folder
                self.failures.append(
                    log_checks.FORK.failure(f"the records in {other}", f"others in {read.log.folder}")
                )

    def _check_against_witness(self, read: _Read) -> None:
        log, summary = read.log, read.summary
        checkpoints = self._witnessed[log.origin]
        summary.witnessed = max((checkpoint.size for checkpoint in checkpoints), default=0)
        if summary.witnessed > len(read.roots):
            # A live log may have grown since it was read.
            for _ in read.records():
                pass
        summary.records, summary.torn_last_line = len(read.roots), has_torn_line(log.folder)
        for checkpoint in checkpoints:
            root_there = read.roots[checkpoint.size - 1] if checkpoint.size <= len(read.roots) else None
            check_contains(checkpoint, len(read.roots), root_there, log.folder)
        if isinstance(log, ServerLog):
            if log.identity_digest not in self._named_by_broker:
                raise checks.UNVOUCHED.error("an answer or a decision", f"none for {log.folder}")
            summary.vouched = log.identity_digest in self._granted


def verify_logs(paths: Iterable[Path], broker_key: VerifierKey, *, allow_simulated: bool) -> list[LogSummary]:
    """Every log at or below `paths`. Raises a Refusal that lists what is wrong with any of them."""
    audit, seen = _Audit(broker_key), set[Path]()
    for path in paths:
        folders = list(log_folders(path))
        if not folders:
            raise InputError(
                f"{path} holds no audit log", next_step="Give a folder with a records.jsonl in or below it."
            )
        for folder in folders:
            if folder.resolve() not in seen:
                seen.add(folder.resolve())
                audit.read(folder)
    audit.reconcile()
    summaries = [read.summary for read in audit.reads]
    simulated = next((summary for summary in summaries if summary.simulated), None)
    if simulated is not None and not allow_simulated:
        audit.failures.append(
            checks.SIMULATED.failure("real hardware", f"a simulation in {simulated.folder}")
        )
    raise_if_any(audit.failures)
    if not summaries:
        raise InputError("the logs hold no record yet")
    return summaries
