"""The server's `[broker]` table."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath
from sealgate.documents.urls import is_loopback
from sealgate.protocol.identity import KeyText


def _is_host(name: str | None) -> bool:
    try:
        return bool(name and re.fullmatch(rb"[\w.:-]+", name.encode("idna")))
    except UnicodeError:
        return False


def checked_url(url: str, *, example: str, secret: str) -> str:
    """The address of a service that `secret` travels to or from."""
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not _is_host(parts.hostname) or parts.port == 0:
        raise ValueError(f"must be a URL such as {example}")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("must have no user name, query or fragment")
    if parts.scheme == "http" and not is_loopback(url.strip()):
        raise ValueError(f"must be https, as requests carry {secret}")
    return url.strip().rstrip("/")


def checked_broker_url(url: str) -> str:
    return checked_url(url, example="https://broker.example.com:8444", secret="the customer's token")


_BrokerUrl = Annotated[str, AfterValidator(checked_broker_url)]


class BrokerLink(Document):
    url: _BrokerUrl
    fallback_urls: Annotated[tuple[_BrokerUrl, ...], Field(max_length=7)] = ()  # other replicas
    public_key: KeyText
    token_file: RelativePath
    certificate: RelativePath | None = None  # the broker's own, or its CA's; else the system's CAs

    @property
    def urls(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.url, *self.fallback_urls)))
