"""The options that the `audit` commands share."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sealgate.errors import InputError, printable

if TYPE_CHECKING:
    from sealgate.audit import Audit, Event, Period

Paths = Annotated[
    list[Path], typer.Argument(metavar="PATH...", help="Folders that hold logs, or exported archives.")
]
KeyFile = Annotated[
    Path | None,
    typer.Option("--key", metavar="F", help="The broker's public key, broker.pub. Public models have none."),
]
PolicyFile = Annotated[
    Path | None, typer.Option("--policy", metavar="F", help="Also judge each grant by this policy.")
]
Since = Annotated[
    list[Path] | None,
    typer.Option("--since", metavar="CHECKPOINT", help="Earlier checkpoints that the logs must extend."),
]
AllowSimulated = Annotated[bool, typer.Option("--allow-simulated", help="Accept logs of simulated hardware.")]
From = Annotated[
    str | None, typer.Option("--from", metavar="TIME", help="The period's first day or moment, in UTC.")
]
To = Annotated[
    str | None, typer.Option("--to", metavar="TIME", help="Its last day, or the moment at which it ends.")
]

_DAY_SECONDS = 86400
_LATEST_TIME = 1 << 37


def _seconds(option: str, given: str | None, *, whole_day: bool) -> int | None:
    if given is None:
        return None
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
    if not 0 <= seconds < _LATEST_TIME:
        raise InputError(
            f"{option}: `{printable(text)}` is not a usable time",
            next_step="Give one such as 2026-03-31 or 2026-03-31T12:00:00Z, or seconds since 1970.",
        )
    return seconds


def period_of(start: str | None, end: str | None) -> "Period":
    from sealgate.audit import Period

    return Period(_seconds("--from", start, whole_day=False), _seconds("--to", end, whole_day=True))


def run_audit(
    paths: list[Path],
    key: Path | None,
    *,
    allow_simulated: bool,
    start: str | None = None,
    end: str | None = None,
    policy: Path | None = None,
    since: list[Path] | None = None,
    on_event: "Callable[[Event], None] | None" = None,
) -> "Audit":
    from sealgate.audit import audit_logs
    from sealgate.log.notes import VerifierKey
    from sealgate.policy import load_policy

    return audit_logs(
        paths,
        VerifierKey.load(key) if key else None,
        allow_simulated=allow_simulated,
        policy=load_policy(policy) if policy else None,
        since=since or (),
        period=period_of(start, end),
        on_event=on_event,
    )
