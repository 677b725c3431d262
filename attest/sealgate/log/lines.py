"""One line of `records.jsonl`: a record, and the signature of the checkpoint that ends with it.

A line is thus complete in itself: one write and one fsync commit it, and the first bad signature
locates a change.
"""

import base64
import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from sealgate.errors import NotGenuine
from sealgate.log import checks

RECORDS_FILE = "records.jsonl"
CHECKPOINT_FILE = "checkpoint"
MAX_LINE_BYTES = 1 << 20

# The last character of the signature is restricted so that each signature has one spelling.
_LINE = re.compile(rb'\{"record":(\{.*\}),"signature":"([A-Za-z0-9+/]{85}[AQgw]==)"\}\r?\n')


@dataclass(frozen=True)
class Line:
    leaf: bytes
    signature: bytes

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Line":
        match = _LINE.fullmatch(data) if len(data) <= MAX_LINE_BYTES else None
        if match is None:
            raise checks.FORMAT.error("a record and its signature", f"something else at {where}")
        return cls(match[1], base64.b64decode(match[2]))

    def fields(self, where: str) -> dict[str, Any]:
        try:
            fields: dict[str, Any] = json.loads(self.leaf)
        except (ValueError, RecursionError):
            raise checks.FORMAT.error("a JSON object", f"something else at {where}") from None
        return fields

    def __bytes__(self) -> bytes:
        return b'{"record":%s,"signature":"%s"}\n' % (self.leaf, base64.b64encode(self.signature))


def lines_from_record(file: BinaryIO, index: int, end: int) -> Iterator[bytes]:
    """The lines from that of record `index` to the offset `end`, found by bisection. Not verified."""

    def line_at_or_after(offset: int) -> bytes:
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline(MAX_LINE_BYTES)
        return next_line()

    def next_line() -> bytes:
        return file.readline(MAX_LINE_BYTES) if file.tell() < end else b""

    def is_far_enough(offset: int) -> bool:
        if not (data := line_at_or_after(offset)):
            return True
        try:
            found = Line.parse(data, "").fields("").get("index")
        except NotGenuine:  # damage among old records must not hide the new ones
            return False
        return isinstance(found, int | float) and found >= index

    data = line_at_or_after(bisect_left(range(end), True, key=is_far_enough))
    while data:
        yield data
        data = next_line()
