"""The revocations file. A match is the one refusal that stops a running server."""

from functools import partial
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from sealgate.documents.model import Document, Hex, ModelDigest, Name
from sealgate.errors import Refusal
from sealgate.evidence import amd
from sealgate.evidence.claims import Claims
from sealgate.evidence.roots import Roots
from sealgate.policy import checks
from sealgate.protocol.bundle import Bundle
from sealgate.protocol.identity import parse_identity
from sealgate.verify import certificates
from sealgate.verify.checks import SNP_CHAIN
from sealgate.verify.cpu import require_report_data, unverified_claims, verify_cpu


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

    def matching(self, customer: str, model: str, machine: bytes | None) -> "Revocations":
        """The entries that bear on one server. The rest may tell of other customers."""
        entries = tuple(
            entry
            for entry in self.revoke
            if entry.customer in (None, customer)
            and entry.model in (None, model)
            and entry.machine in (None, machine)
        )
        return Revocations(version=1, revoke=entries)

    def check(self, customer: str, model: str, *, claims: Claims | None) -> None:
        """Entries for a machine apply once `claims` say which machine it is."""
        for entry in self.matching(customer, model, claims.cpu.hardware_id if claims else None).revoke:
            raise checks.REVOKED.error("no revocation", entry.to_json().decode())

    def check_machine(self, customer: str, bundle: Bundle, *, roots: Roots, at: int) -> None:
        """By the CPU's evidence alone, so that NVIDIA's outage keeps no revocation away."""
        model = parse_identity(bundle.identity).model
        if not self.matching(customer, model, claimed_machine(bundle)).revoke:
            return
        fresh = partial(require_report_data, bundle.report_data)
        cpu = verify_cpu(bundle.evidence.cpu, bundle.endorsements, roots=roots, at=at, require_fresh=fresh)
        self.check(customer, model, claims=Claims(cpu=cpu, simulated=cpu.simulated))


def claimed_machine(bundle: Bundle) -> bytes | None:
    """Not verified."""
    try:
        machine = unverified_claims(bundle.evidence.cpu, bundle.endorsements).hardware_id
        if not any(machine) and (snp := bundle.endorsements.snp):  # masked by the host, but in its VCEK
            with certificates.unreadable_as(SNP_CHAIN):
                return amd.certified_chip_id(amd.load_der(snp.leaf)).ljust(len(machine), b"\0")
    except Refusal:
        return None
    return machine
