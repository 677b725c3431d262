"""One customer's period as an archive that still verifies."""

import re
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from sealgate.audit import checks
from sealgate.audit.events import decision_in
from sealgate.audit.excerpts import Excerpt, choose_excerpts
from sealgate.audit.export_format import (
    ARCHIVE_VERSION,
    MANIFEST_FILE,
    Frontier,
    Manifest,
    add_member,
    end_archive,
)
from sealgate.audit.replay import stored_rules
from sealgate.audit.results import Period
from sealgate.audit.selection import paths_of_customer, refuse_skipped_links
from sealgate.audit.verification import OpenLogs, open_logs
from sealgate.errors import InputError, printable, raise_if_any
from sealgate.log.blobs import BlobStore
from sealgate.log.lines import RECORDS_FILE
from sealgate.log.notes import VerifierKey
from sealgate.log.reader import read_entries
from sealgate.policy.revocations import claimed_machine
from sealgate.protocol.archive import stored_bundle
from sealgate.protocol.records import Decision, record_of

# With one of these an excerpt would look sounder than its log. Other findings show in the archive too.
_DAMAGE = ("log.", checks.MISSING_LOG.id, checks.OTHER_BROKER.id)
_QUOTED = re.compile(rb'"(?:[^"\\\n]|\\.)*+"')


@dataclass(frozen=True)
class Exported:
    customer: str | None
    records: int
    simulated: bool


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A file that gets the name `path` only once it is whole."""
    if path.exists():
        raise InputError(f"{path} already exists", next_step="Remove it, or choose another --out.")
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        staged.touch(exist_ok=False)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield staged
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _chosen_customer(logs: OpenLogs, wanted: str | None) -> str | None:
    names = sorted({read.summary.customer for read in logs.reads if read.summary.customer})
    if wanted in names:
        return wanted
    if wanted is None and len(names) <= 1:
        return names[0] if names else None
    problem = f"no customer `{printable(wanted)}`" if wanted else "several customers"
    raise InputError(
        f"these logs hold {problem}", next_step=f"Pass --customer with one of: {printable(', '.join(names))}."
    )


def _has_comment(toml: bytes) -> bool:
    """The broker stores none. An owner's comment could name anyone."""
    return b"#" in _QUOTED.sub(b"", toml)


class _Writer:
    def __init__(self, archive: BinaryIO, index: sqlite3.Connection, customer: str | None) -> None:
        self.archive, self.index, self.customer = archive, index, customer
        self.records = 0
        self._rules = lru_cache(8)(stored_rules)
        index.execute("CREATE TABLE packed (log TEXT, name TEXT, PRIMARY KEY (log, name))")

    def add(self, excerpt: Excerpt) -> tuple[Frontier, ...]:
        read, frontiers, size = excerpt.read, [], 0
        path = read.source.folder / RECORDS_FILE
        with TemporaryFile() as kept:
            for entry in read_entries(path, read.log.origin, read.key, read.source.frontiers):
                if entry.checkpoint.size in excerpt:
                    if entry.before.size != size:
                        frontiers.append(Frontier(size=entry.before.size, peaks=entry.before.peaks))
                    if decision := decision_in(record_of(entry)):
                        self._add_blobs(excerpt, decision, entry.where)
                    kept.write(bytes(entry.line))
                    size, self.records = entry.checkpoint.size, self.records + 1
                    if size == excerpt.end:
                        break
            add_member(self.archive, f"{excerpt.name}/{RECORDS_FILE}", kept)
        return tuple(frontiers)

    def _add_blobs(self, excerpt: Excerpt, decision: Decision, where: str) -> None:
        folder = excerpt.read.source.folder
        if self.customer is not None:
            self._require_no_stranger(self.customer, folder, decision, where)
        for digest in decision.blobs.values():
            name = f"blobs/{digest[:2]}/{digest}.gz"
            if self.index.execute(
                "INSERT OR IGNORE INTO packed VALUES (?, ?)", (excerpt.name, name)
            ).rowcount:
                BlobStore(folder).get(digest)
                with (folder / name).open("rb") as file:
                    add_member(self.archive, f"{excerpt.name}/{name}", file)

    def _require_no_stranger(self, customer: str, folder: Path, decision: Decision, where: str) -> None:
        """The broker signed these digests, so an exporter could only leave such a part out, not trim it."""
        parts, blobs = decision.blobs, BlobStore(folder)
        digests = parts.get("policy", ""), parts.get("revocations")
        policy, revocations = self._rules(folder, *digests)
        machine = claimed_machine(stored_bundle(decision, blobs)) if revocations.revoke else None
        if (
            any(rule.customer != customer for rule in policy.allow)
            or revocations.matching(customer, decision.model, machine) != revocations
            or any(_has_comment(blobs.get(digest)) for digest in digests if digest)
        ):
            raise InputError(
                f"the policy or revocations stored for {where} may tell of others than `{customer}`",
                next_step="Export a later period, or use --format csv, which holds no policy.",
            )


def export_archive(
    paths: Iterable[Path],
    broker_key: VerifierKey | None,
    out: Path,
    *,
    customer: str | None,
    period: Period,
    allow_simulated: bool,
) -> Exported:
    """Without `customer`, the only one, or else the public models. Replays nothing."""
    paths = paths_of_customer(paths, customer)
    if customer is None:  # else that was checked before the paths were narrowed
        refuse_skipped_links(paths)
    with new_file(out) as staged, open_logs(paths, broker_key, period) as logs, staged.open("wb") as archive:
        raise_if_any(each.located for each in logs.findings.listed if each.failure.id.startswith(_DAMAGE))
        customer = _chosen_customer(logs, customer)
        excerpts = choose_excerpts(logs.reads, logs.index, customer, logs.period)
        if not excerpts:
            raise InputError(f"these logs hold no record {logs.period}")
        simulated = next((each.read.summary for each in excerpts if each.read.summary.simulated), None)
        if simulated and not allow_simulated:
            raise checks.SIMULATED.error("real hardware", f"a simulation in {simulated.folder}")
        writer = _Writer(archive, logs.index, customer)
        manifest = Manifest(
            version=ARCHIVE_VERSION,
            customer=customer,
            start=logs.period.start,
            end=logs.period.end,
            logs={excerpt.name: writer.add(excerpt) for excerpt in excerpts},
        )
        add_member(archive, MANIFEST_FILE, BytesIO(manifest.to_json()))
        end_archive(archive)
    return Exported(customer, writer.records, simulated is not None)
