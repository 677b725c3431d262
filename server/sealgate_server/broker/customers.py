"""Who may ask for keys. Anyone can boot an approved image, so evidence alone does not say who is asking."""

import secrets
from datetime import UTC, date, datetime
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Literal

from sealgate.documents.model import Document, Hex32, Name
from sealgate.errors import InputError, printable
from sealgate_server.broker.editing import add_entry, remove_entries

_ID_DIGITS = 12


class Customer(Document):
    """One token. A customer may have several."""

    name: Name
    token_sha256: Hex32
    added: date | None = None

    @property
    def token_id(self) -> str:
        return self.token_sha256.hex()[:_ID_DIGITS]


class Customers(Document):
    version: Literal[1]
    customer: tuple[Customer, ...] = ()

    @cached_property
    def _by_digest(self) -> dict[bytes, Customer]:
        return {each.token_sha256: each for each in reversed(self.customer)}

    def by_token(self, token: bytes) -> Customer | None:
        return self._by_digest.get(sha256(token).digest())

    def require(self, name: str) -> None:
        known = sorted({each.name for each in self.customer})
        if name not in known:
            raise InputError(
                f"there is no customer `{printable(name)}`", next_step=f"Known: {printable(', '.join(known))}"
            )


def token_id(token: str) -> str:
    return sha256(token.encode()).hexdigest()[:_ID_DIGITS]


def add_customer(path: Path, name: str) -> str:
    """Returns a new token. A customer that is already there gets one more."""
    token = f"sgc_{secrets.token_urlsafe(32)}"
    digest, today = sha256(token.encode()).hexdigest(), datetime.now(UTC).date()
    add_entry(Customers, path, "customer", {"name": name, "token_sha256": digest, "added": today})
    return token


def retire_token(path: Path, wanted: str) -> str:
    """Returns whose it was."""
    owners: list[str] = []

    def choose(customers: Customers) -> list[int]:
        entries = customers.customer
        places = [place for place, each in enumerate(entries) if each.token_id == wanted.strip().lower()]
        if not places:
            # Not quoted: it may be a token, given in place of its id.
            raise InputError("no token has that id", next_step="`sealgate broker list-customers` shows them.")
        name = entries[places[0]].name
        if sum(each.name == name for each in entries) <= len(places):
            raise InputError(
                f"that is the last token of `{name}`",
                next_step="Add another with `add-customer` first, or use `remove-customer`.",
            )
        owners.append(name)
        return places

    remove_entries(Customers, path, "customer", choose)
    return owners[0]


def remove_customer(path: Path, name: str) -> None:
    def choose(customers: Customers) -> list[int]:
        customers.require(name)
        return [place for place, each in enumerate(customers.customer) if each.name == name]

    remove_entries(Customers, path, "customer", choose)
