"""Binary evidence as people save it: as hex or base64, padded, or with a newline after it."""

import base64
import codecs
from contextlib import suppress

from sealgate.documents.model import parse_hex

DER_START = b"\x30\x82"  # a sequence with a length of two bytes
_PADDING = b"\0\r\n\t "


def is_text(data: bytes) -> bool:
    return data.isascii() or data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def decoded(text: str) -> bytes:
    """The bytes of hex, or of base64 in either alphabet. Empty for any other text."""
    compact = "".join(text.split()).strip('"')
    with suppress(ValueError):
        return bytes.fromhex(compact.lower().replace(":", "").removeprefix("0x"))
    with suppress(ValueError):
        bare = compact.rstrip("=")
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars=b"-_", validate=True)
    return b""


def unpadded(data: bytes, size: int) -> bytes:
    """Anything else after `size` bytes stays, for the parser to refuse."""
    return data if data[size:].strip(_PADDING) else data[:size]


def unpadded_der(data: bytes) -> bytes:
    return unpadded(data, 4 + int.from_bytes(data[2:4]))


def digests(texts: list[object], limit: int) -> list[bytes] | None:
    """A short list of SHA-256 values in hex, or None."""
    if len(texts) > limit:
        return None
    try:
        values = [parse_hex(text) if isinstance(text, str) else b"" for text in texts]
    except ValueError:
        return None
    return values if all(len(value) == 32 for value in values) else None
