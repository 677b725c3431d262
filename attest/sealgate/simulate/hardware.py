"""A confidential VM that exists only in software."""

import hashlib

from sealgate.errors import InputError
from sealgate.evidence.types import BOARD_SWITCHES, CpuEvidence, GpuArch, GpuEvidence, GpuState, Tee
from sealgate.simulate import gpu, snp, switch, tdx
from sealgate.simulate.faults import known_fault
from sealgate.simulate.pki import stable_bytes
from sealgate.simulate.simulation import Simulation

MAX_SIMULATED_GPUS = 8
_NVML_MODES = {gpu.SINGLE: 0, gpu.PROTECTED_PCIE: 1, gpu.ENCRYPTED_NVLINK: 2}
_OTHER_MEASUREMENT = stable_bytes("another image", 48)


class SimulatedHardware:
    """One GPU is a Hopper; two or more are Blackwells with encrypted NVLink, or Protected PCIe Hoppers."""

    def __init__(
        self,
        simulation: Simulation,
        *,
        tee: Tee,
        gpus: int,
        fault: str | None = None,
        protected_pcie: bool = False,
    ) -> None:
        if not 0 <= gpus <= MAX_SIMULATED_GPUS:
            raise InputError(f"the simulator has 0 to {MAX_SIMULATED_GPUS} GPUs, not {gpus}")
        if fault is not None and fault.startswith("gpu-") and gpus == 0:
            raise InputError(f"the fault `{fault}` needs at least one GPU")
        self._simulation = simulation
        self._tee = tee
        self._fault = known_fault(fault)
        self._mode = (
            gpu.PROTECTED_PCIE if protected_pcie else gpu.ENCRYPTED_NVLINK if gpus > 1 else gpu.SINGLE
        )
        self._arch: GpuArch = "blackwell" if self._mode == gpu.ENCRYPTED_NVLINK else "hopper"
        self._switches = [
            switch.mint_device(simulation, at) for at in range(BOARD_SWITCHES) if protected_pcie
        ]
        present = gpus - (fault == "gpu-missing")
        self._devices = [gpu.mint_device(simulation, self._arch, index) for index in range(present)]
        self.gpus_ready = False

    def gpu_evidence(self, nonce: bytes) -> GpuEvidence | None:
        if not self._devices:
            return None
        nonce, cc_on = self._signed_value(nonce, 32), self._fault != "gpu-cc-off"
        state = GpuState(
            environment=2,
            cc_feature=int(cc_on and self._mode != gpu.PROTECTED_PCIE),
            devtools_mode=int(self._fault == "gpu-devtools"),
            multi_gpu_mode=_NVML_MODES[self._mode] if cc_on else 0,
        )
        if not cc_on:
            return GpuEvidence(arch=self._arch, state=state, devices=())
        devices = tuple(
            gpu.mint_evidence(each, nonce, arch=self._arch, mode=self._mode) for each in self._devices
        )
        switches = tuple(switch.mint_evidence(each, nonce) for each in self._switches)
        return GpuEvidence(arch=self._arch, state=state, devices=devices, switches=switches or None)

    def cpu_evidence(self, report_data: bytes) -> CpuEvidence:
        report_data = self._signed_value(report_data, 64)
        debug = self._fault == "cpu-debug"
        outdated = self._fault == "tcb-outdated"
        other_image = self._fault == "wrong-measurement"
        if self._tee == "tdx":
            report = tdx.mint_quote(
                tdx.mint_pck(self._simulation, cpu_svn=tdx.OUTDATED_CPU_SVN if outdated else tdx.CPU_SVN),
                report_data,
                attributes=tdx.SEPT_VE_DISABLE | (tdx.DEBUG if debug else 0),
                mrtd=_OTHER_MEASUREMENT if other_image else tdx.MRTD,
            )
        else:
            report = snp.mint_report(
                self._simulation,
                report_data,
                policy=snp.POLICY | (snp.DEBUG if debug else 0),
                measurement=_OTHER_MEASUREMENT if other_image else snp.MEASUREMENT,
                tcb=snp.OUTDATED_TCB if outdated else snp.TCB,
            )
        return CpuEvidence(tee=self._tee, report=report)

    def set_gpus_ready(self) -> None:
        self.gpus_ready = True

    def _signed_value(self, asked: bytes, size: int) -> bytes:
        if len(asked) != size:
            raise ValueError(f"the hardware signs exactly {size} bytes, not {len(asked)}")
        return hashlib.shake_256(asked).digest(size) if self._fault == "replay" else asked
