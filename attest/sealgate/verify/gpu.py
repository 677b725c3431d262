"""NVIDIA GPUs: each signed report, checked here, and NRAS's answer about the same devices."""

from collections.abc import Sequence

from sealgate.errors import Failure, Refusal, raise_if_any, refusal
from sealgate.evidence.claims import GpuClaims, GpuDevice
from sealgate.evidence.gpu import GpuMode, parse_report
from sealgate.evidence.roots import VENDOR_ROOTS, Roots
from sealgate.evidence.types import DeviceEvidence, GpuArch, GpuEvidence, NrasAnswer
from sealgate.verify import certificates, checks
from sealgate.verify.nras import verify_nras

_NVML_MODES: dict[int, GpuMode] = {0: "single-gpu", 1: "protected-pcie", 2: "encrypted-nvlink"}


def verify_gpus(
    evidence: GpuEvidence, answer: NrasAnswer | None, *, roots: Roots, at: int, nonce: bytes
) -> GpuClaims:
    """The caller must first have checked that the CPU's report covers `evidence`: its state is unsigned."""
    state = evidence.state
    if not evidence.devices:
        return GpuClaims(simulated=False, arch=evidence.arch, state=state, devices=())
    if state.devtools_mode:
        # NRAS is expected to reject such firmware. No rule allows it, and the policy names the real cause.
        claims = _verify_reports(evidence.devices, roots, at, nonce).model_copy(
            update={"arch": evidence.arch}
        )
    else:
        claims = verify_devices(evidence.devices, evidence.arch, answer, roots=roots, at=at, nonce=nonce)
    mode = _NVML_MODES.get(state.multi_gpu_mode)
    if mode is None or claims.mode not in (None, mode):
        raise checks.GPU_SIGNED_MODE.error(claims.mode or "a known mode", mode or state.multi_gpu_mode)
    return claims.model_copy(update={"state": state, "mode": mode})


def verify_devices(
    devices: Sequence[DeviceEvidence],
    arch: GpuArch | None,
    answer: NrasAnswer | None,
    *,
    roots: Roots,
    at: int,
    nonce: bytes,
) -> GpuClaims:
    verified, failures = [], list[Failure]()
    try:
        verified.append(_verify_reports(devices, roots, at, nonce))
    except Refusal as refused:
        failures += refused.failures
    try:
        if answer is None:
            raise checks.NRAS_MISSING.error(f"an answer for {len(devices)} GPUs", "none")
        verified.append(verify_nras(answer, roots=roots, at=at, nonce=nonce))
    except Refusal as refused:
        failures += refused.failures
    if failures:
        raise refusal(dict.fromkeys(failures))

    signed, endorsed = verified
    if endorsed.arch != arch:
        raise checks.NRAS_DEVICES.error(f"{arch} GPUs", endorsed.arch or "another architecture")
    if signed.devices != endorsed.devices:
        raise checks.NRAS_DEVICES.error(_listed(signed), _listed(endorsed))
    return signed.model_copy(
        update={"arch": endorsed.arch, "simulated": signed.simulated or endorsed.simulated}
    )


def unverified_claims(devices: Sequence[DeviceEvidence]) -> GpuClaims:
    """What the reports say of themselves, to show beside a refusal."""
    found, modes = [], set()
    for device in devices:
        report = parse_report(device.report)
        with certificates.unreadable_as(checks.GPU_CHAIN):
            ueid = str(certificates.load_chain(device.certificates)[0].serial_number)
        found.append(
            GpuDevice(ueid=ueid, driver_version=report.driver_version, vbios_version=report.vbios_version)
        )
        modes.add(report.mode)
    if len(modes) > 1:
        raise checks.GPU_SIGNED_MODE.error("one mode", sorted(map(str, modes)))
    return GpuClaims(simulated=False, mode=modes.pop() if modes else None, devices=tuple(found))


def _verify_reports(devices: Sequence[DeviceEvidence], roots: Roots, at: int, nonce: bytes) -> GpuClaims:
    simulated, failures = False, list[Failure]()
    for index, device in enumerate(devices):
        report = parse_report(device.report)
        with certificates.unreadable_as(checks.GPU_CHAIN):
            chain = certificates.load_chain(device.certificates)
            certificates.require_root(chain[-1], roots.nvidia_device, checks.GPU_ROOT)
            simulated |= certificates.fingerprint(chain[-1]) not in VENDOR_ROOTS.nvidia_device
            failures += certificates.broken_links(chain, checks.GPU_CHAIN)
            failures += certificates.stale_certificates(chain, at, checks.GPU_CHAIN)
            r, s = int.from_bytes(report.signature[:48]), int.from_bytes(report.signature[48:])
            if not certificates.p384_signature_holds(chain[0], report.signed, r, s):
                failures.append(checks.GPU_SIGNATURE.failure(f"GPU-{index}'s signature", "one that is not"))
        if report.nonce != nonce:
            failures.append(checks.GPU_NONCE.failure(nonce, report.nonce))
    raise_if_any(dict.fromkeys(failures))

    claims = unverified_claims(devices)
    if (distinct := len({device.ueid for device in claims.devices})) != len(devices):
        raise checks.GPU_DUPLICATE.error(f"{len(devices)} different GPUs", distinct)
    return claims.model_copy(update={"simulated": simulated})


def _listed(claims: GpuClaims) -> str:
    return "; ".join(f"{gpu.ueid} ({gpu.driver_version}, {gpu.vbios_version})" for gpu in claims.devices)
