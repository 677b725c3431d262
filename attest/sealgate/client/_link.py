"""A TLS connection to a peer that is not verified yet, and the one request that such a peer may see."""

import os
import ssl
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import httpcore2

from sealgate.client import _checks as checks
from sealgate.client._io import Http, Io
from sealgate.documents.files import MAX_TEXT_BYTES
from sealgate.errors import Refusal

ROUTE = b"/.well-known/sealgate"
FETCH_SECONDS = 30.0

_BUSY = (429, 502, 503, 504)
_PAUSES = (0, 0, 0, 0.02, 0.05, 0.1, 0.1, 0.2, 0.2, 0.4, 0.4, 0.5)

# What a balancer's client sees of a replica that is starting or going away.
DROPPED = (
    httpcore2.NetworkError,
    httpcore2.RemoteProtocolError,
    httpcore2.ConnectionNotAvailable,
    ssl.SSLError,
)


class Busy(Exception):
    """The peer has no evidence to show at the moment."""

    def __init__(self, status: int, retry_after: str | None) -> None:
        self.status = status
        self.seconds = int(retry_after[:6]) if retry_after and retry_after.isdecimal() else 1

    def refusal(self) -> Refusal:
        return checks.NOT_READY.error("status 200", self.status)


def pauses(within: float | None) -> Iterator[float]:
    """Before each further attempt to find a replica that is ready."""
    deadline = time.monotonic() + (FETCH_SECONDS if within is None else within)
    return (seconds for seconds in _PAUSES if time.monotonic() + seconds < deadline)


def header(response: httpcore2.Response, name: str) -> str | None:
    wanted = name.encode()
    return next((value.decode("latin-1") for key, value in response.headers if key.lower() == wanted), None)


@dataclass(frozen=True)
class Link:
    origin: httpcore2.Origin
    http: Http
    certificate: bytes
    process: int = field(default_factory=os.getpid)


async def connect(io: Io, origin: httpcore2.Origin, tls: ssl.SSLContext, timeout: float | None) -> Link:
    try:
        return Link(origin, *await io.connect(origin, tls, timeout))
    except httpcore2.ConnectError as error:
        cause = error.__cause__ or error.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise checks.CERTIFICATE.error("one from a trusted authority, for this host", cause) from None
        raise


async def fetch(io: Io, link: Link, timeout: float | None, nonce: bytes | None = None) -> bytes:
    """What the peer publishes. The request holds nothing of the caller's."""
    origin, seconds = link.origin, min(timeout or FETCH_SECONDS, FETCH_SECONDS)
    target = ROUTE + (b"?nonce=" + nonce.hex().encode() if nonce else b"")
    host = b"[%b]" % origin.host if b":" in origin.host else origin.host
    request = httpcore2.Request(
        "GET",
        httpcore2.URL(scheme=origin.scheme, host=origin.host, port=origin.port, target=target),
        headers=[(b"host", host if origin.port == 443 else b"%b:%d" % (host, origin.port))],
        extensions={"timeout": {"read": seconds, "write": seconds}},
    )
    document, deadline = bytearray(), time.monotonic() + FETCH_SECONDS

    def take(part: bytes) -> None:
        document.extend(part)
        if len(document) > MAX_TEXT_BYTES:
            raise checks.NO_EVIDENCE.error(f"at most {MAX_TEXT_BYTES:,} bytes", "more")
        if time.monotonic() > deadline:
            raise httpcore2.ReadTimeout(f"the server's evidence took over {FETCH_SECONDS:.0f} s to arrive")

    response = await io.send(link.http, request)
    try:
        if response.status in _BUSY:
            raise Busy(response.status, header(response, "retry-after"))
        if response.status != 200:
            raise checks.NO_EVIDENCE.error(f"status 200 from {ROUTE.decode()}", response.status)
        await io.pour(response.stream, take)
    finally:
        await io.close(response)
    return bytes(document)
