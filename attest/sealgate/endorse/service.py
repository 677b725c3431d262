"""HTTP to one vendor, bounded in time, attempts and size."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
from cryptography import x509

from sealgate import __version__
from sealgate.endorse.config import is_loopback
from sealgate.errors import Check

DEADLINE_SECONDS = 30.0
_CONNECT_SECONDS = 5.0
_PAUSES = (0.25, 0.75)  # between attempts
_RATE_LIMIT_PAUSE = 10.0  # KDS's pace, for a 429 that names none
_SHOWN_BODY_BYTES = 200


@dataclass(frozen=True)
class Answer:
    url: str
    status: int
    headers: httpx2.Headers
    body: bytes
    had_credentials: bool


class Service:
    def __init__(self, base_url: str, *, unreachable: Check, bad_answer: Check, max_bytes: int) -> None:
        self._base_url = base_url
        self._unreachable = unreachable
        self._bad_answer = bad_answer
        self._max_bytes = max_bytes
        self._client: httpx2.Client | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._client:
                self._client.close()

    def _connected(self) -> httpx2.Client:
        """Made on first use, so that a bad proxy setting troubles only the vendors that are behind it."""
        with self._lock:
            try:
                self._client = self._client or httpx2.Client(
                    headers={"User-Agent": f"sealgate/{__version__}"},
                    follow_redirects=False,
                    # With a transport of its own, the client ignores the environment's proxies.
                    transport=httpx2.HTTPTransport() if is_loopback(self._base_url) else None,
                )
            except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
                # The message could quote a proxy's password.
                raise self._unreachable.error(
                    "an HTTP(S) proxy or none in *_PROXY, and readable SSL_CERT_* paths", type(error).__name__
                ) from None
            return self._client

    def ask(self, path: str, *, json: object = None, headers: Mapping[str, str] | None = None) -> Answer:
        """GET, or POST if there is `json`. Outages are tried again; any other status is returned."""
        url = self._base_url + path
        deadline = time.monotonic() + DEADLINE_SECONDS
        for pause in (*_PAUSES, DEADLINE_SECONDS):
            try:
                answer = self._ask_once(url, json, headers, deadline)
            except httpx2.TransportError as error:
                problem = f"{type(error).__name__}: {error}"
            except httpx2.DecodingError:
                raise self._bad_answer.error(f"an answer from {url}", "broken compression") from None
            else:
                if answer.status < 500 and answer.status not in (408, 429):
                    return answer
                problem = f"HTTP {answer.status}"
                if answer.status == 429:
                    pause = max(pause, _retry_after(answer))
            if time.monotonic() + pause >= deadline:
                break
            time.sleep(pause)
        raise self._unreachable.error(f"an answer from {url}", problem)

    def _ask_once(self, url: str, json: object, headers: Mapping[str, str] | None, deadline: float) -> Answer:
        left = max(deadline - time.monotonic(), 0.001)
        timeout = httpx2.Timeout(left, connect=min(left, _CONNECT_SECONDS))
        method = "GET" if json is None else "POST"
        body = bytearray()
        with self._connected().stream(method, url, json=json, headers=headers, timeout=timeout) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > self._max_bytes:
                    raise self._bad_answer.error(f"at most {self._max_bytes:,} bytes from {url}", "more")
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("the answer came too slowly")
        had_credentials = "Authorization" in response.request.headers
        return Answer(url, response.status_code, response.headers, bytes(body), had_credentials)

    @contextmanager
    def reading(self, answer: Answer, what: str) -> Iterator[None]:
        """Require HTTP 200, and turn a failure to parse the answer into this vendor's check."""
        expected = f"{what} from {answer.url}"
        if answer.status != 200:
            # An error page might quote the credentials that it was sent.
            shown = b"" if answer.had_credentials else answer.body[:_SHOWN_BODY_BYTES]
            observed = f"HTTP {answer.status} {shown.decode(errors='replace')}".strip()
            raise self._bad_answer.error(expected, observed)
        try:
            yield
        except (ValueError, LookupError, TypeError, RecursionError, x509.InvalidVersion) as error:
            raise self._bad_answer.error(expected, f"something else ({error})") from None


def _retry_after(answer: Answer) -> float:
    seconds = answer.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else _RATE_LIMIT_PAUSE
