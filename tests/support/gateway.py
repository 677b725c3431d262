"""Runs listeners and gateways on a loop in another thread, so that tests can use blocking clients."""

import asyncio
import datetime
import ipaddress
import socket
import ssl
import threading
import time
from contextlib import contextmanager

import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sealgate_server.listener import Listener


def self_signed():
    """A certificate for 127.0.0.1 and its key, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return certificate.public_bytes(pem), key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def trusting(certificate_pem):
    return ssl.create_default_context(cadata=certificate_pem.decode())


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


@contextmanager
def background_loop(new_loop=uvloop.new_event_loop):
    """Yields a function that starts a coroutine on the loop and returns its future."""
    loop = new_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def listening(app, *, port=0, tls=None, new_loop=uvloop.new_event_loop):
    """Yields the listener, and a function that begins to stop it and returns a future."""
    listener = Listener(app, host="127.0.0.1", port=port, tls=tls)
    with background_loop(new_loop) as submit:
        submit(listener.start()).result()
        try:
            yield listener, lambda grace: submit(listener.stop(grace))
        finally:
            submit(listener.stop(0)).result()
