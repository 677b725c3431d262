"""Keys, certificates and revocation lists for the simulated vendors."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
Period = tuple[datetime, datetime]

ORGANIZATION = "Sealgate simulator (not a vendor)"
LIFETIME: Period = (datetime(2020, 1, 1, tzinfo=UTC), datetime(2049, 12, 31, tzinfo=UTC))
AMD_PADDING = padding.PSS(padding.MGF1(hashes.SHA384()), salt_length=48)


def stable_bytes(label: str, size: int) -> bytes:
    """A made-up measurement or id that is the same in every process."""
    return hashlib.shake_256(f"sealgate simulator: {label}".encode()).digest(size)


def current_time() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _hash_for(key: PrivateKey) -> hashes.SHA256 | hashes.SHA384:
    return hashes.SHA256() if key.key_size == 256 else hashes.SHA384()


def _padding_for(key: PrivateKey) -> padding.PSS | None:
    return AMD_PADDING if isinstance(key, rsa.RSAPrivateKey) else None


def raw_signature(
    key: PrivateKey, message: bytes, *, size: int | None = None, order: Literal["big", "little"] = "big"
) -> bytes:
    """ECDSA as hardware writes it: r, then s, each `size` bytes."""
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    numbers = decode_dss_signature(key.sign(message, ec.ECDSA(_hash_for(key))))
    return b"".join(number.to_bytes(size or key.key_size // 8, order) for number in numbers)


def public_point(key: PrivateKey) -> bytes:
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)


def der(tag: int, content: bytes) -> bytes:
    if len(content) < 0x80:
        return bytes([tag, len(content)]) + content
    length = len(content).to_bytes((len(content).bit_length() + 7) // 8)
    return bytes([tag, 0x80 | len(length)]) + length + content


def extension(oid: str, value: bytes) -> x509.UnrecognizedExtension:
    return x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), value)


@dataclass(frozen=True)
class Signer:
    """A key with its certificate chain, leaf first."""

    key: PrivateKey = field(repr=False)
    chain: tuple[x509.Certificate, ...]

    @property
    def certificate(self) -> x509.Certificate:
        return self.chain[0]

    @property
    def chain_pem(self) -> str:
        return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in self.chain)


def issue(
    name: str,
    key: PrivateKey,
    issuer: Signer | None,
    *,
    ca: bool = False,
    serial: int | None = None,
    subject_serial: str | None = None,
    valid: Period = LIFETIME,
    extensions: Iterable[x509.ExtensionType] = (),
) -> Signer:
    """Certify `key`. With no issuer, the certificate is a root."""
    subject = x509.Name(
        [
            x509.NameAttribute(NameOID.COMMON_NAME, name),
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, ORGANIZATION),
            *([x509.NameAttribute(NameOID.SERIAL_NUMBER, subject_serial)] if subject_serial else []),
        ]
    )
    signing_key = issuer.key if issuer else key
    usage = x509.KeyUsage(
        digital_signature=not ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=ca,
        crl_sign=ca,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer.certificate.subject if issuer else subject)
        .public_key(key.public_key())
        .serial_number(serial or x509.random_serial_number())
        .not_valid_before(valid[0])
        .not_valid_after(valid[1])
        .add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()), critical=False
        )
    )
    for extra in extensions:
        builder = builder.add_extension(extra, critical=False)
    certificate = builder.sign(signing_key, _hash_for(signing_key), rsa_padding=_padding_for(signing_key))
    return Signer(key, (certificate, *(issuer.chain if issuer else ())))


def mint_crl(issuer: Signer, valid: Period, revoked: Iterable[int] = ()) -> bytes:
    """A DER revocation list of the serial numbers in `revoked`."""
    builder = (
        x509.CertificateRevocationListBuilder()
        .issuer_name(issuer.certificate.subject)
        .last_update(valid[0])
        .next_update(valid[1])
        .add_extension(x509.CRLNumber(1), critical=False)
    )
    for serial in revoked:
        entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(valid[0])
        builder = builder.add_revoked_certificate(entry.build())
    crl = builder.sign(issuer.key, _hash_for(issuer.key), rsa_padding=_padding_for(issuer.key))
    return crl.public_bytes(Encoding.DER)
