"""The machine that Sealgate runs on."""

from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from sealgate.collect import checks, nvml, sdk, tsm
from sealgate.evidence.types import MAX_SWITCHES, CpuEvidence, GpuEvidence

GpuCollector = Literal["nvml", "sdk"]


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
        tsm_dir: Path = Path("/sys/kernel/config/tsm/report"),
        *,
        gpu_collector: GpuCollector = "nvml",
        sdk_python: Path = sdk.IMAGE_PYTHON,
    ) -> None:
        self._tsm_dir = tsm_dir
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
        return tsm.cpu_evidence(self._tsm_dir, report_data)

    def set_gpus_ready(self) -> None:
        nvml.set_gpus_ready()
