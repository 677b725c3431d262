"""The firmware's log of what it measured into a TD's RTMRs."""

from pathlib import Path

from sealgate.errors import Refusal
from sealgate.evidence import event_log, tdx
from sealgate.evidence.types import MAX_EVENT_LOG_BYTES


def boot_log(path: Path, quote: bytes) -> bytes | None:
    """Only a log that explains this quote. Rules pin the registers, so a machine can do without one."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            table = file.read(MAX_EVENT_LOG_BYTES)
        if not event_log.is_ccel(table):
            return None
        log, rtmrs = event_log.without_padding(table), tdx.parse_quote(quote).rtmrs
        return log if all(rtmrs[index] == value for index, value in event_log.replay(log).items()) else None
    except (OSError, Refusal):
        return None
