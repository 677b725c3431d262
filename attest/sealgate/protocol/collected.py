"""Bundles that describe a machine, but stand for no running server."""

from sealgate.log.notes import Signer
from sealgate.protocol import binding
from sealgate.protocol.identity import Identity, PublicKeys
from sealgate.protocol.wrapping import WrappingKey

NO_MODEL = "sha256:" + "0" * 64  # collected without a server's config


def collected_challenge(nonce: bytes) -> bytes:
    """No broker issues a challenge of this form, so the bundle gets no key, whatever the nonce."""
    return binding.labelled("collected", nonce)


def unheld_keys() -> PublicKeys:
    """No TLS key has this hash, so no caller connects. The other two are forgotten on return."""
    return PublicKeys(
        tls_spki_sha256=bytes(32),
        signing=str(Signer("nobody").verifier),
        wrapping=WrappingKey().public_bytes,
    )


def names_no_model(identity: Identity) -> bool:
    return identity.model == NO_MODEL
