"""The server's `[broker]` table."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath
from sealgate.documents.urls import is_loopback
from sealgate.protocol.identity import KeyText


def _is_host(name: str | None) -> bool:
    try:
        return bool(name and re.fullmatch(rb"[\w.:-]+", name.encode("idna")))
    except UnicodeError:
        return False


def checked_broker_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not _is_host(parts.hostname) or parts.port == 0:
        raise ValueError("must be a URL such as https://broker.example.com:8444")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("must have no user name, query or fragment")
    if parts.scheme == "http" and not is_loopback(url.strip()):
        raise ValueError("must be https, as requests carry the customer's token")
    return url.strip().rstrip("/")


class BrokerLink(Document):
    url: Annotated[str, AfterValidator(checked_broker_url)]
    public_key: KeyText
    token_file: RelativePath
    certificate: RelativePath | None = None  # the broker's own, or its CA's; else the system's CAs
