"""NVIDIA's OCSP answers, and a stand-in for the service that signs them."""

from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import ocsp
from cryptography.x509.oid import ExtendedKeyUsageOID

from sealgate.simulate.pki import LIFETIME, Period, Signer, current_time, issue
from sealgate.simulate.simulation import Simulation
from sealgate.simulate.web import Request, Response


def mint_responder(issuer: Signer, *, valid: Period = LIFETIME) -> Signer:
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.OCSP_SIGNING])
    key = ec.generate_private_key(ec.SECP384R1())
    return issue("Simulated OCSP Responder", key, issuer, valid=valid, extensions=[usage])


def mint_answer(
    asked: ocsp.OCSPRequest,
    responder: Signer,
    *,
    status: ocsp.OCSPCertStatus = ocsp.OCSPCertStatus.GOOD,
    reason: x509.ReasonFlags | None = None,
    issued: datetime | None = None,
    lasts: timedelta = timedelta(hours=24),
) -> bytes:
    issued = issued or current_time()
    builder = ocsp.OCSPResponseBuilder().add_response_by_hash(
        asked.issuer_name_hash,
        asked.issuer_key_hash,
        asked.serial_number,
        asked.hash_algorithm,
        status,
        this_update=issued,
        next_update=issued + lasts,
        revocation_time=issued if status is ocsp.OCSPCertStatus.REVOKED else None,
        revocation_reason=reason,
    )
    builder = builder.responder_id(ocsp.OCSPResponderEncoding.HASH, responder.certificate)
    signed = builder.certificates([responder.certificate]).sign(responder.key, hashes.SHA384())
    return signed.public_bytes(Encoding.DER)


def issuer_of(asked: ocsp.OCSPRequest, simulation: Simulation) -> Signer | None:
    for issuer in simulation.nvidia_authorities:
        builder = ocsp.OCSPRequestBuilder()
        own = builder.add_certificate(issuer.certificate, issuer.certificate, asked.hash_algorithm).build()
        if own.issuer_key_hash == asked.issuer_key_hash:
            return issuer
    return None


def answer(request: Request, simulation: Simulation) -> Response:
    """Every certificate of a known issuer is good."""
    if request.headers.get("content-type") != "application/ocsp-request":
        return Response(415)
    try:
        asked = ocsp.load_der_ocsp_request(request.body)
    except ValueError:
        return _unsuccessful(ocsp.OCSPResponseStatus.MALFORMED_REQUEST)
    if (issuer := issuer_of(asked, simulation)) is None:
        return _unsuccessful(ocsp.OCSPResponseStatus.UNAUTHORIZED)
    return Response(200, mint_answer(asked, mint_responder(issuer)))


def _unsuccessful(status: ocsp.OCSPResponseStatus) -> Response:
    return Response(200, ocsp.OCSPResponseBuilder.build_unsuccessful(status).public_bytes(Encoding.DER))
