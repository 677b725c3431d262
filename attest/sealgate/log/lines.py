"""One line of `records.jsonl`: a record, and the signature of the checkpoint that ends with it.

A line is thus complete in itself: one write and one fsync commit it, and the first bad signature
locates a change.
"""

import base64
import json
import re
from dataclasses import dataclass
from typing import Any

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
