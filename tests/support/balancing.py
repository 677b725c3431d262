"""Real HAProxy on loopback."""

import socket
from contextlib import contextmanager

from tests.support import needs
from tests.support.gateway import eventually
from tests.support.ports import free_ports
from tests.support.running import process

_DEFAULTS = """global
 nbthread 1
 maxconn 200
defaults
 timeout connect 10s
 timeout client 60s
 timeout server 60s
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def haproxy(folder, port, config):
    path, output = folder / f"haproxy-{port}.cfg", folder / f"haproxy-{port}.out"
    path.write_text(_DEFAULTS + config)
    with process("-db", "-f", path, command=[needs.program("haproxy")], output=output) as child:
        eventually(lambda: child.poll() is not None or is_listening(port), 30)
        assert child.poll() is None, output.read_text()
        yield output


@contextmanager
def round_robin(folder, mode, ports, *, front="", back=""):
    """In strict turns, with no health checks and no retries of its own. Yields its port."""
    (port,) = free_ports(1)
    lines = [
        "listen all",
        f"mode {mode}",
        f"bind 127.0.0.1:{port} {front}",
        "balance roundrobin",
        "retries 0",
    ]
    lines += [f"server s{each} 127.0.0.1:{each} {back}" for each in ports]
    with haproxy(folder, port, "\n".join(lines) + "\n"):
        yield port
