"""On a confidential machine, a baseline would hide the overhead and serve with no attestation."""

from pathlib import Path

from sealgate.collect import azure, checks, nvml, tsm
from sealgate.collect.hardware import TPM_DEVICE
from sealgate.errors import Refusal, SealgateError

ROOT = Path("/")

_GUEST_FILES = ("dev/tdx_guest", "dev/sev-guest", "sys/devices/system/cpu/sev")
_NO_PROVIDER = (checks.TSM_UNAVAILABLE.id, checks.TSM_PERMISSION.id, checks.TSM_PROVIDER.id)
_NEXT_STEP = "Boot the same image as an ordinary VM, with CC off on its GPUs."


def require_cc_off(tsm_dir: Path, tpm_device: Path = TPM_DEVICE) -> None:
    if sign := _sign_of_tee(tsm_dir, tpm_device):
        raise SealgateError(f"a baseline must not run inside a TEE, and {sign}", next_step=_NEXT_STEP)
    # A driver that gives no answer is an error too. Only GPUs in CC mode give reports.
    gpus = nvml.gpu_evidence(bytes(32))
    if gpus is not None and gpus.devices:
        raise SealgateError("a baseline must not run on GPUs in CC mode", next_step=_NEXT_STEP)


def _sign_of_tee(tsm_dir: Path, tpm_device: Path) -> str | None:
    """Several, since a container may be given neither the devices nor configfs."""
    for name in _GUEST_FILES:
        if (ROOT / name).exists():
            return f"this machine has /{name}"
    flags = set((ROOT / "proc/cpuinfo").read_text(errors="replace").split())
    if "tdx_guest" in flags:
        return "the CPU is that of a TDX guest"
    if {"sev_snp", "hypervisor"} <= flags:  # a host that offers SEV-SNP has the first flag too
        return "the CPU is that of an SEV-SNP guest"
    if azure.has_paravisor(tpm_device):
        return "its TPM holds the report of Azure's paravisor"
    try:
        tsm.cpu_evidence(tsm_dir, bytes(64))
    except Refusal as error:
        if error.failures[0].id in _NO_PROVIDER:
            return None
    return f"{tsm_dir} makes attestation reports"
