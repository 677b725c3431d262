"""Who may ask for keys. Anyone can boot an approved image, so evidence alone does not say who is asking."""

import secrets
from hashlib import sha256
from pathlib import Path
from typing import Literal

from sealgate.documents.editing import append_table
from sealgate.documents.model import Document, Hex32, Name


class Customer(Document):
    name: Name
    token_sha256: Hex32


class Customers(Document):
    version: Literal[1]
    customer: tuple[Customer, ...] = ()

    def by_token(self, token: bytes) -> str | None:
        digest = sha256(token).digest()
        return next((each.name for each in self.customer if each.token_sha256 == digest), None)


def add_customer(path: Path, name: str) -> str:
    """Returns a new token. A customer that is already there gets one more."""
    token = f"sgc_{secrets.token_urlsafe(32)}"
    append_table(
        Customers, path, "customer", {"name": name, "token_sha256": sha256(token.encode()).hexdigest()}
    )
    return token
