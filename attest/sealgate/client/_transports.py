"""httpx2's transports over pools of verified connections."""

import httpcore2
import httpx2

from sealgate.client._connection import AsyncConnection, Connection
from sealgate.client._settings import Settings
from sealgate.client._verdicts import Verdicts

# As the `openai` package has them.
MAX_CONNECTIONS, MAX_IDLE_CONNECTIONS = 1000, 100


class _Pool(httpcore2.ConnectionPool):
    def __init__(self, settings: Settings) -> None:
        super().__init__(max_connections=MAX_CONNECTIONS, max_keepalive_connections=MAX_IDLE_CONNECTIONS)
        self._shared = settings, Verdicts(settings.trust)

    def create_connection(self, origin: httpcore2.Origin) -> Connection:
        return Connection(origin, *self._shared)


class _AsyncPool(httpcore2.AsyncConnectionPool):
    def __init__(self, settings: Settings) -> None:
        super().__init__(max_connections=MAX_CONNECTIONS, max_keepalive_connections=MAX_IDLE_CONNECTIONS)
        self._shared = settings, Verdicts(settings.trust)

    def create_connection(self, origin: httpcore2.Origin) -> AsyncConnection:
        return AsyncConnection(origin, *self._shared)


# httpx2 takes no pool as an argument. Its own constructor is not called, so that if it ever renames `_pool`,
# requests fail and find no unverified pool to fall back on.


class Transport(httpx2.HTTPTransport):
    def __init__(self, settings: Settings) -> None:
        self._pool = _Pool(settings)


class AsyncTransport(httpx2.AsyncHTTPTransport):
    def __init__(self, settings: Settings) -> None:
        self._pool = _AsyncPool(settings)
