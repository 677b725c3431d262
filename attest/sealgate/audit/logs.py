"""Finding logs in folders, and whose they are."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sealgate.errors import InputError, printable
from sealgate.log import checks
from sealgate.log.lines import CHECKPOINT_FILE, RECORDS_FILE
from sealgate.log.notes import VerifierKey
from sealgate.log.reader import first_record, read_log
from sealgate.protocol import binding
from sealgate.protocol.identity import Identity, parse_identity
from sealgate.protocol.records import (
    Booted,
    BrokerOpened,
    Decision,
    broker_origin,
    parse_record,
    record_of,
    server_origin,
)


@dataclass(frozen=True)
class BrokerLog:
    folder: Path
    origin: str
    customer: str


@dataclass(frozen=True)
class ServerLog:
    folder: Path
    origin: str
    identity: Identity
    identity_digest: bytes

    @property
    def key(self) -> VerifierKey:
        return VerifierKey.parse(self.identity.keys.signing)


def _raise(error: OSError) -> None:
    raise InputError(f"cannot read {printable(error.filename)}: {error.strerror}")


def log_folders(path: Path) -> Iterator[Path]:
    """Every log at or below `path`, which may also be a log's own records file."""
    if path.name == RECORDS_FILE and path.is_file():
        path = path.parent
    for folder, subfolders, files in os.walk(path, onerror=_raise):
        is_log = RECORDS_FILE in files or CHECKPOINT_FILE in files
        subfolders[:] = sorted(name for name in subfolders if not (is_log and name == "blobs"))
        if is_log:
            yield Path(folder)


def _linked_folders(path: Path) -> Iterator[Path]:
    """Those that `log_folders` does not enter, since a link in someone else's logs could lead anywhere."""
    for folder, subfolders, _ in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if name != "blobs")
        yield from (link for name in subfolders if (link := Path(folder, name)).is_symlink())


def skipped_links(given: Sequence[Path]) -> list[Path]:
    """The links below these paths whose targets none of them holds."""
    entered = {path.resolve() for path in given}
    links = (link for path in given for link in _linked_folders(path))
    return [link for link in links if entered.isdisjoint((target := link.resolve(), *target.parents))]


def identify(folder: Path) -> BrokerLog | ServerLog | None:
    """What the first record claims; reading the log checks it. None if nothing was ever committed."""
    has_checkpoint = (folder / CHECKPOINT_FILE).exists()  # first, as a running writer adds it last
    fields = first_record(folder) if (folder / RECORDS_FILE).is_file() else None
    if fields is None:
        if has_checkpoint:
            raise checks.CUT.error("the records of its checkpoint", f"none in {folder}")
        return None
    where = f"line 1 of {folder / RECORDS_FILE}"
    match parse_record(fields, where):
        case BrokerOpened(key=key, replica=replica, customer=customer):
            return BrokerLog(folder, broker_origin(VerifierKey.parse(key), replica, customer), customer)
        case Booted(identity=identity):
            digest = binding.identity_digest(identity)
            return ServerLog(folder, server_origin(digest), parse_identity(identity), digest)
    raise checks.ORDER.error("a record that opens a log", f"another at {where}")


def broker_logs(log_dir: Path) -> Iterator[BrokerLog]:
    """The logs in a broker's `log_dir`, without its copies of the servers'."""
    for records in sorted(log_dir.glob(f"*/*/{RECORDS_FILE}")):
        if isinstance(log := identify(records.parent), BrokerLog):
            yield log


def decisions_in(log: BrokerLog, key: VerifierKey) -> Iterator[Decision]:
    for entry in read_log(log.folder, log.origin, key):
        if isinstance(record := record_of(entry), Decision):
            yield record
