"""Adding a revocation."""

from typing import Any

from pydantic import ValidationError

from sealgate.documents.editing import append_table
from sealgate.documents.parsing import describe, load_toml
from sealgate.errors import InputError, printable
from sealgate.policy.revocations import Revocation, Revocations
from sealgate_server.broker.customers import Customers
from sealgate_server.broker.keystore import FolderKeyStore
from sealgate_server.config.broker import BrokerConfig


def add_revocation(config: BrokerConfig, **fields: str | None) -> dict[str, Any]:
    """A mistyped name would revoke nothing while seeming to, so names must be known."""
    try:
        entry = Revocation.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"the revocation is not valid: {describe(Revocation, error)}") from None
    known = sorted({each.name for each in load_toml(Customers, config.customers).customer})
    if entry.customer is not None and entry.customer not in known:
        raise InputError(
            f"there is no customer `{entry.customer}`", next_step=f"Known: {printable(', '.join(known))}"
        )
    if entry.model is not None and FolderKeyStore(config.keys).get(entry.model) is None:
        raise InputError(f"the broker has no key for {entry.model}")
    table = entry.model_dump(mode="json", exclude_none=True)
    append_table(Revocations, config.revocations, "revoke", table)
    return table
