"""NVIDIA GPU attestation reports."""

from dataclasses import dataclass
from typing import Literal

from sealgate.evidence import checks
from sealgate.evidence.spdm import Opaque, SignedReport, device_ids, parse_signed_report
from sealgate.evidence.types import GpuArch

GpuMode = Literal["single-gpu", "encrypted-nvlink", "protected-pcie"]

# Types of the entries in the opaque data.
_DRIVER_VERSION = 3
_VBIOS_VERSION = 6
_VIDEO_DECODER = 11
_BOARD = (17, 18, 15)  # project, project SKU, chip SKU
_FIRMWARE_ID = 20
_PROTECTED_PCIE = 21
_SWITCH_IDS = 22
_CHIP = 35
_MODE = 36

_OFF = b"\x55"
_VIDEO_DECODER_INDEX = 35
_MODES: dict[int, GpuMode] = {0: "single-gpu", 1: "encrypted-nvlink", 2: "protected-pcie"}


@dataclass(frozen=True)
class GpuReport(SignedReport):
    driver_version: str
    vbios_version: str
    mode: GpuMode | None  # older drivers do not sign it

    @property
    def firmware_id(self) -> bytes | None:
        return self.opaque.entries.get(_FIRMWARE_ID)

    @property
    def switch_ids(self) -> frozenset[bytes]:
        """The switches at the other ends of its links, in the byte order that they use themselves."""
        return frozenset(link[::-1] for link in device_ids(self.opaque.entries.get(_SWITCH_IDS, b"")))

    @property
    def unmeasured(self) -> frozenset[int]:
        """A video decoder that is off has no firmware to compare."""
        return frozenset([_VIDEO_DECODER_INDEX] if self.opaque.entries.get(_VIDEO_DECODER) == _OFF else [])

    def rims(self, arch: GpuArch | None) -> dict[str, str]:
        """NVIDIA's id of each reference manifest for this firmware, and the version that it must state."""
        # The first Blackwell drivers did not name the chip.
        driver = "DRIVER_GH100" if arch == "hopper" else f"CC_DRIVER_{self.opaque.text(_CHIP) or 'GB100'}"
        board = "_".join(self.opaque.text(kind).upper() for kind in _BOARD)
        return {
            f"NV_GPU_{driver}_{self.driver_version}": self.driver_version,
            f"NV_GPU_VBIOS_{board}_{self.vbios_version.replace('.', '')}": self.vbios_version,
        }


def parse_report(data: bytes) -> GpuReport:
    report = parse_signed_report(data)
    driver, vbios = report.opaque.text(_DRIVER_VERSION), report.opaque.entries.get(_VBIOS_VERSION, b"")
    if not driver or len(vbios) < 5:
        raise checks.GPU_MALFORMED.error("a GPU's driver and VBIOS versions", "a report without them")
    return GpuReport(
        **vars(report),
        driver_version=driver,
        vbios_version=(vbios[3::-1] + vbios[4:5]).hex(".").upper(),
        mode=_mode(report.opaque),
    )


def _mode(opaque: Opaque) -> GpuMode | None:
    entries = opaque.entries
    if entries.get(_PROTECTED_PCIE, _OFF) != _OFF:
        return "protected-pcie"
    if _MODE not in entries:
        # Only Hopper has the Protected PCIe entry, and it has no third mode.
        return "single-gpu" if _PROTECTED_PCIE in entries else None
    if (mode := _MODES.get(int.from_bytes(entries[_MODE], "little"))) is None:
        raise checks.GPU_MALFORMED.error("mode 0, 1 or 2", entries[_MODE])
    return mode
