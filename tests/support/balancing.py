"""Real HAProxy on loopback."""

import socket
from contextlib import contextmanager

from tests.support import needs
from tests.support.gateway import eventually
from tests.support.running import process

_DEFAULTS = """global
 nbthread 1
 maxconn 200
defaults
 timeout connect 10s
 timeout client 60s
 timeout server 60s
"""


@contextmanager
def haproxy(folder, port, config):
    (folder / "haproxy.cfg").write_text(_DEFAULTS + config)
    output = folder / "haproxy.out"
    with process(
        "-db", "-f", folder / "haproxy.cfg", command=[needs.program("haproxy")], output=output
    ) as child:

        def listens():
            assert child.poll() is None, output.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(listens, 30)
        yield output
