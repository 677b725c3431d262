"""The firmware that verified evidence shows, in words."""

from collections.abc import Iterator
from typing import NamedTuple

from sealgate.evidence.claims import Claims, TdxClaims

_INTEL_SAYS = {
    "UpToDate": "Intel: up to date",
    "SWHardeningNeeded": "Intel: software must guard against a known flaw",
    "ConfigurationNeeded": "Intel: needs other settings",
    "ConfigurationAndSWHardeningNeeded": "Intel: needs other settings, and guards in software",
    "TDRelaunchAdvised": "Intel: OUTDATED until the server restarts",
    "TDRelaunchAdvisedConfigurationNeeded": "Intel: OUTDATED until the server restarts with other settings",
    "OutOfDate": "Intel: OUTDATED",
    "OutOfDateConfigurationNeeded": "Intel: OUTDATED, and needs other settings",
    "Revoked": "Intel: REVOKED",
    None: "OUTDATED: older than any that Intel lists",
}


class Firmware(NamedTuple):
    part: str
    version: str
    remark: str


def firmware_in(claims: Claims) -> Iterator[Firmware]:
    cpu, gpu = claims.cpu, claims.gpu
    if isinstance(cpu, TdxClaims):
        remark = _INTEL_SAYS.get(cpu.tcb_status, f"Intel: {cpu.tcb_status}")
        advisories = f" ({', '.join(cpu.advisory_ids)})" if cpu.advisory_ids else ""
        levels = ".".join(map(str, cpu.tee_tcb_svn.rstrip(b"\0"))) or "0"
        yield Firmware(
            "Processor: Intel TDX", f"platform {cpu.fmspc.hex()}, levels {levels}", remark + advisories
        )
    else:
        levels = ", ".join(f"{name} {level}" for name, level in cpu.reported_tcb.items())
        yield Firmware(f"Processor: AMD SEV-SNP, {cpu.product}", levels, "AMD gives no verdict on versions")
    if gpu is not None:
        remark = "Matches NVIDIA's reference values" if gpu.verifier else ""
        name = f"GPU: NVIDIA {(gpu.arch or '').title()}".strip()
        for version in sorted(
            {f"driver {each.driver_version}, VBIOS {each.vbios_version}" for each in gpu.devices}
        ):
            yield Firmware(name, version, remark)
        for version in sorted({f"BIOS {each.bios_version}" for each in gpu.switches}):
            yield Firmware("Switch: NVIDIA NVSwitch", version, remark)
