"""NVSwitch attestation reports."""

from dataclasses import dataclass

from sealgate.evidence import checks
from sealgate.evidence.spdm import SignedReport, device_ids, parse_signed_report
from sealgate.evidence.types import BOARD_GPUS

# Types of the entries in the opaque data.
_BIOS_VERSION = 6
_FIRMWARE_ID = 20
_OWN_ID = 22
_GPU_IDS = 26


@dataclass(frozen=True)
class SwitchReport(SignedReport):
    bios_version: str
    switch_id: bytes
    gpu_ids: frozenset[bytes]

    @property
    def firmware_id(self) -> bytes | None:
        return self.opaque.entries.get(_FIRMWARE_ID)

    def rims(self) -> dict[str, str]:
        """As for a GPU. There is one model, and its report does not name the board."""
        return {f"NV_SWITCH_BIOS_5612_0002_890_{self.bios_version.replace('.', '')}": self.bios_version}


def parse_report(data: bytes) -> SwitchReport:
    report = parse_signed_report(data)
    bios, entries = report.opaque.text(_BIOS_VERSION), report.opaque.entries
    if not bios or len(entries.get(_OWN_ID, b"")) != 8:
        raise checks.GPU_MALFORMED.error("a switch's BIOS version and id", "a report without them")
    return SwitchReport(
        **vars(report),
        bios_version=bios.upper(),
        switch_id=entries[_OWN_ID],
        gpu_ids=device_ids(entries.get(_GPU_IDS, b"")[: 8 * BOARD_GPUS]),  # a table of ports follows
    )
