"""The proxy's port, from start to signal. It runs on callers' machines, so it needs nothing of Linux."""

import asyncio
import re
import signal
from collections.abc import Callable

import httpx2

from sealgate.client._clients import TIMEOUT
from sealgate.client._settings import Settings
from sealgate.client._transports import AsyncTransport
from sealgate.documents.urls import is_loopback
from sealgate.errors import InputError, printable
from sealgate_server.listener import Listener
from sealgate_server.proxy.app import Proxy

DRAIN_SECONDS = 20


def listen_address(text: str) -> tuple[str, int]:
    """`HOST:PORT`, `[IPV6]:PORT`, or a port on loopback."""
    match = re.fullmatch(r"(?:(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9.-]{1,253}):)?([0-9]{1,5})", text.strip())
    if match is None or int(match[2]) >= 1 << 16:
        raise InputError(
            f"cannot listen on `{printable(text)}`",
            next_step="Give --listen a port, or HOST:PORT such as 0.0.0.0:8080.",
        )
    return match[1] or "127.0.0.1", int(match[2])


async def serve_proxy(
    server: httpx2.URL, settings: Settings, address: tuple[str, int], announce: Callable[[str], None]
) -> None:
    """Until SIGINT or SIGTERM. `announce` gets the proxy's URL once it listens."""
    (host, port), stop, loop = address, asyncio.Event(), asyncio.get_running_loop()

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait for open requests
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    async with httpx2.AsyncClient(
        transport=AsyncTransport(settings), timeout=TIMEOUT, trust_env=False
    ) as client:
        app = Proxy(server, client, loopback_only=is_loopback(f"//{host}"))
        listener = Listener(app, host=host.strip("[]"), port=port, tls=None)
        await listener.start()
        try:
            announce(f"http://{host}:{listener.port}")
            await stop.wait()
        finally:
            await listener.stop(DRAIN_SECONDS)
