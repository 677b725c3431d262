"""The model key in transit: HPKE with ML-KEM-768 + X25519, to a key that exists only in the VM's memory."""

from cryptography.exceptions import InternalError, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from sealgate.protocol import checks
from sealgate.protocol.binding import labelled

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_MLKEM_PUBLIC_BYTES = 1184


def _recipient(public_bytes: bytes) -> hpke.MLKEM768X25519PublicKey:
    return hpke.MLKEM768X25519PublicKey(
        MLKEM768PublicKey.from_public_bytes(public_bytes[:_MLKEM_PUBLIC_BYTES]),
        X25519PublicKey.from_public_bytes(public_bytes[_MLKEM_PUBLIC_BYTES:]),
    )


def checked_wrapping_key(public_bytes: bytes) -> bytes:
    """Raises ValueError unless a key can be wrapped to these bytes."""
    try:
        _SUITE.encrypt(b"", _recipient(public_bytes))  # only this finds an X25519 point of low order
    except (ValueError, InternalError):
        raise ValueError("is not an ML-KEM-768 public key followed by an X25519 one") from None
    return public_bytes


def wrap_key(key: bytes, public_bytes: bytes, *, session: bytes, identity: bytes) -> bytes:
    return _SUITE.encrypt(key, _recipient(public_bytes), labelled("model-key", session, identity))


class WrappingKey:
    def __init__(self) -> None:
        mlkem, x25519 = MLKEM768PrivateKey.generate(), X25519PrivateKey.generate()
        self._private = hpke.MLKEM768X25519PrivateKey(mlkem, x25519)
        self.public_bytes = mlkem.public_key().public_bytes_raw() + x25519.public_key().public_bytes_raw()

    def unwrap(self, wrapped: bytes, *, session: bytes, identity: bytes) -> bytes:
        try:
            return _SUITE.decrypt(wrapped, self._private, labelled("model-key", session, identity))
        except (InvalidTag, ValueError):
            raise checks.CONTENT.error("a key wrapped to this server", "one that does not open") from None
