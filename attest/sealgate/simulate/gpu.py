"""GPU attestation reports and device certificates."""

import secrets
import struct
from collections.abc import Iterable, Mapping

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID

from sealgate.evidence.types import BOARD_SWITCHES, DeviceEvidence, GpuArch
from sealgate.simulate.pki import Signer, der, extension, issue, raw_signature, stable_bytes
from sealgate.simulate.simulation import Simulation

CHIPS: Mapping[GpuArch, str] = {"hopper": "GH100", "blackwell": "GB100"}
DRIVER_VERSION = "590.48.01"
VBIOS_VERSIONS: Mapping[GpuArch, str] = {"hopper": "96.00.D9.00.02", "blackwell": "97.00.D9.00.35"}
BOARD = ("G520", "0280", "895")  # project, project SKU, chip SKU
FIRMWARE_ID = stable_bytes("GPU firmware id", 48)
MEASUREMENTS = tuple(stable_bytes(f"GPU measurement {index}", 48) for index in range(64))

# The signed mode field numbers these differently from NVML.
SINGLE, ENCRYPTED_NVLINK, PROTECTED_PCIE = 0, 1, 2

_SHA384 = x509.ObjectIdentifier("2.16.840.1.101.3.4.2.2")
_SEQUENCE, _FIRMWARE_IDS = 0x30, 0xA6
_BYTES, _SECURITY_VERSION = 0x86, 0x87
_LINKS = 18


def chip_id(chip: str, index: int) -> bytes:
    return stable_bytes(f"{chip} {index} id", 8)


def chip_id_of(device: Signer) -> bytes:
    (serial,) = device.chain[1].subject.get_attributes_for_oid(NameOID.SERIAL_NUMBER)
    return bytes.fromhex(str(serial.value))[1:]


def mint_device(simulation: Simulation, arch: GpuArch, index: int = 0) -> Signer:
    return mint_chip(simulation, CHIPS[arch], index)


def mint_chip(simulation: Simulation, chip: str, index: int) -> Signer:
    """One device's key and its five certificates. The leaf's serial number becomes its `ueid`."""
    label, rom_serial = f"{chip} {index}", b"\x41" + chip_id(chip, index)
    rom_key = simulation.device_key(f"{label} boot ROM", ec.SECP384R1())
    rom = issue(
        f"Simulated {chip} BROM",
        rom_key,
        simulation.gpu_provisioner,
        ca=True,
        serial=int.from_bytes(rom_serial),
        subject_serial=rom_serial.hex().upper(),
    )
    key = simulation.device_key(label, ec.SECP384R1())
    firmware = der(_SEQUENCE, asn1.encode_der(_SHA384) + asn1.encode_der(FIRMWARE_ID))
    if chip == CHIPS["blackwell"]:
        dice = extension("2.23.133.5.4.1.1", der(_SEQUENCE, der(_FIRMWARE_IDS, firmware)))
    else:
        rom_public = rom_key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        dice = extension("2.23.133.5.4.1", der(_SEQUENCE, asn1.encode_der(1) + rom_public + firmware))
    serial = int.from_bytes(b"\x40" + stable_bytes(f"{label} serial", 19))
    return issue(f"Simulated {chip} FMC LF", key, rom, serial=serial, extensions=[dice])


def measurement_blocks(measurements: tuple[bytes, ...]) -> bytes:
    return b"".join(
        struct.pack("<BBHBH", index, 1, len(value) + 3, 1, len(value)) + value
        for index, value in enumerate(measurements, 1)
    )


def opaque_data(fields: Mapping[int, bytes], security_versions: Mapping[int, int] | None = None) -> bytes:
    """With `security_versions`, even none, it has the format of drivers from CUDA 13.5 on."""
    if security_versions is None:
        return b"".join(struct.pack("<HH", kind, len(value)) + value for kind, value in fields.items())
    entries = [struct.pack("<HHH", kind, _BYTES, len(value)) + value for kind, value in fields.items()]
    entries += [
        struct.pack("<4H", kind, _SECURITY_VERSION, 2, svn) for kind, svn in security_versions.items()
    ]
    return b"NVDAOD\0\0\x02\0\0\0" + b"".join(entries)


def signed_report(
    device: Signer, nonce: bytes, measurements: tuple[bytes, ...], opaque: bytes
) -> DeviceEvidence:
    """An SPDM 1.1 GET_MEASUREMENTS request and its signed answer, as the driver returns them."""
    blocks = measurement_blocks(measurements)
    request = b"\x11\xe0\x01\xff" + nonce + b"\0"
    response = b"\x11\x60\0\0" + bytes([len(measurements)]) + len(blocks).to_bytes(3, "little") + blocks
    signed = request + response + secrets.token_bytes(32) + struct.pack("<H", len(opaque)) + opaque
    return DeviceEvidence(
        report=signed + raw_signature(device.key, signed), certificates=device.chain_pem.encode()
    )


def mint_evidence(
    device: Signer,
    nonce: bytes,
    *,
    arch: GpuArch,
    mode: int = SINGLE,
    driver_version: str = DRIVER_VERSION,
    measurements: tuple[bytes, ...] = MEASUREMENTS,
    switches: Iterable[int] = range(BOARD_SWITCHES),
    security_versions: Mapping[int, int] | None = None,
    changed_fields: Mapping[int, bytes] | None = None,
) -> DeviceEvidence:
    """`switches` are the indexes of those that it is wired to in Protected PCIe mode."""
    vbios = bytes.fromhex(VBIOS_VERSIONS[arch].replace(".", ""))
    fields = {
        6: vbios[3::-1] + vbios[4:] + bytes(3),
        **{kind: text.encode() + b"\0" for kind, text in zip((17, 18, 15), BOARD, strict=True)},
        3: driver_version.encode() + b"\0",
        11: b"\x55",
        20: FIRMWARE_ID,
        34: struct.pack("<H", 1),
        36: struct.pack("<H", mode),
    }
    if arch == "hopper":
        fields[21] = b"\xaa" if mode == PROTECTED_PCIE else b"\x55"
    else:
        fields[35] = CHIPS[arch].encode() + b"\0"
    if mode == PROTECTED_PCIE:
        fields[22] = b"".join(chip_id("LS_10", index)[::-1] * 2 for index in switches).ljust(
            8 * _LINKS, b"\0"
        )
    opaque = opaque_data({**fields, **(changed_fields or {})}, security_versions)
    return signed_report(device, nonce, measurements, opaque)
