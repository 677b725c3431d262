"""The revocations file. A match is the one refusal that stops a running server."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from sealgate.documents.model import Document, Hex, ModelDigest, Name
from sealgate.evidence.claims import Claims
from sealgate.policy import checks


def _hardware_id(value: bytes) -> bytes:
    if len(value) not in (16, 64) or not any(value):
        raise ValueError("must be a PPID (32 hex digits) or a chip id (128), and not all zeros")
    return value


class Revocation(Document):
    """Applies where all of its fields match."""

    customer: Name | None = None
    model: ModelDigest | None = None
    machine: Annotated[Hex, AfterValidator(_hardware_id)] | None = None

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.customer or self.model or self.machine):
            raise ValueError("needs a `customer`, a `model` or a `machine`")
        return self


class Revocations(Document):
    version: Literal[1]
    revoke: tuple[Revocation, ...] = ()

    def check(self, customer: str, model: str, *, claims: Claims | None) -> None:
        """Entries for a machine apply once `claims` say which machine it is."""
        machine = claims.cpu.hardware_id if claims else None
        for entry in self.revoke:
            if (
                entry.customer in (None, customer)
                and entry.model in (None, model)
                and entry.machine in (None, machine)
            ):
                raise checks.REVOKED.error("no revocation", entry.to_json().decode())
