"""The base type of every stored or sent document, and its field types."""

import base64
import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer


class Document(BaseModel):
    """Immutable, and strict about unknown fields. Errors never quote the input, which may be secret."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    def to_json(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()


def _from_base64(value: object) -> object:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


def parse_hex(text: str) -> bytes:
    """Hex as people paste it: either case, a leading 0x, spaces or colons."""
    digits = re.sub(r"[\s:]", "", text).lower().removeprefix("0x")
    if not re.fullmatch(r"(?:[0-9a-f]{2})*", digits):
        raise ValueError("must be pairs of hex digits")
    return bytes.fromhex(digits)


def _from_hex(value: object) -> object:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise ValueError("must be hex digits in quotes")
    return parse_hex(value)


def of_length(size: int) -> AfterValidator:
    def check(value: bytes) -> bytes:
        if len(value) != size:
            raise ValueError(f"must be {size} bytes ({2 * size} hex digits), not {len(value)}")
        return value

    return AfterValidator(check)


_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _from_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d{1,9})\s*([smhd]?)\s*", value.lower())
    if match is None:
        raise ValueError('must be a number of seconds or a duration such as "15m", "24h" or "7d"')
    return int(match[1]) * _UNIT_SECONDS[match[2]]


def duration_text(seconds: int) -> str:
    """As a config file would have it, in the largest unit that fits."""
    unit = next(unit for unit in "dhms" if seconds % _UNIT_SECONDS[unit] == 0)
    return f"{seconds // _UNIT_SECONDS[unit]}{unit}"


def _from_model_digest(value: object) -> object:
    if not isinstance(value, str):
        return value
    digest = parse_hex(value.strip().lower().removeprefix("sha256:"))
    if len(digest) != 32:
        raise ValueError('must be "sha256:" and 64 hex digits, as `sealgate model digest` prints it')
    return f"sha256:{digest.hex()}"


Base64 = Annotated[
    bytes,
    BeforeValidator(_from_base64),
    PlainSerializer(lambda value: base64.b64encode(value).decode(), return_type=str, when_used="json"),
]
Hex = Annotated[
    bytes, BeforeValidator(_from_hex), PlainSerializer(bytes.hex, return_type=str, when_used="json")
]
Hex32 = Annotated[Hex, of_length(32)]
Hex48 = Annotated[Hex, of_length(48)]
Seconds = Annotated[int, Field(strict=True, gt=0, le=3650 * 86400), BeforeValidator(_from_duration)]
END_OF_TIME = 1 << 37  # in the year 6325, so any earlier time can be shown as a date
UnixTime = Annotated[int, Field(ge=0, lt=END_OF_TIME)]
ModelDigest = Annotated[str, BeforeValidator(_from_model_digest)]

# Safe as a folder name, a metric label and part of a checkpoint's origin.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
