"""GPU attestation reports and device certificates."""

import secrets
import struct
from collections.abc import Mapping

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from sealgate.evidence.types import DeviceEvidence, GpuArch
from sealgate.simulate.pki import Signer, der, extension, issue, raw_signature, stable_bytes
from sealgate.simulate.simulation import Simulation

CHIPS: Mapping[GpuArch, str] = {"hopper": "GH100", "blackwell": "GB100"}
DRIVER_VERSION = "590.48.01"
FIRMWARE_ID = stable_bytes("GPU firmware id", 48)
MEASUREMENTS = tuple(stable_bytes(f"GPU measurement {index}", 48) for index in range(64))

# The signed mode field numbers these differently from NVML.
SINGLE, ENCRYPTED_NVLINK, PROTECTED_PCIE = 0, 1, 2

_VBIOS = {"hopper": "00d9009602000000", "blackwell": "00d9009735000000"}
_SHA384 = x509.ObjectIdentifier("2.16.840.1.101.3.4.2.2")
_SEQUENCE, _FIRMWARE_IDS = 0x30, 0xA6


def mint_device(simulation: Simulation, arch: GpuArch, index: int = 0) -> Signer:
    """One GPU's key and its five certificates. The leaf's serial number becomes its `ueid`."""
    label = f"{CHIPS[arch]} {index}"
    rom_key = simulation.device_key(f"{label} boot ROM", ec.SECP384R1())
    rom = issue(f"Simulated {CHIPS[arch]} GSP BROM", rom_key, simulation.gpu_provisioner, ca=True)
    key = simulation.device_key(label, ec.SECP384R1())
    firmware = der(_SEQUENCE, asn1.encode_der(_SHA384) + asn1.encode_der(FIRMWARE_ID))
    if arch == "hopper":
        rom_public = rom_key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        dice = extension("2.23.133.5.4.1", der(_SEQUENCE, asn1.encode_der(1) + rom_public + firmware))
    else:
        dice = extension("2.23.133.5.4.1.1", der(_SEQUENCE, der(_FIRMWARE_IDS, firmware)))
    serial = int.from_bytes(b"\x40" + stable_bytes(f"{label} serial", 19))
    return issue(f"Simulated {CHIPS[arch]} GSP FMC LF", key, rom, serial=serial, extensions=[dice])


def measurement_blocks(measurements: tuple[bytes, ...]) -> bytes:
    return b"".join(
        struct.pack("<BBHBH", index, 1, len(value) + 3, 1, len(value)) + value
        for index, value in enumerate(measurements, 1)
    )


def mint_evidence(
    device: Signer,
    nonce: bytes,
    *,
    arch: GpuArch,
    mode: int = SINGLE,
    driver_version: str = DRIVER_VERSION,
    measurements: tuple[bytes, ...] = MEASUREMENTS,
) -> DeviceEvidence:
    """An SPDM 1.1 GET_MEASUREMENTS request and its signed answer, as NVML returns them."""
    fields = {
        6: bytes.fromhex(_VBIOS[arch]),
        3: driver_version.encode() + b"\0",
        20: FIRMWARE_ID,
        34: struct.pack("<H", 1),
        36: struct.pack("<H", mode),
    }
    if arch == "hopper":
        fields[21] = b"\xaa" if mode == PROTECTED_PCIE else b"\x55"
    else:
        fields[35] = CHIPS[arch].encode() + b"\0"
    opaque = b"".join(struct.pack("<HH", kind, len(value)) + value for kind, value in fields.items())
    blocks = measurement_blocks(measurements)
    request = b"\x11\xe0\x01\xff" + nonce + b"\0"
    response = b"\x11\x60\0\0" + bytes([len(measurements)]) + len(blocks).to_bytes(3, "little") + blocks
    signed = request + response + secrets.token_bytes(32) + struct.pack("<H", len(opaque)) + opaque
    return DeviceEvidence(
        report=signed + raw_signature(device.key, signed), certificates=device.chain_pem.encode()
    )
