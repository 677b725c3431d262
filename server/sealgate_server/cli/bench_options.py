"""The values of `sealgate bench`'s options, as people type them."""

import os
import re
from pathlib import Path

from sealgate.documents.files import read_text
from sealgate.errors import InputError, printable

_NUMBER = r"(?:[0-9]{1,9}(?:\.[0-9]+)?|\.[0-9]+)"


def counts(flag: str, text: str | None, most: int) -> tuple[int, ...]:
    """A k is 1,024. A leading zero is refused, so that 1,024 is not read as 1 and 24."""
    matches = [re.fullmatch(r"([1-9][0-9]{0,8})([kK]?)", item) for item in _items(text)]
    found = [int(match[1]) * (1024 if match[2] else 1) for match in matches if match]
    if len(found) < len(matches) or max(found, default=0) > most:
        raise _wrong(flag, text, f"whole numbers from 1 to {most}, such as 1,4,16")
    return tuple(sorted(set(found)))


def rates(text: str | None, most: int) -> tuple[float, ...]:
    found = [float(item) if re.fullmatch(_NUMBER, item) else 0 for item in _items(text)]
    if not all(0.001 <= each <= most for each in found):
        raise _wrong("--rate", text, f"numbers from 0.001 to {most}, such as 0.5,1,2")
    return tuple(sorted(set(found)))


def seconds(flag: str, text: str) -> float:
    match = re.fullmatch(rf"\s*({_NUMBER})\s*(ms|s)\s*", text.lower())
    if not match or not float(match[1]):
        raise _wrong(flag, text, "a time with its unit, such as 2s or 50ms")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def percentage(flag: str, text: str) -> float:
    """Above 1, since 0.95 would be a gate that nothing fails."""
    match = re.fullmatch(rf"\s*({_NUMBER})\s*%?\s*", text)
    if not match or not 1 < float(match[1]) <= 100:
        raise _wrong(flag, text, "a percentage above 1 and up to 100, such as 95")
    return float(match[1])


def gpus(text: str) -> tuple[str, ...]:
    match = re.fullmatch(r"\s*(?:([1-9][0-9]{0,2})\s*[x\u00d7]\s*)?([^\W\d].*?)\s*", text)
    if not match:
        raise _wrong("--gpus", text, 'a count and a name, such as "8x NVIDIA B200"')
    return (match[2],) * int(match[1] or 1)


def fields(texts: list[str] | None) -> set[str]:
    return {item.replace("-", "_") for text in texts or () for item in _items(text)}


def api_key(file: Path | None) -> str | None:
    key = (read_text(file, 1 << 16) if file else os.environ.get("SEALGATE_API_KEY", "")).strip()
    if (file or key) and not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"{file or 'SEALGATE_API_KEY'} must hold one API key, and nothing else")
    return key or None


def _items(text: str | None) -> list[str]:
    return [] if text is None else re.split(r"[\s,]+", text.strip(", "))


def _wrong(flag: str, text: str | None, wanted: str) -> InputError:
    return InputError(f"{flag} takes {wanted}, not `{printable(text)}`")
