"""The token path, as plain ASGI: admit a request, rebuild it, send it to the engine, pass the answer back."""

import asyncio
import io
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import aiohttp
from starlette.types import Receive, Scope

from sealgate_server.gateway.bodies import Prepared, Preparer
from sealgate_server.gateway.errors import ApiError, engine_failed, from_engine, not_ready, overloaded
from sealgate_server.gateway.exchange import CLIENT_LEFT, Exchange, Headers
from sealgate_server.gateway.replies import EventStream, ResponsesStream, inspect_reply
from sealgate_server.gateway.routes import RESPONSES, Route
from sealgate_server.gateway.slots import Slots
from sealgate_server.gateway.tenants import Tenants
from sealgate_server.listener import describe_bug
from sealgate_server.status import Stage, Status, Upstream

MAX_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 1 << 30  # the bodies of all open requests together

_LARGE_BODY_BYTES = 256 << 10  # more than this is worked on in pieces, with turns for the streams between
_MAX_ERROR_BYTES = 64 << 10
_STREAM_HEADERS: Headers = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),
]

_log = logging.getLogger("sealgate.gateway")


def ready_upstream(status: Status) -> Upstream:
    if upstream := status.ready_upstream():
        return upstream
    raise not_ready(status.stage)


class Relay:
    """What all requests share."""

    def __init__(self, status: Status, tenants: Tenants, slots: Slots, engine: aiohttp.ClientSession) -> None:
        self.status = status
        self.tenants = tenants
        self.slots = slots
        self.engine = engine
        self.preparer = Preparer(status.served_name)
        # One thread, so that only one large body at a time exists in parsed form.
        self.worker = ThreadPoolExecutor(1, "large-bodies")
        self.held_bytes = 0

    async def serve(self, route: Route, scope: Scope, receive: Receive, exchange: Exchange) -> None:
        call = _Call(self, route, receive, exchange)
        try:
            await call.answer(scope["headers"])
        except ApiError as error:
            await call.fail(error)
        except (aiohttp.ClientError, OSError):
            await call.fail(engine_failed())
        except asyncio.CancelledError:
            if not call.client_left:  # the time for draining is over
                await call.fail(not_ready(Stage.STOPPING))
                raise
            exchange.status = CLIENT_LEFT
        except Exception as error:
            fields = {"request_id": exchange.request_id, **describe_bug(error)}
            _log.error("a request failed unexpectedly", extra={"fields": fields})
            await call.fail(ApiError(500, "internal_error", "The gateway failed on this request."))


class _Call:
    def __init__(self, relay: Relay, route: Route, receive: Receive, exchange: Exchange) -> None:
        self.client_left = False
        self._relay = relay
        self._route = route
        self._receive = receive
        self._exchange = exchange
        self._held_bytes = 0
        self._stream: EventStream | None = None

    async def answer(self, headers: Headers) -> None:
        relay, exchange = self._relay, self._exchange
        tenant, key_hash = relay.tenants.authenticate(headers)
        exchange.tenant = tenant.name
        ready_upstream(relay.status)
        _check_headers(headers)
        tenant.enter()
        try:
            request = await self._prepare(key_hash)
            watcher = asyncio.create_task(self._cancel_when_client_leaves(asyncio.current_task()))
            try:
                last = await self._in_a_slot(request)
            finally:
                watcher.cancel()
            if self._stream:
                await exchange.send({"type": "http.response.body", "body": last})
            else:
                await exchange.send_json(200, last)
        finally:
            tenant.leave()
            relay.held_bytes -= self._held_bytes

    async def fail(self, error: ApiError) -> None:
        if self._stream:
            await self._exchange.send({"type": "http.response.body", "body": self._stream.fail(error)})
        elif self._exchange.status:
            self._exchange.note_error(error)  # half sent; the listener closes the connection
        else:
            await self._exchange.send_error(error)

    async def _cancel_when_client_leaves(self, task: asyncio.Task[object] | None) -> None:
        await self._receive()
        self.client_left = True
        if task:
            task.cancel()

    async def _prepare(self, key_hash: str) -> Prepared:
        body = await self._read_body()
        prepare = self._relay.preparer.prepare
        if len(body) <= _LARGE_BODY_BYTES:
            return prepare(self._route, body, key_hash)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._relay.worker, prepare, self._route, body, key_hash)

    async def _read_body(self) -> bytes:
        body = io.BytesIO()
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self.client_left = True
                raise asyncio.CancelledError
            size = body.write(message["body"])
            self._held_bytes += size
            self._relay.held_bytes += size
            if self._held_bytes > MAX_BODY_BYTES:
                raise _too_large()
            if self._relay.held_bytes > MAX_HELD_BYTES and self._held_bytes > _LARGE_BODY_BYTES:
                raise overloaded()
            if not message["more_body"]:
                return body.getvalue()

    async def _in_a_slot(self, request: Prepared) -> bytes:
        """Returns the answer's last bytes, so that the slot is free before a slow reader has them."""
        relay, exchange = self._relay, self._exchange
        queued_at = time.perf_counter()
        await relay.slots.acquire(exchange.tenant)
        try:
            exchange.queue_seconds = time.perf_counter() - queued_at
            exchange.one_choice = request.one_choice
            upstream = ready_upstream(relay.status)  # the lease may have ended meanwhile
            headers = {"content-type": "application/json"}
            if upstream.api_key:
                headers["authorization"] = f"Bearer {upstream.api_key}"
            relay.status.requests[exchange.tenant] += 1
            # Leaving this block early closes the connection, which makes the engine abort the request.
            async with relay.engine.post(
                upstream.url.rstrip("/") + self._route.path,
                data=request.body if len(request.body) <= _LARGE_BODY_BYTES else io.BytesIO(request.body),
                headers=headers,
                allow_redirects=False,
            ) as reply:
                if reply.status != 200:
                    raise from_engine(reply.status, await _error_text(reply))
                if request.stream:
                    return await self._pass_events(request, reply.content)
                body = await reply.read()
            inspect_reply(self._route, body, exchange)
            return body
        finally:
            relay.slots.release()

    async def _pass_events(self, request: Prepared, events: aiohttp.StreamReader) -> bytes:
        exchange = self._exchange
        await exchange.start(200, _STREAM_HEADERS)
        kind = ResponsesStream if self._route is RESPONSES else EventStream
        stream = self._stream = kind(request, exchange, self._relay.status.served_name)
        read, feed, send = events.readany, stream.feed, exchange.send
        while data := await read():
            out = feed(data)
            if stream.ended:
                if not events.is_eof() and exchange.error_code is None:
                    await _await_end(events)
                return out
            # This waits for a slow reader, and aiohttp then stops reading from the engine.
            await send({"type": "http.response.body", "body": out, "more_body": True})
        raise engine_failed()


async def _await_end(events: aiohttp.StreamReader) -> None:
    """The connection can be used again only once the engine has ended its answer."""
    with suppress(aiohttp.ClientError, OSError):
        async with asyncio.timeout(0.1):
            await events.wait_eof()


async def _error_text(reply: aiohttp.ClientResponse) -> bytes:
    try:
        return await reply.content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial


def _check_headers(headers: Headers) -> None:
    for name, value in headers:
        if name == b"content-length" and int(value.lstrip(b"0") or 0) > MAX_BODY_BYTES:
            raise _too_large()
        if name == b"content-encoding" and value.lower() != b"identity":
            raise ApiError(415, "unsupported_encoding", "Send the body uncompressed.")


def _too_large() -> ApiError:
    return ApiError(413, "request_too_large", f"The body is larger than {MAX_BODY_BYTES:,} bytes.")
