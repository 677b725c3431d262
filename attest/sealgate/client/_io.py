"""Blocking and asynchronous I/O behind one face, so that the logic above it is written once.

That logic is coroutines. On `BlockingIo` they never suspend, and `run` takes one to its end in a single step.
"""

import ssl
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable
from typing import Any, Protocol, TypeVar, cast

import anyio
import anyio.to_thread
import httpcore2

_T = TypeVar("_T")
Http = httpcore2.HTTP11Connection | httpcore2.AsyncHTTP11Connection

KEEP_ALIVE_SECONDS = 30.0  # below the 60 s after which load balancers drop idle connections


def run(coroutine: Coroutine[Any, Any, _T]) -> _T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(_T, done.value)
    raise RuntimeError("blocking code awaited an event loop")


class Io(Protocol):
    def connect(
        self, origin: httpcore2.Origin, tls: ssl.SSLContext, timeout: float | None
    ) -> Awaitable[tuple[Http, bytes]]:
        """A TLS connection, and the certificate (DER) whose key the peer has proved that it holds."""

    def send(self, http: Any, request: httpcore2.Request) -> Awaitable[httpcore2.Response]: ...

    def pour(self, body: Any, sink: Callable[[bytes], object]) -> Awaitable[None]: ...

    def close(self, closable: Any) -> Awaitable[None]: ...

    def compute(self, work: Callable[[], _T]) -> Awaitable[_T]: ...

    def pause(self, seconds: float) -> Awaitable[None]: ...


def _certificate(stream: httpcore2.NetworkStream | httpcore2.AsyncNetworkStream) -> bytes:
    return stream.get_extra_info("ssl_object").getpeercert(True) or b""


class BlockingIo:
    async def connect(
        self, origin: httpcore2.Origin, tls: ssl.SSLContext, timeout: float | None
    ) -> tuple[Http, bytes]:
        host = origin.host.decode("ascii")
        stream = httpcore2.SyncBackend().connect_tcp(host, origin.port, timeout).start_tls(tls, host, timeout)
        return httpcore2.HTTP11Connection(origin, stream, KEEP_ALIVE_SECONDS), _certificate(stream)

    async def send(self, http: httpcore2.HTTP11Connection, request: httpcore2.Request) -> httpcore2.Response:
        return http.handle_request(request)

    async def pour(self, body: Iterable[bytes], sink: Callable[[bytes], object]) -> None:
        for part in body:
            sink(part)

    async def close(self, closable: Any) -> None:
        closable.close()

    async def compute(self, work: Callable[[], _T]) -> _T:
        return work()

    async def pause(self, seconds: float) -> None:
        time.sleep(seconds)


class AsyncIo:
    async def connect(
        self, origin: httpcore2.Origin, tls: ssl.SSLContext, timeout: float | None
    ) -> tuple[Http, bytes]:
        host = origin.host.decode("ascii")
        plain = await httpcore2.AutoBackend().connect_tcp(host, origin.port, timeout)
        try:
            stream = await plain.start_tls(tls, host, timeout)
        except BaseException:  # the backend closes it after an error, but not when cancelled
            await self.close(plain)
            raise
        return httpcore2.AsyncHTTP11Connection(origin, stream, KEEP_ALIVE_SECONDS), _certificate(stream)

    async def send(
        self, http: httpcore2.AsyncHTTP11Connection, request: httpcore2.Request
    ) -> httpcore2.Response:
        return await http.handle_async_request(request)

    async def pour(self, body: AsyncIterable[bytes], sink: Callable[[bytes], object]) -> None:
        async for part in body:
            sink(part)

    async def close(self, closable: Any) -> None:
        with anyio.CancelScope(shield=True):
            await closable.aclose()

    async def compute(self, work: Callable[[], _T]) -> _T:
        return await anyio.to_thread.run_sync(work)

    async def pause(self, seconds: float) -> None:
        await anyio.sleep(seconds)
