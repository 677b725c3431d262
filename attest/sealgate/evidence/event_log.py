"""Replay of TDX event logs: the firmware's CCEL table, and dstack's JSON."""

from collections.abc import Iterator
from hashlib import sha384
from typing import Annotated

from pydantic import BaseModel, Field, RootModel, ValidationError

from sealgate.documents.model import Hex
from sealgate.documents.parsing import describe
from sealgate.evidence import checks
from sealgate.evidence.reader import Reader

_DIGEST_SIZE = 48
_SHA384 = 0x000C
_NO_ACTION = 3
_END_OF_LOG = 0xFFFFFFFF
_SPEC_ID = b"Spec ID Event03\0"
_SPEC_ID_OFFSET = 32
_DSTACK_RUNTIME_EVENT = 0x08000001
_MAX_DSTACK_EVENTS = 10_000


class _DstackEvent(BaseModel):
    imr: Annotated[int, Field(ge=0, le=3)]
    event_type: int
    digest: Hex
    event: str
    event_payload: Hex


class _DstackLog(RootModel[list[_DstackEvent]]):
    root: Annotated[list[_DstackEvent], Field(fail_fast=True, max_length=_MAX_DSTACK_EVENTS)]


def is_ccel(data: bytes) -> bool:
    return data.startswith(_SPEC_ID, _SPEC_ID_OFFSET)


def replay(log: bytes) -> dict[int, bytes]:
    """The value that the log gives to each RTMR that it accounts for.

    A CCEL ends at boot and the guest extends RTMR3 later, so that is left out unless the CCEL has events
    for it. dstack's log accounts for all four.
    """
    events, accounted_for = (_read_ccel(log)[0], 3) if is_ccel(log) else (list(_dstack_events(log)), 4)
    registers = dict.fromkeys(range(accounted_for), bytes(_DIGEST_SIZE))
    for index, digest in events:
        if len(digest) != _DIGEST_SIZE:
            raise checks.EVENT_LOG_MALFORMED.error("a SHA-384 digest in each event", f"{len(digest)} bytes")
        registers[index] = sha384(registers.get(index, bytes(_DIGEST_SIZE)) + digest).digest()
    return registers


def without_padding(ccel: bytes) -> bytes:
    """Firmware reserves up to a megabyte for the table, and fills little of it."""
    return ccel[: _read_ccel(ccel)[1]]


def _read_ccel(data: bytes) -> tuple[list[tuple[int, bytes]], int]:
    """The events that extend a register, and where the log ends."""
    log = Reader(data, checks.EVENT_LOG_MALFORMED)
    log.take(_SPEC_ID_OFFSET - 4, "the header")
    digest_sizes = _digest_sizes(log.take(log.number(4, "the header's size"), "the Spec ID event"))
    events: list[tuple[int, bytes]] = []
    while log.remaining >= 8:
        index, kind = log.number(4, "an index"), log.number(4, "an event type")
        if index == _END_OF_LOG or index == kind == 0:
            return events, log.offset - 8
        digests = {}
        for _ in range(log.number(4, "a digest count")):
            if (algorithm := log.number(2, "a digest algorithm")) not in digest_sizes:
                raise checks.EVENT_LOG_MALFORMED.error("an algorithm that the header lists", hex(algorithm))
            digests[algorithm] = log.take(digest_sizes[algorithm], "a digest")
        log.take(log.number(4, "an event's size"), "an event")
        if kind == _NO_ACTION:
            continue
        if not 1 <= index <= 4:
            raise checks.EVENT_LOG_MALFORMED.error("index 1 to 4, for RTMR0 to RTMR3", index)
        events.append((index - 1, digests.get(_SHA384, b"")))
    return events, log.offset


def _digest_sizes(spec_id_event: bytes) -> dict[int, int]:
    event = Reader(spec_id_event, checks.EVENT_LOG_MALFORMED)
    event.take(len(_SPEC_ID) + 8, "the signature and version")
    return {
        event.number(2, "an algorithm"): event.number(2, "a digest size")
        for _ in range(event.number(4, "the number of algorithms"))
    }


def _dstack_events(data: bytes) -> Iterator[tuple[int, bytes]]:
    try:
        events = _DstackLog.model_validate_json(data).root
    except ValidationError as error:
        raise checks.EVENT_LOG_MALFORMED.error(
            "a CCEL table or a JSON list of events", describe(_DstackLog, error)
        ) from None
    for event in events:
        if event.event_type != _DSTACK_RUNTIME_EVENT:
            yield event.imr, event.digest
            continue
        # People read these events (the compose hash is one), so the replay must prove their text.
        parts = (event.event_type.to_bytes(4, "little"), event.event.encode(), event.event_payload)
        digest = sha384(b":".join(parts)).digest()
        if event.digest not in (digest, b""):
            raise checks.EVENT_LOG_MALFORMED.error(f"{digest.hex()} for {event.event}", event.digest)
        yield event.imr, digest
