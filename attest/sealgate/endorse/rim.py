"""The client of NVIDIA's service for reference integrity manifests."""

import base64
import json
import re
from dataclasses import dataclass
from datetime import datetime

from cryptography import x509

from sealgate.endorse import gpu_checks as checks
from sealgate.endorse.cache import Cache
from sealgate.endorse.config import VendorConfig
from sealgate.endorse.service import Service
from sealgate.endorse.service_key import authorization
from sealgate.errors import Refusal
from sealgate.evidence.checks import GPU_MALFORMED
from sealgate.evidence.types import MAX_RIM_BYTES


@dataclass(frozen=True)
class Manifest:
    xml: bytes
    chain: list[x509.Certificate]


class RimClient:
    def __init__(self, config: VendorConfig, cache: Cache) -> None:
        self._headers = authorization(config, config.rim_url)
        self._service = Service(
            config,
            config.rim_url,
            unreachable=checks.RIM_UNREACHABLE,
            bad_answer=checks.RIM_BAD_ANSWER,
            max_bytes=2 * MAX_RIM_BYTES,
        )
        self._manifests = cache.shelf("nvidia-rim", _read, refresh_after=24 * 3600, limit=256)

    def close(self) -> None:
        self._service.close()

    def manifest(self, rim_id: str) -> Manifest:
        # The id comes from a report that nobody has verified yet, and goes into a URL.
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", rim_id):
            raise GPU_MALFORMED.error("versions and names of letters, digits and dots", rim_id)
        return self._manifests.get(rim_id, lambda: self._fetch(rim_id))

    def _fetch(self, rim_id: str) -> bytes:
        answer = self._service.ask(f"/v1/rim/{rim_id}", headers=self._headers)
        if answer.status == 404:
            raise checks.RIM_UNPUBLISHED.error(rim_id, f"HTTP 404 from {answer.url}")
        with self._service.reading(answer, "a manifest"):
            xml = base64.b64decode(json.loads(answer.body)["rim"])
            _read(xml)
        return xml


def _read(xml: bytes) -> tuple[Manifest, datetime]:
    from sealgate.evidence.rim import parse_rim  # most brokers never need the XML library

    try:
        chain = [x509.load_der_x509_certificate(der) for der in parse_rim(xml).certificates]
    except Refusal as refused:
        raise ValueError(refused.failures[0].observed) from None
    return Manifest(xml, chain), min(certificate.not_valid_after_utc for certificate in chain)
