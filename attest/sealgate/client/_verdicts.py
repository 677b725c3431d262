"""The servers that one client has accepted."""

import threading
import time
from hashlib import sha256

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from sealgate.client import _checks as checks
from sealgate.errors import InputError
from sealgate.policy import Trust, Verdict, judge
from sealgate.protocol.bundle import Published, parse_from_server

MAX_VERDICTS = 256


def holds(verdict: Verdict) -> bool:
    return time.time() < verdict.valid_until


def key_digest(certificate: bytes) -> bytes:
    try:
        key = x509.load_der_x509_certificate(certificate).public_key()
        return sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()
    except Exception:  # cryptography has several types for a certificate that it cannot read
        raise checks.TLS_KEY.error("a certificate", "none that can be read") from None


def require_tls_key(verdict: Verdict, observed: bytes) -> None:
    if observed != verdict.identity.keys.tls_spki_sha256:
        raise checks.TLS_KEY.error(verdict.identity.keys.tls_spki_sha256, observed)


def read_published(document: bytes) -> Published:
    try:
        return parse_from_server(Published, document, "its answer")
    except InputError as error:
        raise checks.NO_EVIDENCE.error("a bundle of version 1", error) from None


class Verdicts:
    """By attested TLS key. Safe to share between threads."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._by_key: dict[bytes, Verdict] = {}
        self._judging = threading.Lock()

    def for_key(self, tls_key: bytes) -> Verdict | None:
        verdict = self._by_key.get(tls_key)
        return verdict if verdict and holds(verdict) else None

    def judge(self, document: bytes) -> Verdict:
        """Takes a while. Connections that open together and are shown the same document share the work."""
        published = read_published(document)
        with self._judging:
            for known in self._by_key.values():
                if known.published == published and holds(known):
                    return known
            verdict = judge(published, self._trust, now=int(time.time()))
            key = verdict.identity.keys.tls_spki_sha256
            self._by_key.pop(key, None)
            self._by_key[key] = verdict
            if len(self._by_key) > MAX_VERDICTS:
                del self._by_key[next(iter(self._by_key))]
            return verdict
