"""NVIDIA GPU attestation reports: an SPDM 1.1 GET_MEASUREMENTS request and its signed response."""

from dataclasses import dataclass
from typing import Literal

from sealgate.evidence import checks
from sealgate.evidence.reader import Reader

GpuMode = Literal["single-gpu", "encrypted-nvlink", "protected-pcie"]

_REQUEST = bytes.fromhex("11e001ff")
_RESPONSE = bytes.fromhex("1160")
_NEWER_OPAQUE_FORMAT = b"NVDAOD"

# Types of the entries in the response's opaque data.
_DRIVER_VERSION = 3
_VBIOS_VERSION = 6
_PROTECTED_PCIE = 21
_MODE = 36

_PROTECTED_PCIE_OFF = b"\x55"
_MODES: dict[int, GpuMode] = {0: "single-gpu", 1: "encrypted-nvlink", 2: "protected-pcie"}


@dataclass(frozen=True)
class GpuReport:
    nonce: bytes
    driver_version: str
    vbios_version: str
    mode: GpuMode | None  # older drivers do not sign it
    signed: bytes
    signature: bytes  # r and s, big-endian, 48 bytes each


def parse_report(data: bytes) -> GpuReport:
    """Whatever follows the signature is ignored: some drivers add a stray byte."""
    report = Reader(data, checks.GPU_MALFORMED)
    _expect(report, _REQUEST, "the SPDM request")
    nonce = report.take(32, "the nonce")
    report.take(1, "the slot")
    _expect(report, _RESPONSE, "the SPDM response")
    report.take(3, "parameters and block count")
    report.take(report.number(3, "the measurements' length"), "measurements")
    report.take(32, "the device's nonce")
    opaque = _opaque_entries(report.take(report.number(2, "the opaque data's length"), "opaque data"))
    signed = data[: report.offset]
    signature = report.take(96, "the signature")

    driver, vbios = opaque.get(_DRIVER_VERSION, b"").rstrip(b"\0"), opaque.get(_VBIOS_VERSION, b"")
    if not driver or not driver.isascii() or len(vbios) < 5:
        raise checks.GPU_MALFORMED.error("a GPU's driver and VBIOS versions", "a report without them")
    return GpuReport(
        nonce=nonce,
        driver_version=driver.decode(),
        vbios_version=(vbios[3::-1] + vbios[4:5]).hex(".").upper(),
        mode=_mode(opaque),
        signed=signed,
        signature=signature,
    )


def _expect(report: Reader, header: bytes, field: str) -> None:
    if (found := report.take(len(header), field)) != header:
        raise checks.GPU_MALFORMED.error(f"{field} to start with {header.hex()}", found)


def _opaque_entries(data: bytes) -> dict[int, bytes]:
    if data.startswith(_NEWER_OPAQUE_FORMAT):
        raise checks.GPU_REPORT_FORMAT.error("opaque data without a header", "the NVDAOD header")
    entries = {}
    opaque = Reader(data, checks.GPU_MALFORMED)
    while opaque.remaining:
        kind = opaque.number(2, "an opaque entry's type")
        entries[kind] = opaque.take(opaque.number(2, "an opaque entry's length"), "an opaque entry")
    return entries


def _mode(opaque: dict[int, bytes]) -> GpuMode | None:
    if opaque.get(_PROTECTED_PCIE, _PROTECTED_PCIE_OFF) != _PROTECTED_PCIE_OFF:
        return "protected-pcie"
    if _MODE not in opaque:
        # Only Hopper has the Protected PCIe entry, and it has no third mode.
        return "single-gpu" if _PROTECTED_PCIE in opaque else None
    if (mode := _MODES.get(int.from_bytes(opaque[_MODE], "little"))) is None:
        raise checks.GPU_MALFORMED.error("mode 0, 1 or 2", opaque[_MODE])
    return mode
