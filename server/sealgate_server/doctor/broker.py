"""The way to the broker. A challenge tries the route, the certificate and the token, and releases nothing."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from sealgate.errors import Refusal
from sealgate_server.boot import checks
from sealgate_server.boot.broker_client import BrokerClient, read_token
from sealgate_server.config.broker_link import BrokerLink
from sealgate_server.deployment import Layout
from sealgate_server.doctor.findings import Finding, Skipped, Subject, failed, ok, warning

PATIENCE_SECONDS = 15.0
_MEND_CERTIFICATE = (
    "The broker's TLS certificate is not trusted. Set `broker.certificate` to a copy of its tls.crt, "
    "and check that it names the host in `broker.url`."
)


async def _ask_for_a_challenge(link: BrokerLink) -> None:
    async with aclosing(BrokerClient(link, read_token(link.token_file))) as client:
        try:
            await asyncio.wait_for(client.challenge(), PATIENCE_SECONDS)
        except TimeoutError:
            raise checks.UNREACHABLE.error(
                f"an answer from {link.url}", f"none in {PATIENCE_SECONDS:g} s"
            ) from None


def connection(subject: Subject) -> Iterator[Finding]:
    link = subject.server.broker
    try:
        asyncio.run(_ask_for_a_challenge(link))
    except Refusal as error:
        for failure in error.failures:
            untrusted = "CERTIFICATE_VERIFY_FAILED" in failure.observed
            yield failed(replace(failure, next_step=_MEND_CERTIFICATE) if untrusted else failure)
    else:
        yield ok(f"{link.url} answers, and knows the token")


def location(subject: Subject) -> Iterator[Finding]:
    host = urlsplit(subject.server.broker.url).hostname or ""
    if subject.path and os.path.lexists(keys := Layout(subject.path.resolve().parent.parent).broker / "keys"):
        yield warning(
            f"the broker's keys are on this machine, in {keys}",
            "Keep the broker's folder with the model's owner, and copy only the server's to the VM.",
        )
    if _is_this_machine(host):
        yield warning(
            f"{host} is this machine, and a broker here keeps no key from this machine's operator",
            "Run the broker on a machine of the model's owner. Ignore this if the port is a tunnel to one.",
        )
    else:
        yield ok(f"{host} is not an address of this machine")


def _is_this_machine(host: str) -> bool:
    """Only a local address can be bound."""
    try:
        addresses = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except socket.gaierror:
        raise Skipped(f"{host} has no address here") from None
    for family, kind, _, _, address in addresses:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            return True
    return False
