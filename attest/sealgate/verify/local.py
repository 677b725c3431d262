"""What NRAS would check, done here: firmware ids, measurements against NVIDIA's manifests, and revocation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from cryptography import x509

from sealgate.errors import Failure, Refusal
from sealgate.evidence.gpu import GpuReport
from sealgate.evidence.roots import VENDOR_ROOTS, Roots
from sealgate.evidence.switch import SwitchReport
from sealgate.verify import certificates, ocsp
from sealgate.verify import gpu_checks as checks
from sealgate.verify.devices import Board, Device
from sealgate.verify.rim import SignedRim, mismatches, verify_rim

# TCG DICE: Hopper and the switches have the first, and Blackwell the second.
_FIRMWARE_EXTENSIONS = ("2.23.133.5.4.1", "2.23.133.5.4.1.1")
_SHA384_DIGEST_FOLLOWS = bytes.fromhex("06096086480165030402020430")


@dataclass
class Appraisal:
    failures: list[Failure] = field(default_factory=list)
    missing: list[Failure] = field(default_factory=list)  # checks for which no document was given
    rims: list[SignedRim] = field(default_factory=list)  # those that NVIDIA signed
    answers: list[tuple[ocsp.OcspAnswer, ocsp.Link]] = field(default_factory=list)
    stale_seconds: int = 0  # since the end of the oldest answer that is relied on
    simulated: bool = False


def appraise(
    board: Board, rims: Sequence[bytes], answers: Sequence[bytes], *, roots: Roots, at: int
) -> Appraisal:
    """It means nothing unless `board` is verified, and `failures` and `missing` are both empty."""
    found = Appraisal()
    for data in rims:
        try:
            found.rims.append(verify_rim(data, roots))
        except Refusal as refused:
            found.failures += refused.failures
    for signed in found.rims:
        found.failures += certificates.stale_certificates(signed.chain, at, checks.RIM_VALIDITY)
        found.simulated |= certificates.fingerprint(signed.chain[-1]) not in VENDOR_ROOTS.nvidia_rim
    versions = {version for device in board.devices for version in device.rims.values()}
    for signed in found.rims:
        if versions and signed.rim.version not in versions:
            found.failures.append(
                checks.RIM_VERSION.failure(" or ".join(sorted(versions)), signed.rim.version)
            )
    for device in board.devices:
        _check_firmware_id(device, found)
        _check_measurements(device, found)

    # A device makes its own leaf, so NVIDIA knows only the certificates above it.
    chains = [device.chain[1:] for device in board.devices] + [signed.chain for signed in found.rims]
    links = list(dict.fromkeys(link for chain in chains for link in pairwise(chain)))
    try:
        with certificates.unreadable_as(checks.OCSP_MALFORMED):
            _check_revocation(links, [ocsp.read_answer(der) for der in answers], at, found)
    except Refusal as refused:
        found.failures += refused.failures
    found.failures, found.missing = list(dict.fromkeys(found.failures)), list(dict.fromkeys(found.missing))
    return found


def _check_firmware_id(device: Device[GpuReport | SwitchReport], found: Appraisal) -> None:
    """Switches and the first drivers state none."""
    if (stated := device.report.firmware_id) is None:
        return
    with certificates.unreadable_as(checks.GPU_CHAIN):
        certified = _certified_firmware(device.chain[0])
    if certified != stated:
        found.failures.append(checks.GPU_FIRMWARE_ID.failure(certified or "one in the certificate", stated))


def _certified_firmware(leaf: x509.Certificate) -> bytes | None:
    for extension in leaf.extensions:
        if extension.oid.dotted_string in _FIRMWARE_EXTENSIONS:
            # Both structures have it as their first digest.
            return bytes(extension.value.public_bytes().partition(_SHA384_DIGEST_FOLLOWS)[2][:48]) or None
    return None


def _check_measurements(device: Device[GpuReport | SwitchReport], found: Appraisal) -> None:
    covered = set[int]()
    for rim_id, version in device.rims.items():
        # A manifest does not sign its id, and boards can share a version. Any that NVIDIA signed will do.
        candidates = [signed.rim for signed in found.rims if signed.rim.version == version]
        if not candidates:
            found.missing.append(checks.RIM_MISSING.failure(rim_id, "none"))
            continue
        compared = [(rim, list(mismatches(rim, device.report))) for rim in candidates]
        rim, wrong = min(compared, key=lambda pair: len(pair[1]))
        if wrong:
            observed = f"{device.name} differs at {', '.join(wrong)}"
            found.failures.append(checks.RIM_MEASUREMENTS.failure(f"the values in {rim_id}", observed))
        if shared := covered & rim.measurements.keys():
            found.failures.append(checks.RIM_CONFLICT.failure("each index in one manifest", sorted(shared)))
        covered |= rim.measurements.keys()


def _check_revocation(
    links: list[ocsp.Link], answers: list[ocsp.OcspAnswer], at: int, found: Appraisal
) -> None:
    ends: dict[ocsp.Link, int] = {}
    for answer in answers:
        if not (subjects := list(filter(answer.is_about, links))):
            observed = f"one on serial number {answer.serial_number:x}, from {answer.responder}"
            found.failures.append(checks.OCSP_UNRELATED.failure("an answer on a given chain", observed))
        for link in subjects:
            found.failures += ocsp.answer_failures(answer, link, at)
            found.answers.append((answer, link))
            ends[link] = max(ends.get(link, 0), answer.expires_at)
    for link in links:
        if link not in ends:
            about = certificates.common_name(link[0].subject)
            found.missing.append(checks.OCSP_MISSING.failure(f"an OCSP answer on {about}", "none"))
    found.stale_seconds = max([0, *(at - end for end in ends.values())])
