"""Recent refusals, read from the ends of the logs so that their age costs nothing. Not verified."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sealgate.audit.logs import BrokerLog, broker_logs
from sealgate.errors import Kind
from sealgate.log import checks
from sealgate.log.lines import MAX_LINE_BYTES, RECORDS_FILE, Line
from sealgate.protocol.records import Decision, parse_record

_BLOCK_BYTES = 1 << 20
_DISORDER_SECONDS = 900  # a slow decision is written after later ones


def _lines_backwards(path: Path) -> Iterator[bytes]:
    """A last line without its newline was never acknowledged, and is left out."""
    with path.open("rb") as file:
        offset, rest = file.seek(0, os.SEEK_END), b""
        while offset:
            size = min(offset, _BLOCK_BYTES)
            offset = file.seek(offset - size)
            lines = (file.read(size) + rest).splitlines(keepends=True)
            rest = lines.pop(0) if offset and lines else b""
            if len(rest) > MAX_LINE_BYTES:
                raise checks.FORMAT.error("a record and its signature", f"something longer in {path}")
            yield from (line for line in reversed(lines) if line.endswith(b"\n"))


def _verdicts(log: BrokerLog, since: int) -> Iterator[tuple[str, int, bytes | None]]:
    """Newest first, without outages: the server, the time, and the line if the policy refused."""
    where = str(log.folder / RECORDS_FILE)
    for data in _lines_backwards(log.folder / RECORDS_FILE):
        fields: dict[str, Any] = Line.parse(data, where).fields(where)
        match fields:
            case {"time": int(time)} if time < since - _DISORDER_SECONDS:
                return
            case {"failures": [{"kind": Kind.COULD_NOT_CHECK}, *_]}:
                continue
            case {"type": "decision", "time": int(time), "identity_digest": str(server)} if time >= since:
                match fields:
                    case {"outcome": "refused", "failures": [{"kind": Kind.NOT_ALLOWED}, *_]}:
                        yield server, time, data
                    case _:
                        yield server, time, None


def latest_refusals(log_dir: Path, since: int) -> Iterator[tuple[BrokerLog, Decision]]:
    """Of each server whose last verdict, at any replica, came from the policy and was no. Newest first."""
    latest: dict[tuple[str, str], tuple[int, BrokerLog, bytes | None]] = {}
    for log in broker_logs(log_dir):
        for server, time, refusal in _verdicts(log, since):
            if (log.customer, server) not in latest or time > latest[log.customer, server][0]:
                latest[log.customer, server] = time, log, refusal
    for _, log, refusal in sorted(latest.values(), key=lambda verdict: -verdict[0]):
        if refusal is not None:
            where = str(log.folder / RECORDS_FILE)
            if isinstance(record := parse_record(Line.parse(refusal, where).fields(where), where), Decision):
                yield log, record
