"""Revocation lists and certificate chains as Intel, a PCCS and AMD send them."""

from datetime import datetime

from cryptography import x509


def read_crl(body: bytes) -> tuple[bytes, datetime]:
    """The list as DER, and when it expires. A PCCS sends hex text, which starts with "30"."""
    der = bytes.fromhex(body.decode()) if body.startswith(b"30") else body
    next_update = x509.load_der_x509_crl(der).next_update_utc
    if next_update is None:
        raise ValueError("it has no expiry")
    return der, next_update


def read_chain(body: bytes) -> tuple[str, datetime]:
    """The chain as PEM, and when the first of its certificates expires."""
    return body.decode(), min(entry.not_valid_after_utc for entry in x509.load_pem_x509_certificates(body))
