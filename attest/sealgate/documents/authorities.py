"""Files of TLS certificates to trust."""

import ssl
from pathlib import Path

from sealgate.documents.files import read_text
from sealgate.errors import InputError, printable


def read_authorities(path: Path) -> str:
    """PEM text that holds at least one certificate."""
    # Bundles often name each CA in a comment, and `ssl` takes nothing but ASCII.
    text = read_text(path).encode("ascii", "ignore").decode()
    try:
        _trusting(text)
    except (ssl.SSLError, ValueError):
        raise InputError(f"{printable(path)} holds no PEM certificate") from None
    return text


def trusting_only(path: Path) -> ssl.SSLContext:
    return _trusting(read_authorities(path))


def _trusting(pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=pem)
    return context
