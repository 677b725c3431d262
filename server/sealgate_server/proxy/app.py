"""Passes requests to the verifying client, and its answers back as they come."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import aclosing

import httpx2
from starlette.types import Receive, Scope, Send

from sealgate.client._transports import MAX_CONNECTIONS
from sealgate.documents.urls import is_loopback
from sealgate.errors import SealgateError
from sealgate_server.proxy.errors import ProxyError, from_upstream

HEALTH_ROUTE = "/healthz"
MAX_BODY_BYTES = 64 << 20  # the server's own limit
MAX_HELD_BYTES = 1 << 30  # the bodies of all open requests together
MAX_OPEN_REQUESTS = MAX_CONNECTIONS  # so that none waits for a connection

_TO_SERVER = frozenset({b"authorization", b"accept", b"content-type", b"content-encoding"})
_TO_CALLER = (b"content-type", b"cache-control", b"retry-after", b"allow", b"x-request-id", b"sealgate-")
_SLICE_BYTES = 256 << 10

_Headers = Iterable[tuple[bytes, bytes]]
_log = logging.getLogger("sealgate.proxy")


class Proxy:
    """An ASGI app for `Listener`. It holds no API key: each caller sends its own."""

    def __init__(self, server: httpx2.URL, client: httpx2.AsyncClient, *, loopback_only: bool) -> None:
        self._server, self._client, self._loopback_only = server, client, loopback_only
        self._open_requests = self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._refuse_web_pages(dict(scope["headers"]))
            if scope["path"] == HEALTH_ROUTE:
                await _send_whole(send, 200, [(b"content-type", b"application/json")], b'{"status":"ok"}')
            elif not scope["path"].startswith("/v1/"):
                raise ProxyError(404, "unknown_url", "There is no such route. The API is under /v1.")
            else:
                with scope["peer"]:  # a caller that leaves cancels this, which closes the server's connection
                    await self._take(scope, receive, send)
        except ProxyError as error:
            headers = [(b"content-type", b"application/json")]
            if error.final:
                headers.append((b"x-should-retry", b"false"))
            await _send_whole(send, error.status, headers, error.body())

    def _refuse_web_pages(self, headers: dict[bytes, bytes]) -> None:
        """Any page in a browser can send to a local port, and can point its own host name at one."""
        if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
            raise ProxyError(403, "browser_refused", "sealgate proxy takes no requests from web pages.")
        if self._loopback_only and not _names_loopback(headers.get(b"host", b"")):
            message = "sealgate proxy listens on loopback. Call it as localhost or by its address."
            raise ProxyError(403, "host_refused", message)

    async def _take(self, scope: Scope, receive: Receive, send: Send) -> None:
        parts, size, more = [], 0, True
        self._open_requests += 1
        try:
            if self._open_requests > MAX_OPEN_REQUESTS:
                raise _overloaded()
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise asyncio.CancelledError
                part, more = message["body"], message["more_body"]
                parts.append(part)
                size += len(part)
                self._held_bytes += len(part)
                if size > MAX_BODY_BYTES:
                    reason = f"The body is larger than {MAX_BODY_BYTES:,} bytes."
                    raise ProxyError(413, "request_too_large", reason)
                if self._held_bytes > MAX_HELD_BYTES:
                    raise _overloaded()
            body = b"".join(parts)
            parts.clear()
            await self._forward(scope, body, send)
        finally:
            self._open_requests -= 1
            self._held_bytes -= size

    async def _forward(self, scope: Scope, body: bytes, send: Send) -> None:
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        try:
            url = self._server.copy_with(raw_path=scope["raw_path"] + query)
        except (httpx2.InvalidURL, UnicodeError):
            raise ProxyError(400, "invalid_value", "The URL is not valid.") from None
        # Not by the client, whose cookies would pass from one caller to the next.
        request = httpx2.Request(
            scope["method"],
            url,
            headers=[(name, value) for name, value in scope["headers"] if name in _TO_SERVER],
            content=body,
            extensions={"timeout": {**self._client.timeout.as_dict(), "read": None}},
        )
        try:
            async with aclosing(await self._client.send(request, stream=True)) as response:
                lowered = ((name.lower(), value) for name, value in response.headers.raw)
                headers = [(name, value) for name, value in lowered if name.startswith(_TO_CALLER)]
                if response.headers.get("content-type", "").startswith("text/event-stream"):
                    await _send_stream(send, response, headers, scope["path"])
                    return
                whole = await response.aread()
        except (SealgateError, httpx2.TransportError) as error:
            raise _logged(error) from None
        await _send_whole(send, response.status_code, headers, whole)


def _names_loopback(host: bytes) -> bool:
    try:
        return b"@" not in host and is_loopback(f"//{host.decode()}")
    except ValueError:
        return False


def _logged(cause: SealgateError | httpx2.TransportError) -> ProxyError:
    error = from_upstream(cause)
    _log.warning("%s", error.message)
    return error


def _overloaded() -> ProxyError:
    return ProxyError(503, "overloaded", "sealgate proxy has too many open requests. Try again shortly.")


async def _send_whole(send: Send, status: int, headers: _Headers, body: bytes) -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    # In slices, so that the listener can tell a slow reader from a stalled one.
    for start in range(0, len(body), _SLICE_BYTES):
        await _send_part(send, body[start : start + _SLICE_BYTES])
    await send({"type": "http.response.body"})


async def _send_part(send: Send, part: bytes) -> None:
    await send({"type": "http.response.body", "body": part, "more_body": True})


async def _send_stream(send: Send, response: httpx2.Response, headers: _Headers, path: str) -> None:
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    try:
        async for events in response.aiter_bytes():
            await _send_part(send, events)
    except (SealgateError, httpx2.TransportError) as error:
        await _send_part(send, _logged(error).event(path))
        # The listener then closes without the last chunk, which clients that ignore events still notice.
        raise asyncio.CancelledError from None
    await send({"type": "http.response.body"})
