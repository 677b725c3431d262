"""The broker's signing key on disk."""

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sealgate.documents.files import read_text, write_file
from sealgate.errors import InputError
from sealgate.log.notes import Signer

_KEY_NAME = "sealgate-broker"


def create_signer(path: Path) -> Signer:
    signer = Signer(_KEY_NAME)
    pem = signer.private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_file(path, pem, secret=True, replace=False)
    return signer


def load_signer(path: Path) -> Signer:
    try:
        key = serialization.load_pem_private_key(read_text(path).encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not an Ed25519 private key in PEM without a password")
    return Signer(_KEY_NAME, key)
