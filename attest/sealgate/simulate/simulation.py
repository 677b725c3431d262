"""The test roots and keys that simulated hardware and simulated vendors share."""

import hashlib
import secrets
from pathlib import Path
from typing import Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from sealgate.documents.files import make_folder, read_bytes, write_file
from sealgate.documents.model import Base64, Document, Hex32
from sealgate.documents.parsing import parse_json
from sealgate.errors import InputError
from sealgate.evidence.roots import Roots
from sealgate.simulate.pki import PrivateKey, Signer, issue, public_point

FILE_NAME = "simulation.json"
_MAX_FILE_BYTES = 1 << 20


class _StoredSigner(Document):
    key: Base64
    chain: str

    @classmethod
    def of(cls, signer: Signer) -> Self:
        key = signer.key.private_bytes(
            serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return cls(key=key, chain=signer.chain_pem)

    def load(self) -> Signer:
        # Validating an RSA key would take most of the loading time, and we made this one.
        key = serialization.load_der_private_key(self.key, None, unsafe_skip_rsa_key_validation=True)
        if not isinstance(key, PrivateKey):
            raise ValueError("not an ECDSA or RSA key")
        return Signer(key, tuple(x509.load_pem_x509_certificates(self.chain.encode())))


class _Stored(Document):
    version: Literal[1] = 1
    seed: Hex32
    signers: dict[str, _StoredSigner]


def _new_signers() -> dict[str, Signer]:
    """Names in a vendor's own spelling are those that verifiers match on."""

    def authority(name: str, key: PrivateKey, issuer: Signer | None = None) -> Signer:
        return issue(name, key, issuer, ca=True)

    def p256() -> PrivateKey:
        return ec.generate_private_key(ec.SECP256R1())

    def p384() -> PrivateKey:
        return ec.generate_private_key(ec.SECP384R1())

    def rsa2048() -> PrivateKey:
        # AMD uses 4096 bits, which can take seconds to generate.
        return rsa.generate_private_key(65537, 2048)

    intel_root = authority("Simulated SGX Root CA", p256())
    ark = authority("ARK-Genoa", rsa2048())
    gpu_root = authority("Simulated GPU Device Identity CA", p384())
    gpu_identity = authority("Simulated GPU Identity", p384(), gpu_root)
    rim_root = authority("Simulated RIM Root CA", p384())
    nras_root = authority("Simulated Attestation Service CA", p384())
    return {
        "intel_root": intel_root,
        "pck_ca": authority("Intel SGX PCK Platform CA", p256(), intel_root),
        "tcb_signer": issue("Intel SGX TCB Signing", p256(), intel_root),
        "ark": ark,
        "ask": authority("SEV-Genoa", rsa2048(), ark),
        "gpu_root": gpu_root,
        "gpu_identity": gpu_identity,
        "rim_root": rim_root,
        "rim_ca": authority("Simulated Reference Value CA", p384(), rim_root),
        "gpu_provisioner": authority("Simulated GPU Provisioner", p384(), gpu_identity),
        "nras_root": nras_root,
        "nras_ca": authority("Simulated Attestation Service Intermediate", p384(), nras_root),
    }


class Simulation:
    """Whoever can read its folder can forge evidence under its roots."""

    def __init__(self, stored: _Stored) -> None:
        self._seed = stored.seed
        self.intel_root = stored.signers["intel_root"].load()
        self.pck_ca = stored.signers["pck_ca"].load()
        self.tcb_signer = stored.signers["tcb_signer"].load()
        self.ark = stored.signers["ark"].load()
        self.ask = stored.signers["ask"].load()
        self.gpu_provisioner = stored.signers["gpu_provisioner"].load()
        self.rim_ca = stored.signers["rim_ca"].load()
        above = (stored.signers[name].load() for name in ("gpu_root", "gpu_identity", "rim_root"))
        self.nvidia_authorities = (*above, self.gpu_provisioner, self.rim_ca)
        self.nras_root = stored.signers["nras_root"].load()
        self.nras_ca = stored.signers["nras_ca"].load()
        self.roots = Roots(
            intel=(self.intel_root.certificate.fingerprint(hashes.SHA256()),),
            amd=(self.ark.certificate.fingerprint(hashes.SHA256()),),
            nvidia_device=(self.gpu_provisioner.chain[-1].fingerprint(hashes.SHA256()),),
            nvidia_rim=(self.rim_ca.chain[-1].fingerprint(hashes.SHA256()),),
            nras=(public_point(self.nras_root.key),),
        )

    @classmethod
    def create(cls, folder: Path) -> Self:
        """Make new roots in `folder`. Existing ones are never replaced, since policies name them."""
        signers = {name: _StoredSigner.of(signer) for name, signer in _new_signers().items()}
        stored = _Stored(seed=secrets.token_bytes(32), signers=signers)
        try:
            make_folder(folder, 0o700)
            write_file(folder / FILE_NAME, stored.to_json(), secret=True, replace=False)
        except OSError as error:
            raise InputError(
                f"cannot create {folder / FILE_NAME}: {error.strerror}",
                next_step="Choose a writable folder that holds no simulation yet.",
            ) from None
        return cls(stored)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        stored = parse_json(_Stored, read_bytes(path, _MAX_FILE_BYTES), path)
        try:
            return cls(stored)
        except (KeyError, ValueError):
            raise InputError(f"{path} has a missing or damaged key or certificate") from None

    def device_key(self, label: str, curve: ec.EllipticCurve) -> ec.EllipticCurvePrivateKey:
        """A chip's own key. Its vendor can derive it too, as from the fuses of a real chip."""
        secret = hashlib.shake_256(self._seed + label.encode()).digest(curve.key_size // 8 - 1)
        return ec.derive_private_key(int.from_bytes(secret) + 1, curve)
