"""The tokens and keys of NVIDIA's Remote Attestation Service, and who signed them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jwt
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, Field, RootModel, ValidationError

from sealgate.documents.model import Base64
from sealgate.documents.parsing import describe
from sealgate.errors import Failure, Refusal, raise_if_any
from sealgate.evidence.roots import VENDOR_ROOTS, Roots
from sealgate.evidence.types import MAX_GPUS
from sealgate.verify import certificates
from sealgate.verify import gpu_checks as checks

MAX_KEYS = 4096  # NRAS publishes some hundreds
MAX_RESPONSE_CHARS = 2 << 20

_ALGORITHM = "ES384"

_Compact = Annotated[str, Field(max_length=64 << 10, pattern=r"^[A-Za-z0-9_.=-]+$")]
_DeviceTokens = Annotated[dict[str, _Compact], Field(max_length=MAX_GPUS, fail_fast=True)]


class _Response(RootModel[tuple[tuple[Literal["JWT"], _Compact], _DeviceTokens]]):
    pass


class _Claims(BaseModel, extra="allow", strict=True):
    iat: int
    nbf: int
    exp: int


class SigningKey(BaseModel):
    kid: str
    kty: str
    crv: str = ""
    x: str = ""
    y: str = ""
    x5c: Annotated[tuple[Base64, ...], Field(max_length=certificates.MAX_CHAIN_LENGTH, fail_fast=True)] = ()


class _KeySet(BaseModel):
    # An error takes far more memory than the three bytes that cause it.
    keys: Annotated[list[SigningKey], Field(max_length=MAX_KEYS, fail_fast=True)]


@dataclass(frozen=True)
class Token:
    """As read, and not yet verified."""

    name: str
    compact: str
    kid: str
    claims: dict[str, Any]
    issued_at: int
    not_before: int
    expires_at: int


def parse_response(text: str) -> tuple[Token, dict[str, Token]]:
    """The overall token, and each device's token by its name."""
    if len(text) > MAX_RESPONSE_CHARS:
        raise checks.NRAS_MALFORMED.error(f"at most {MAX_RESPONSE_CHARS:,} characters", f"{len(text):,}")
    try:
        (_, overall), devices = _Response.model_validate_json(text).root
    except ValidationError as error:
        raise checks.NRAS_MALFORMED.error(
            '[["JWT", token], {"GPU-0": token, ...}]', describe(_Response, error)
        ) from None
    return _parse_token("overall", overall), {
        name: _parse_token(name, text) for name, text in devices.items()
    }


def _parse_token(name: str, compact: str) -> Token:
    try:
        parts = jwt.api_jws.decode_complete(compact, options={"verify_signature": False})
        claims = _Claims.model_validate_json(parts["payload"])
    except (jwt.PyJWTError, RecursionError) as error:
        raise checks.NRAS_MALFORMED.error(f"a JWT for {name}", error) from None
    except ValidationError as error:
        raise checks.NRAS_MALFORMED.error(f"claims for {name}", describe(_Claims, error)) from None
    algorithm, kid = parts["header"].get("alg"), parts["header"].get("kid", "")
    if algorithm != _ALGORITHM:
        raise checks.NRAS_SIGNATURE.error(f"{name} signed with {_ALGORITHM}", algorithm)
    if not kid or not kid.isascii():
        raise checks.NRAS_MALFORMED.error(f"a key id in {name}", kid or "none")
    return Token(name, compact, kid, claims.model_extra or {}, claims.iat, claims.nbf, claims.exp)


def parse_keys(jwks: str) -> dict[str, SigningKey]:
    try:
        return {key.kid: key for key in _KeySet.model_validate_json(jwks).keys}
    except ValidationError as error:
        raise checks.NRAS_MALFORMED.error("a JWKS", describe(_KeySet, error)) from None


def signature_failures(tokens: list[Token], key: SigningKey) -> Iterator[Failure]:
    public_key = _public_key(key)
    for token in tokens:
        try:
            jwt.api_jws.decode(token.compact, public_key, algorithms=[_ALGORITHM])
        except jwt.PyJWTError as error:
            yield checks.NRAS_SIGNATURE.failure(f"{token.name} signed by {key.kid}", error)


def verify_key(key: SigningKey, roots: Roots, at: int) -> bool:
    """Check a key's chain, and say whether its root is a test root. NRAS never sends the root itself."""
    if not key.x5c:
        raise checks.NRAS_SIGNER.error(f"a certificate chain (x5c) for {key.kid}", "none")
    with certificates.unreadable_as(checks.NRAS_SIGNER):
        chain = [certificates.load_der(der) for der in key.x5c]
        if chain[0].public_key() != _public_key(key):
            raise checks.NRAS_SIGNER.error(f"the certificate of {key.kid}", "that of another key")
        root = next((root for root in roots.nras if _signed_by(chain[-1], root)), None)
        if root is None:
            issuer = certificates.common_name(chain[-1].issuer)
            raise checks.NRAS_SIGNER.error("a chain to a pinned root key", f"one to an unknown {issuer}")
        raise_if_any(
            [
                *certificates.broken_links(chain, checks.NRAS_SIGNER),
                *certificates.stale_certificates(chain, at, checks.NRAS_VALIDITY),
            ]
        )
    return root not in VENDOR_ROOTS.nras


def _public_key(key: SigningKey) -> ec.EllipticCurvePublicKey:
    try:
        public_key = jwt.PyJWK(key.model_dump(exclude={"x5c"}), _ALGORITHM).key
    except (jwt.PyJWTError, ValueError) as error:
        raise _not_p384(key, error) from None
    if not isinstance(public_key, ec.EllipticCurvePublicKey) or key.crv != "P-384":
        raise _not_p384(key, key.crv)
    return public_key


def _not_p384(key: SigningKey, observed: object) -> Refusal:
    return checks.NRAS_MALFORMED.error(f"a P-384 key for {key.kid}", observed)


def _signed_by(certificate: x509.Certificate, root: bytes) -> bool:
    algorithm = certificate.signature_algorithm_parameters
    if not isinstance(algorithm, ec.ECDSA):
        return False
    try:
        key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP384R1(), root)
        key.verify(certificate.signature, certificate.tbs_certificate_bytes, algorithm)
    except InvalidSignature:
        return False
    return True
