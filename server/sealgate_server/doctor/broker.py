"""The way to the broker. A challenge tries the route, the certificate and the token, and releases nothing."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from sealgate.errors import Failure, Refusal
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


def _link(subject: Subject) -> BrokerLink:
    if subject.server.broker is None:
        raise Skipped("a public model needs no broker")
    return subject.server.broker


def _failures_at(url: str, link: BrokerLink) -> Iterator[Failure]:
    try:
        asyncio.run(_ask_for_a_challenge(link.model_copy(update={"url": url, "fallback_urls": ()})))
    except Refusal as error:
        for failure in error.failures:
            untrusted = "CERTIFICATE_VERIFY_FAILED" in failure.observed
            yield replace(failure, next_step=_MEND_CERTIFICATE) if untrusted else failure


def connection(subject: Subject) -> Iterator[Finding]:
    link = _link(subject)
    found = {url: list(_failures_at(url, link)) for url in link.urls}
    for url, failures in found.items():
        if not failures:
            yield ok(f"{url} answers, and knows the token")
        elif all(found.values()):
            yield from map(failed, failures)
        else:  # the server can boot through another
            yield from (warning(f"{url}: {failure}", failure.next_step) for failure in failures)


def location(subject: Subject) -> Iterator[Finding]:
    hosts = dict.fromkeys(urlsplit(url).hostname or "" for url in _link(subject).urls)
    if subject.path and os.path.lexists(keys := Layout(subject.path.resolve().parent.parent).broker / "keys"):
        yield warning(
            f"the broker's keys are on this machine, in {keys}",
            "Keep the broker's folder with the model's owner, and copy only the server's to the VM.",
        )
    for host in hosts:
        if _is_this_machine(host):
            yield warning(
                f"{host} is this machine, and a broker here keeps no key from this machine's operator",
                "Run the broker on a machine of the model's owner. Ignore this for a tunnel to one.",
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
