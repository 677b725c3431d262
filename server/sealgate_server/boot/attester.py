"""One round with the broker: challenge, evidence, and a checked answer."""

import asyncio
import secrets
from dataclasses import dataclass, field
from hashlib import sha256

from sealgate.collect import Hardware
from sealgate.evidence.types import Evidence
from sealgate.log.notes import VerifierKey
from sealgate.protocol import binding, checks
from sealgate.protocol.answer import Answer, Grant, Lease, SignedAnswer
from sealgate.protocol.bundle import Attestation, Published
from sealgate.protocol.identity import parse_identity
from sealgate.protocol.messages import AttestReply, AttestRequest, LogLines, LogRequest
from sealgate_server.boot.broker_client import BrokerClient
from sealgate_server.boot.identity import BootKeys


@dataclass(frozen=True)
class Release:
    model_key: bytes = field(repr=False)  # empty for a public model
    lease: Lease
    published: Published


@dataclass(frozen=True)
class Round:
    signed: SignedAnswer
    answer: Answer
    release: Release | None


def collect(hardware: Hardware, identity: str, challenge: bytes) -> Attestation:
    """The GPUs first, so that the CPU's report can cover what they said."""
    server_random = secrets.token_bytes(32)
    session, digest = binding.session_nonce(challenge, server_random), binding.identity_digest(identity)
    gpu = hardware.gpu_evidence(binding.gpu_nonce(session, digest))
    cpu = hardware.cpu_evidence(binding.report_data(session, digest, gpu))
    return Attestation(
        challenge=challenge,
        server_random=server_random,
        identity=identity,
        evidence=Evidence(cpu=cpu, gpu=gpu),
    )


class Attester:
    def __init__(self, keys: BootKeys, hardware: Hardware, broker: BrokerClient) -> None:
        self._keys, self._hardware, self._broker = keys, hardware, broker
        self._broker_key = VerifierKey.parse(parse_identity(keys.identity).broker_key or "")

    async def attest(self, log: LogLines) -> Round:
        """Raises unless the pinned broker answered this very request."""
        challenge = await self._broker.challenge()
        attestation = await asyncio.to_thread(collect, self._hardware, self._keys.identity, challenge)
        reply = await self._broker.attest(AttestRequest(version=1, attestation=attestation, log=log))
        answer = reply.answer.open(
            self._broker_key, identity=attestation.identity_digest, session=attestation.session_nonce
        )
        if answer.grant is None:
            return Round(reply.answer, answer, None)
        return Round(reply.answer, answer, self._open(attestation, reply, answer.grant, answer.issued_at))

    async def send_log(self, log: LogLines) -> int:
        """How many of our records the broker says, with its signature, that it holds."""
        reply = await self._broker.send_log(LogRequest(version=1, identity=self._keys.identity, log=log))
        return reply.open(self._broker_key, self._keys.identity_digest)

    def _open(self, attestation: Attestation, reply: AttestReply, grant: Grant, issued_at: int) -> Release:
        wrapped = reply.wrapped_key or b""
        if sha256(wrapped).digest() != grant.wrapped_key_digest:
            raise checks.CONTENT.error("the wrapped key that the grant names", "another")
        bundle = attestation.bundled(reply.endorsements, issued_at) if reply.endorsements else None
        if bundle is None or bundle.digest != grant.bundle_digest:
            raise checks.CONTENT.error("the endorsements that the grant names", "others")
        key = self._keys.wrapping.unwrap(
            wrapped, session=bundle.session_nonce, identity=bundle.identity_digest
        )
        return Release(key, grant.lease, Published(version=1, bundle=bundle, grant=reply.answer))
