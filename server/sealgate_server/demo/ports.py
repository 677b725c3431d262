"""Loopback ports that go into config files long before anything listens on them."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserved_port(wanted: int = 0) -> Iterator[int]:
    """Linux picks it for no other socket meanwhile. A server that sets SO_REUSEADDR can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", wanted))
        yield holder.getsockname()[1]
