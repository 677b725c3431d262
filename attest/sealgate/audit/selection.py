"""Picking one customer's logs before the audit, so that nothing of another's reaches the result."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from sealgate.audit.checkpoints import SavedCheckpoint, claimed_checkpoint
from sealgate.audit.export_format import MANIFEST_FILE
from sealgate.audit.logs import BrokerLog, ServerLog, identify, log_folders, skipped_links
from sealgate.errors import InputError, Refusal, printable
from sealgate.log.lines import RECORDS_FILE
from sealgate.log.reader import read_log
from sealgate.protocol.answer import Answer
from sealgate.protocol.records import SERVER_COPIES_FOLDER, Answered, record_of, replica_and_customer


def _answered_as(log: ServerLog) -> str | None:
    for entry in read_log(log.folder, log.origin, log.key):
        if isinstance(record := record_of(entry), Answered):
            seen = claimed_checkpoint(Answer.model_validate_json(record.answer.payload).checkpoint or "")
            return replica_and_customer(seen.origin)[1] if seen else None
    return None


def _home_of(place: Path) -> Path:
    """The broker's log that holds this copy of a server's, or else the place itself."""
    is_copy = place.parent.name == SERVER_COPIES_FOLDER and re.fullmatch("[0-9a-f]{64}", place.name)
    return place.parent.parent if is_copy else place


def _customer_at(home: Path) -> str | None:
    with suppress(Refusal):
        if isinstance(log := identify(home), BrokerLog):
            return log.customer
    return None


def _may_be_of(customer: str, folder: Path) -> bool:
    """A log too damaged to tell is kept, unless its place tells: leaving it out could hide a failure."""
    home = _home_of(folder.resolve())
    if home.name == customer:
        return True
    if (owner := _customer_at(home)) is not None:
        return owner == customer
    try:
        if not isinstance(log := identify(folder), ServerLog):
            return False
        # A copy that holds no answer yet, and was reached through a link, has only the link's place.
        return (_answered_as(log) or _customer_at(_home_of(folder.absolute()))) == customer
    except (Refusal, ValidationError):
        return not ((home / "blobs").is_dir() or (home / SERVER_COPIES_FOLDER).is_dir())


def refuse_skipped_links(paths: Sequence[Path]) -> None:
    """For results that have no place to say that a folder was left out."""
    for link in skipped_links(paths):
        raise InputError(
            f"{printable(link)} is a link to a folder, which would be left out",
            next_step="Give it as a path too, or remove it.",
        )


def paths_of_customer(given: Iterable[Path], customer: str | None) -> list[Path]:
    paths = list(given)
    if customer is None:
        return paths
    refuse_skipped_links(paths)
    chosen: list[Path] = []
    for path in paths:
        is_archive = path.name != RECORDS_FILE if path.is_file() else (path / MANIFEST_FILE).is_file()
        folders = [] if is_archive else list(log_folders(path))
        # An archive names its own customer, and a path with no log gets the audit's own error.
        chosen += [folder for folder in folders if _may_be_of(customer, folder)] if folders else [path]
    if not chosen:
        raise InputError(
            f"these paths hold no log of the customer {printable(customer)}",
            next_step="Customers are the folders in the broker's <log_dir>/<replica>.",
        )
    return chosen


def checkpoints_of_customer(
    earlier: Iterable[SavedCheckpoint], customer: str, origins: Container[str]
) -> Iterator[SavedCheckpoint]:
    """A server's origin names no customer. If its log is gone, the broker's log shows that."""
    for saved in earlier:
        origin = saved.checkpoint.origin
        if origin in origins or (
            origin.startswith("sealgate/broker/") and replica_and_customer(origin)[1] == customer
        ):
            yield saved
