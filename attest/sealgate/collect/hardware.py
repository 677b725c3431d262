"""The machine that Sealgate runs on."""

from pathlib import Path
from typing import Protocol

from sealgate.collect import nvml, tsm
from sealgate.evidence.types import CpuEvidence, GpuEvidence


class Hardware(Protocol):
    """Calls block, are thread-safe, and raise CouldNotCheck when the hardware gives no answer."""

    def gpu_evidence(self, nonce: bytes) -> GpuEvidence | None:
        """Each GPU's report over the 32-byte `nonce`; None without an NVIDIA driver or GPU."""

    def cpu_evidence(self, report_data: bytes) -> CpuEvidence:
        """The CPU's report over the 64 bytes of `report_data`."""

    def set_gpus_ready(self) -> None:
        """Let attested GPUs accept work. Harmless to repeat, and without GPUs."""


class LocalHardware:
    def __init__(self, tsm_dir: Path = Path("/sys/kernel/config/tsm/report")) -> None:
        self._tsm_dir = tsm_dir

    def gpu_evidence(self, nonce: bytes) -> GpuEvidence | None:
        return nvml.gpu_evidence(nonce)

    def cpu_evidence(self, report_data: bytes) -> CpuEvidence:
        return tsm.cpu_evidence(self._tsm_dir, report_data)

    def set_gpus_ready(self) -> None:
        nvml.set_gpus_ready()
