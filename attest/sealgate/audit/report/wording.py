"""Numbers and times as people say them."""

from datetime import UTC, datetime

from sealgate.audit.results import count_of, iso_time

_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


def duration(seconds: int) -> str:
    """In the two largest units."""
    parts: list[str] = []
    for name, size in _UNITS:
        count, seconds = divmod(seconds, size)
        if count or parts:
            parts.append(count_of(count, name) if count else "")
    return " ".join(parts[:2]).strip() or "under a second"


def moment(seconds: int) -> str:
    try:
        time = datetime.fromtimestamp(seconds, UTC)
    except (OverflowError, OSError, ValueError):
        return iso_time(seconds)
    return f"{time.day} {time:%b %Y, %H:%M}"


def between(first: int, last: int) -> list[str]:
    """In parts that should each stay on one line."""
    start, end = moment(first), moment(last)
    if start == end:
        return [start]
    day = start.rpartition(" ")[0]
    return [start, f"to {end.removeprefix(day).strip()}"]


def fingerprint(digest: str) -> str:
    return digest.rpartition(":")[2][:12]
