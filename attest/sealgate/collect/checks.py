"""The ways in which collecting evidence can fail."""

from sealgate.errors import Check, Kind


def _check(id: str, message: str, next_step: str) -> Check:
    return Check(id, Kind.COULD_NOT_CHECK, message, next_step)


TSM_UNAVAILABLE = _check(
    "tsm.unavailable",
    "This machine offers no CPU attestation through configfs-tsm",
    "Run in a TDX or SEV-SNP guest with Linux 6.7 or later, and `modprobe tdx_guest` or `modprobe sev-guest` "
    "(Ubuntu has them in linux-modules-extra). A container needs /sys/kernel/config/tsm mounted into it, "
    "or on Azure the device /dev/tpmrm0.",
)
TSM_PERMISSION = _check(
    "tsm.permission",
    "This process may not ask the CPU for a report",
    "Run as root. In a container, mount /sys/kernel/config/tsm read-write at a path outside /sys, such as "
    "/run/tsm, since Docker's AppArmor profile denies writes below /sys/kernel.",
)
TSM_PROVIDER = _check(
    "tsm.provider",
    "This kind of confidential VM is not supported",
    "Use an Intel TDX or AMD SEV-SNP guest.",
)
TSM_QUOTE_SERVICE = _check(
    "tsm.quote-service",
    "The host made no TDX quote",
    "Ask the host's operator to check that the quote generation service (qgsd) is current, running, "
    "connected to this VM and able to reach its PCCS.",
)
TSM_BUSY = _check(
    "tsm.busy",
    "The host is busy with an earlier request for a report",
    "Try again in a few seconds.",
)
TSM_DISABLED = _check(
    "tsm.disabled",
    "The guest driver has shut its channel to the AMD security processor",
    "Reboot the VM. The driver does this after a failed exchange with the host; `dmesg` has the cause.",
)
TSM_FAILED = _check(
    "tsm.failed",
    "The guest driver gave no usable report",
    "Look in `dmesg` for messages from tdx_guest or sev-guest.",
)
TSM_INTERFERENCE = _check(
    "tsm.interference",
    "The report does not answer this request",
    "Make sure that no other process in this VM uses configfs-tsm: it could obtain evidence in our name.",
)
NVML_FAILED = _check(
    "nvml.failed",
    "The NVIDIA driver gave no usable answer",
    "Check that `nvidia-smi conf-compute -q` works here, as root, with persistence mode on and a driver "
    "that supports confidential computing.",
)
NVML_UNSUPPORTED = _check(
    "nvml.unsupported",
    "These GPUs cannot be attested together",
    "Give the VM only Hopper GPUs or only Blackwell GPUs.",
)
NVML_READY_STATE = _check(
    "nvml.ready-state",
    "The GPUs could not be set ready for work",
    "Run `nvidia-smi conf-compute -srs 1` as root on the VM, since the driver asks for CAP_SYS_ADMIN. Under "
    "Kata, keep the kernel parameter nvrc.smi.srs=1. A state that was once cleared needs a reboot.",
)
SDK_MISSING = _check(
    "sdk.missing",
    "NVIDIA's attestation SDK, which collects the NVSwitches' evidence, is not installed",
    "Run `sealgate evidence install-sdk` as root, or when building the image.",
)
SDK_FAILED = _check(
    "sdk.failed",
    "NVIDIA's attestation SDK gave no usable evidence",
    "For switches, pass them to the VM and install the libnvidia-nscq of exactly the driver's version. "
    'For GPUs, try `gpu_collector = "nvml"`, which names the driver\'s error.',
)
VTPM_UNAVAILABLE = _check(
    "vtpm.unavailable",
    "This machine offers no CPU attestation through Azure's vTPM",
    "On Azure, use a confidential VM size, run as root, and give a container /dev/tpmrm0. "
    "Elsewhere, use a TDX or SEV-SNP guest that offers configfs-tsm.",
)
VTPM_FAILED = _check(
    "vtpm.failed",
    "Azure's vTPM gave no usable answer",
    "Look up the response code with `tpm2_rc_decode`. The TPM's owner password must be empty.",
)
VTPM_STALE = _check(
    "vtpm.stale",
    "Azure's vTPM does not answer this request",
    "Try again. If it lasts, make sure that no other process in this VM writes to the TPM.",
)
AZURE_METADATA = _check(
    "azure.metadata",
    "Azure's metadata service made no TDX quote",
    "Let this VM or container reach the metadata service directly, without a proxy, and try again.",
)
