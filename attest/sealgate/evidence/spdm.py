"""What NVIDIA's GPUs and switches sign: an SPDM 1.1 GET_MEASUREMENTS request and its response."""

from dataclasses import dataclass

from sealgate.evidence import checks
from sealgate.evidence.reader import Reader

_REQUEST = bytes.fromhex("11e001ff")
_RESPONSE = bytes.fromhex("1160")

# Drivers from CUDA 13.5 on put a header before the opaque data, and give each entry a value type.
_VERSIONED = b"NVDAOD"
_PROFILE, _MAJOR_VERSION = 0, 2
_SECURITY_VERSION = 0x87


@dataclass(frozen=True)
class Opaque:
    """NVIDIA's own entries in a response, by type."""

    versioned: bool
    entries: dict[int, bytes]
    security_versions: dict[int, int]

    def text(self, kind: int) -> str:
        """Empty if the entry is absent or is not text."""
        value = self.entries.get(kind, b"").partition(b"\0")[0]
        return value.decode().strip() if value.isascii() else ""


@dataclass(frozen=True)
class SignedReport:
    nonce: bytes
    blocks: bytes
    opaque: Opaque
    signed: bytes
    signature: bytes  # r and s, big-endian, 48 bytes each

    def measurements(self) -> dict[int, bytes]:
        """By the index that reference manifests use, which is one less than the block's."""
        found, record = {}, Reader(self.blocks, checks.GPU_MALFORMED)
        while record.remaining:
            index = record.number(1, "a block's index") - 1
            record.take(1, "a block's specification")
            block = Reader(record.take(record.number(2, "a block's size"), "a block"), checks.GPU_MALFORMED)
            block.take(1, "a measurement's type")
            if index in found:
                raise checks.GPU_MALFORMED.error("each measurement once", f"two at index {index}")
            found[index] = block.take(block.number(2, "a measurement's size"), "a measurement")
        return found


def parse_signed_report(data: bytes) -> SignedReport:
    """Whatever follows the signature is ignored: some drivers add a stray byte."""
    report = Reader(data, checks.GPU_MALFORMED)
    _expect(report, _REQUEST, "the SPDM request")
    nonce = report.take(32, "the nonce")
    report.take(1, "the slot")
    _expect(report, _RESPONSE, "the SPDM response")
    report.take(3, "parameters and block count")
    blocks = report.take(report.number(3, "the measurements' length"), "measurements")
    report.take(32, "the device's nonce")
    opaque = _parse_opaque(report.take(report.number(2, "the opaque data's length"), "opaque data"))
    signed = data[: report.offset]
    return SignedReport(nonce, blocks, opaque, signed, report.take(96, "the signature"))


def _expect(report: Reader, header: bytes, field: str) -> None:
    if (found := report.take(len(header), field)) != header:
        raise checks.GPU_MALFORMED.error(f"{field} to start with {header.hex()}", found)


def _parse_opaque(data: bytes) -> Opaque:
    opaque = Reader(data, checks.GPU_MALFORMED)
    if versioned := data.startswith(_VERSIONED):
        opaque.take(len(_VERSIONED), "the opaque data's magic")
        profile, major = opaque.number(2, "the opaque profile"), opaque.take(4, "the opaque version")[0]
        if (profile, major) != (_PROFILE, _MAJOR_VERSION):
            raise checks.GPU_REPORT_FORMAT.error(
                f"opaque data of profile {_PROFILE}, version {_MAJOR_VERSION}",
                f"profile {profile}, version {major}",
            )
    entries, security_versions = dict[int, bytes](), dict[int, int]()
    while opaque.remaining:
        kind = opaque.number(2, "an opaque entry's type")
        value_type = opaque.number(2, "an opaque entry's value type") if versioned else None
        entries[kind] = value = opaque.take(opaque.number(2, "an opaque entry's length"), "an opaque entry")
        if value_type == _SECURITY_VERSION and 0 < len(value) <= 8:
            security_versions[kind] = int.from_bytes(value, "little")
    return Opaque(versioned, entries, security_versions)


def device_ids(packed: bytes) -> frozenset[bytes]:
    """Eight-byte ids, one after another. An unused place is all zeros."""
    ids = (packed[start : start + 8] for start in range(0, len(packed), 8))
    return frozenset(filter(any, ids))
