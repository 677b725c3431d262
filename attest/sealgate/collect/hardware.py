"""The machine that Sealgate runs on."""

from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from sealgate.collect import azure, checks, nvml, sdk, tsm
from sealgate.collect.boot_log import boot_log
from sealgate.errors import CouldNotCheck
from sealgate.evidence.types import MAX_SWITCHES, CpuEvidence, GpuEvidence

GpuCollector = Literal["nvml", "sdk"]

TSM_DIR = Path("/sys/kernel/config/tsm/report")
EVENT_LOG = Path("/sys/firmware/acpi/tables/data/CCEL")
TPM_DEVICE = Path("/dev/tpmrm0")
METADATA_URL = "http://169.254.169.254"
_REPORT_DATA_BYTES = 64
_NO_TSM = (checks.TSM_UNAVAILABLE.id, checks.TSM_PERMISSION.id)  # a container's /sys is read-only


class Hardware(Protocol):
    """Calls block, are thread-safe, and raise CouldNotCheck when the hardware gives no answer."""

    def gpu_evidence(self, nonce: bytes) -> GpuEvidence | None:
        """Each GPU's and switch's report over the 32-byte `nonce`; None without an NVIDIA driver or GPU."""

    def cpu_evidence(self, report_data: bytes) -> CpuEvidence:
        """The CPU's report over the 64 bytes of `report_data`."""

    def set_gpus_ready(self) -> None:
        """Let attested GPUs accept work. Harmless to repeat, and without GPUs."""


class LocalHardware:
    def __init__(
        self,
        tsm_dir: Path = TSM_DIR,
        *,
        event_log: Path = EVENT_LOG,
        tpm_device: Path = TPM_DEVICE,
        metadata_url: str = METADATA_URL,
        gpu_collector: GpuCollector = "nvml",
        sdk_python: Path = sdk.IMAGE_PYTHON,
    ) -> None:
        self._tsm_dir = tsm_dir
        self._event_log = event_log
        self._tpm_device = tpm_device
        self._metadata_url = metadata_url
        self._gpu_collector = gpu_collector
        self._sdk_python = sdk_python

    def gpu_evidence(self, nonce: bytes) -> GpuEvidence | None:
        from_sdk = partial(sdk.collect, self._sdk_python, "gpus", nonce)
        evidence = nvml.gpu_evidence(nonce, from_sdk if self._gpu_collector == "sdk" else None)
        if evidence is None or not evidence.state.protected_pcie:
            return evidence
        if len(switches := sdk.collect(self._sdk_python, "switches", nonce)) > MAX_SWITCHES:
            raise checks.SDK_FAILED.error(f"at most {MAX_SWITCHES} switches", len(switches))
        return evidence.model_copy(update={"switches": switches})

    def cpu_evidence(self, report_data: bytes) -> CpuEvidence:
        if len(report_data) != _REPORT_DATA_BYTES:
            raise ValueError(f"report data has {_REPORT_DATA_BYTES} bytes, not {len(report_data)}")
        try:
            evidence = tsm.cpu_evidence(self._tsm_dir, report_data)
        except CouldNotCheck as no_report:
            if no_report.failures[0].id not in _NO_TSM or not self._may_be_on_azure():
                raise
            try:
                return azure.cpu_evidence(self._tpm_device, self._metadata_url, report_data)
            except CouldNotCheck as no_vtpm:
                if no_vtpm.failures[0].id != checks.VTPM_UNAVAILABLE.id:
                    raise
                # Other clouds' VMs have a TPM too, so either advice may be the right one.
                raise CouldNotCheck([*no_report.failures, *no_vtpm.failures]) from None
        if evidence.tee != "tdx":
            return evidence
        return evidence.model_copy(update={"event_log": boot_log(self._event_log, evidence.report)})

    def _may_be_on_azure(self) -> bool:
        """Whoever names a folder for configfs-tsm, and no TPM, means configfs-tsm."""
        return self._tpm_device != TPM_DEVICE or (self._tsm_dir == TSM_DIR and TPM_DEVICE.exists())

    def set_gpus_ready(self) -> None:
        nvml.set_gpus_ready()
