"""The bodies of the broker's HTTP routes."""

from typing import Annotated, Literal, Self

from pydantic import Field

from sealgate.documents.model import Base64, Document
from sealgate.evidence.types import Endorsements
from sealgate.log.notes import Signer, VerifierKey
from sealgate.protocol import checks
from sealgate.protocol.answer import SignedAnswer
from sealgate.protocol.binding import labelled
from sealgate.protocol.bundle import Attestation
from sealgate.protocol.identity import IdentityText

MAX_MESSAGE_BYTES = 8 << 20
MAX_UPLOAD_BYTES = 256 << 10
TOKEN_PATTERN = r"sgc_[A-Za-z0-9_-]{43}"


class Challenge(Document):
    version: Literal[1]
    challenge: Annotated[Base64, Field(max_length=256)]


class LogLines(Document):
    start: Annotated[int, Field(ge=0)]
    lines: Annotated[tuple[str, ...], Field(max_length=10_000, fail_fast=True)]


class AttestRequest(Document):
    version: Literal[1]
    attestation: Attestation
    log: LogLines


class AttestReply(Document):
    version: Literal[1]
    answer: SignedAnswer
    wrapped_key: Base64 | None = None
    endorsements: Endorsements | None = None


class LogRequest(Document):
    version: Literal[1]
    identity: IdentityText
    log: LogLines


class LogReply(Document):
    version: Literal[1]
    witnessed: Annotated[int, Field(ge=0)]
    signature: Base64

    @classmethod
    def signed_by(cls, signer: Signer, identity: bytes, witnessed: int) -> Self:
        return cls(version=1, witnessed=witnessed, signature=signer.sign(_receipt(identity, witnessed)))

    def open(self, key: VerifierKey, identity: bytes) -> int:
        if not key.signed(_receipt(identity, self.witnessed), self.signature):
            raise checks.SIGNATURE.error(f"a signature by {key}", "another")
        return self.witnessed


def _receipt(identity: bytes, witnessed: int) -> bytes:
    return labelled("witnessed", identity, str(witnessed).encode())
