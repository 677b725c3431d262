"""NVIDIA's OCSP answers, which say whether it has revoked a certificate of a device or of a manifest."""

from collections.abc import Iterator
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import ocsp
from cryptography.x509.oid import ExtendedKeyUsageOID

from sealgate.errors import Failure
from sealgate.evidence.types import MAX_OCSP_BYTES, OCSP_SECONDS
from sealgate.verify import certificates
from sealgate.verify import gpu_checks as checks

Link = tuple[x509.Certificate, x509.Certificate]  # a certificate and its issuer


@dataclass(frozen=True)
class OcspAnswer:
    """As read, and not yet verified."""

    response: ocsp.OCSPResponse
    serial_number: int
    status: str
    responder: str
    hash_algorithm: str
    not_before: int
    expires_at: int

    def is_about(self, link: Link) -> bool:
        response = self.response
        if link[0].serial_number != self.serial_number:
            return False
        wanted = ocsp.OCSPRequestBuilder().add_certificate(*link, response.hash_algorithm).build()
        issuer = response.issuer_name_hash, response.issuer_key_hash
        return issuer == (wanted.issuer_name_hash, wanted.issuer_key_hash)


def read_answer(der: bytes) -> OcspAnswer:
    with certificates.unreadable_as(checks.OCSP_MALFORMED):
        if len(der) > MAX_OCSP_BYTES:
            raise ValueError(f"more than {MAX_OCSP_BYTES:,} bytes")
        response = ocsp.load_der_ocsp_response(der)
        if response.response_status is not ocsp.OCSPResponseStatus.SUCCESSFUL:
            raise ValueError(f"the responder said {response.response_status.name}")
        if len(response.certificates) > certificates.MAX_CHAIN_LENGTH:
            raise ValueError(f"more than {certificates.MAX_CHAIN_LENGTH} certificates")
        status = response.certificate_status.name.lower()
        if reason := response.revocation_reason:
            status += f" ({reason.value})"
        # An answer that names no next update is never known to be current.
        start, end = response.this_update_utc, response.next_update_utc or response.this_update_utc
        return OcspAnswer(
            response,
            serial_number=response.serial_number,
            status=status,
            responder=", ".join(certificates.common_name(each.subject) for each in response.certificates[:1]),
            hash_algorithm=response.hash_algorithm.name,
            not_before=int(start.timestamp()),
            expires_at=int(min(end.timestamp(), start.timestamp() + OCSP_SECONDS)),
        )


def is_responder(certificate: x509.Certificate) -> bool:
    values = (extension.value for extension in certificate.extensions)
    return any(
        isinstance(value, x509.ExtendedKeyUsage) and ExtendedKeyUsageOID.OCSP_SIGNING in value
        for value in values
    )


def answer_failures(answer: OcspAnswer, link: Link, at: int) -> Iterator[Failure]:
    """How long an answer counts after its end is for the policy to say."""
    about, issuer = (certificates.common_name(each.subject) for each in link)
    if (signer := _signer(answer.response, link[1])) is None:
        yield checks.OCSP_SIGNATURE.failure(f"an answer by {issuer} or its responder", "one that is not")
        return
    if answer.status != "good":
        check = checks.OCSP_UNKNOWN if answer.status == "unknown" else checks.OCSP_REVOKED
        yield check.failure(f"{about}: good", answer.status)
    yield from certificates.stale_certificates([signer], answer.not_before, checks.OCSP_VALIDITY)
    if at < answer.not_before - certificates.CLOCK_SKEW_SECONDS:
        period = answer.not_before, answer.expires_at
        yield from certificates.outside_period(f"an answer on {about}", *period, at, checks.OCSP_VALIDITY)


def _signer(response: ocsp.OCSPResponse, issuer: x509.Certificate) -> x509.Certificate | None:
    algorithm = response.signature_hash_algorithm
    if not isinstance(algorithm, hashes.SHA256 | hashes.SHA384 | hashes.SHA512):
        return None
    for candidate in (*filter(is_responder, response.certificates), issuer):
        if not isinstance(key := candidate.public_key(), ec.EllipticCurvePublicKey):
            continue
        try:
            key.verify(response.signature, response.tbs_response_bytes, ec.ECDSA(algorithm))
            if candidate != issuer:
                candidate.verify_directly_issued_by(issuer)
        except (InvalidSignature, ValueError):
            continue
        return candidate
    return None
