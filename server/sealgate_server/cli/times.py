"""Times as people type them in an option."""

import re
from datetime import UTC, datetime

from sealgate.errors import InputError, printable

_DAY_SECONDS = 86400


def parse_time(option: str, given: str | None, *, whole_day: bool = False) -> int | None:
    """Unix seconds. With `whole_day`, a day without a time means its end."""
    if given is None:
        return None
    from sealgate.documents.model import END_OF_TIME

    text = given.strip()
    try:
        if re.fullmatch(r"[0-9]{9,}", text):
            seconds = int(text)
        else:
            moment = datetime.fromisoformat(text)
            seconds = int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
            seconds += _DAY_SECONDS if whole_day and len(text) <= len("2030-01-31") else 0
    except ValueError:
        seconds = -1
    if not 0 <= seconds < END_OF_TIME:
        raise InputError(
            f"{option}: `{printable(text)}` is not a usable time",
            next_step="Give one such as 2026-03-31 or 2026-03-31T12:00:00Z, "
            "or seconds (not milliseconds) since 1970.",
        )
    return seconds
