"""The token path: admit a request, rebuild it, send it to the engine, and pass the answer back."""

import asyncio
import io
import logging
import time
from contextlib import suppress

from starlette.types import Receive, Scope

from sealgate_server.engine.upstream import limits_of
from sealgate_server.gateway.bodies import Prepared, Preparer
from sealgate_server.gateway.body_worker import BodyWorker, is_small
from sealgate_server.gateway.engine_client import EngineClient, EngineConnection
from sealgate_server.gateway.errors import (
    ApiError,
    engine_failed,
    from_engine,
    internal_error,
    not_ready,
    overloaded,
)
from sealgate_server.gateway.exchange import CLIENT_LEFT, Exchange, Headers
from sealgate_server.gateway.replies import EventStream, ResponsesStream, checked_reply
from sealgate_server.gateway.routes import RESPONSES, Route
from sealgate_server.gateway.slots import Slots
from sealgate_server.gateway.tenants import Tenant, Tenants
from sealgate_server.listener import Peer, describe_bug
from sealgate_server.overhead.live import LiveOverhead
from sealgate_server.status import Stage, Status, Upstream

MAX_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 2 << 30  # the bodies and whole answers of all open requests together

_ALWAYS_HELD_BYTES = 256 << 10  # a request this small is never refused for memory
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

    def __init__(
        self,
        status: Status,
        tenants: Tenants,
        slots: Slots,
        engine: EngineClient,
        worker_turns: Slots,
        overhead: LiveOverhead,
    ) -> None:
        self.status = status
        self.tenants = tenants
        self.slots = slots
        self.engine = engine
        self.overhead = overhead
        self.preparer = Preparer(status.served_name)
        self.worker = BodyWorker(self.preparer, worker_turns)
        self.held_bytes = 0

    async def serve(self, route: Route, scope: Scope, receive: Receive, exchange: Exchange) -> None:
        call = _Call(self, route, scope["peer"], exchange)
        try:
            await call.answer(scope["headers"], receive)
        except ApiError as error:
            await call.fail(error)
        except OSError:
            await call.fail(engine_failed())
        except asyncio.CancelledError:
            if not scope["peer"].left:  # the time for draining is over
                await call.fail(not_ready(Stage.STOPPING))
                raise
            exchange.status = CLIENT_LEFT
        except Exception as error:
            fields = {"request_id": exchange.request_id, **describe_bug(error)}
            _log.error("a request failed unexpectedly", extra={"fields": fields})
            await call.fail(internal_error())


class _Call:
    _tenant: Tenant

    def __init__(self, relay: Relay, route: Route, peer: Peer, exchange: Exchange) -> None:
        self._relay = relay
        self._route = route
        self._peer = peer
        self._exchange = exchange
        self._held_bytes = 0
        self._stream: EventStream | None = None

    async def answer(self, headers: Headers, receive: Receive) -> None:
        relay, exchange = self._relay, self._exchange
        tenant, key_hash = relay.tenants.authenticate(headers)
        self._tenant, exchange.tenant = tenant, tenant.name
        upstream = ready_upstream(relay.status)
        _check_headers(headers)
        tenant.enter()
        try:
            try:
                with self._peer:  # a caller that leaves cancels this, in whatever phase
                    last = await self._in_a_slot(await self._prepare(receive, key_hash, upstream))
            finally:
                if exchange.life:
                    exchange.life.end(time.perf_counter())
            if self._stream:
                await exchange.send({"type": "http.response.body", "body": last})
            else:
                self._peer.hold_head()
                await exchange.send_json(200, last)
        finally:
            tenant.leave()
            tenant.held_bytes -= self._held_bytes
            relay.held_bytes -= self._held_bytes

    async def fail(self, error: ApiError) -> None:
        if self._stream:
            await self._exchange.send({"type": "http.response.body", "body": self._stream.fail(error)})
        elif self._exchange.status:
            self._exchange.note_error(error)  # half sent; the listener closes the connection
        else:
            await self._exchange.send_error(error)

    def _hold(self, size: int) -> None:
        """A tenant may hold no more than is still free, so that some is always left for the next."""
        self._held_bytes += size
        self._tenant.held_bytes += size
        self._relay.held_bytes += size
        free = MAX_HELD_BYTES - self._relay.held_bytes
        if self._held_bytes > _ALWAYS_HELD_BYTES and self._tenant.held_bytes > free:
            raise overloaded()

    async def _prepare(self, receive: Receive, key_hash: str, upstream: Upstream) -> Prepared:
        body, limits = await self._read_body(receive), limits_of(upstream)
        began = time.perf_counter()
        self._exchange.life = self._relay.overhead.begin(began)
        if is_small(body):
            request = self._relay.preparer.prepare(self._route, body, key_hash, limits)
        else:
            request = await self._relay.worker.prepare(self._tenant.name, self._route, body, key_hash, limits)
        self._exchange.own_seconds = time.perf_counter() - began
        return request

    async def _read_body(self, receive: Receive) -> bytes:
        body = io.BytesIO()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            size = body.write(message["body"])
            if body.tell() > MAX_BODY_BYTES:
                raise _too_large()
            self._hold(size)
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
            relay.status.requests[exchange.tenant] += 1
            engine = await relay.engine.connect(upstream)
            try:
                if (status := await engine.ask(self._route.path, request.body)) != 200:
                    raise from_engine(status, await engine.read_start(_MAX_ERROR_BYTES))
                if request.stream:
                    return await self._pass_events(request, engine)
                body = await engine.read(self._hold)
            finally:
                relay.engine.release(engine, upstream)
            began = time.perf_counter()
            reply = checked_reply(self._route, body, exchange, relay.status.served_name)
            exchange.own_seconds += time.perf_counter() - began
            return reply
        finally:
            relay.slots.release()

    async def _pass_events(self, request: Prepared, engine: EngineConnection) -> bytes:
        exchange = self._exchange
        self._peer.hold_head()
        await exchange.start(200, _STREAM_HEADERS)
        kind = ResponsesStream if self._route is RESPONSES else EventStream
        stream = self._stream = kind(request, exchange, self._relay.status.served_name)
        write, last = self._peer.write, b""

        def forward(data: bytes) -> bool:
            nonlocal last
            last = stream.feed(data)
            return not stream.ended and write(last)

        while await engine.feed(forward) and not stream.ended:
            exchange.read_slowly = True
            await self._peer.catch_up()  # meanwhile the engine's connection fills, and is not read
        if not stream.ended:
            raise engine_failed()
        if not engine.complete and exchange.error_code is None:
            # The connection can be used again only once the engine has ended its answer.
            with suppress(OSError):
                async with asyncio.timeout(0.1):
                    await engine.read_start(_MAX_ERROR_BYTES)
        return last


def _check_headers(headers: Headers) -> None:
    for name, value in headers:
        if name == b"content-length" and int(value.lstrip(b"0") or 0) > MAX_BODY_BYTES:
            raise _too_large()
        if name == b"content-encoding" and value.lower() != b"identity":
            raise ApiError(415, "unsupported_encoding", "Send the body uncompressed.")


def _too_large() -> ApiError:
    return ApiError(413, "request_too_large", f"The body is larger than {MAX_BODY_BYTES:,} bytes.")
