"""The client of NVIDIA's OCSP service."""

from datetime import UTC, datetime
from hashlib import sha256

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import ocsp

from sealgate.endorse import gpu_checks as checks
from sealgate.endorse.cache import Cache
from sealgate.endorse.config import VendorConfig
from sealgate.endorse.service import Service
from sealgate.endorse.service_key import authorization
from sealgate.evidence.types import MAX_OCSP_BYTES


class OcspClient:
    def __init__(self, config: VendorConfig, cache: Cache) -> None:
        self._headers = {"Content-Type": "application/ocsp-request", **authorization(config, config.ocsp_url)}
        self._service = Service(
            config,
            config.ocsp_url,
            unreachable=checks.OCSP_UNREACHABLE,
            bad_answer=checks.OCSP_BAD_ANSWER,
            max_bytes=MAX_OCSP_BYTES,
        )
        read = _read_carried_in if config.endorsements_dir else _read
        self._answers = cache.shelf("nvidia-ocsp", read, refresh_after=3600, limit=4096)

    def close(self) -> None:
        self._service.close()

    def answer(self, request: ocsp.OCSPRequest) -> bytes:
        # The issuer's name counts too, or a made-up chain could take a genuine one's entry.
        issuer = sha256(request.issuer_name_hash + request.issuer_key_hash).hexdigest()[:32]
        name = f"serial {request.serial_number:x} of issuer {issuer}"
        return self._answers.get(name, lambda: self._fetch(request))

    def _fetch(self, request: ocsp.OCSPRequest) -> bytes:
        answer = self._service.ask("/", content=request.public_bytes(Encoding.DER), headers=self._headers)
        with self._service.reading(answer, "an OCSP answer"):
            _read(answer.body)
            if _subject(ocsp.load_der_ocsp_response(answer.body)) != _subject(request):
                raise ValueError("about another certificate")
        return answer.body


def request_for(certificate: x509.Certificate, issuer: x509.Certificate) -> ocsp.OCSPRequest:
    """Without a nonce, since the answer is for later use."""
    return ocsp.OCSPRequestBuilder().add_certificate(certificate, issuer, hashes.SHA384()).build()


def _subject(message: ocsp.OCSPRequest | ocsp.OCSPResponse) -> tuple[int, bytes, bytes]:
    return message.serial_number, message.issuer_name_hash, message.issuer_key_hash


def _read(der: bytes) -> tuple[bytes, datetime]:
    response = ocsp.load_der_ocsp_response(der)
    if response.response_status is not ocsp.OCSPResponseStatus.SUCCESSFUL or len(der) > MAX_OCSP_BYTES:
        raise ValueError(response.response_status.name)
    return der, response.next_update_utc or response.this_update_utc


def _read_carried_in(der: bytes) -> tuple[bytes, datetime]:
    """An expired answer is passed on. The decision refuses it, unless a rule allows it by name."""
    return _read(der)[0], datetime(9999, 1, 1, tzinfo=UTC)
