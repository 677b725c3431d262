"""A confidential VM that exists only in software."""

import hashlib

from sealgate.errors import InputError
from sealgate.evidence.types import CpuEvidence, GpuArch, GpuEvidence, GpuState, Tee
from sealgate.simulate import gpu, snp, tdx
from sealgate.simulate.faults import known_fault
from sealgate.simulate.pki import stable_bytes
from sealgate.simulate.simulation import Simulation

MAX_SIMULATED_GPUS = 8
_OTHER_MEASUREMENT = stable_bytes("another image", 48)


class SimulatedHardware:
    """One GPU is a Hopper; two or more are Blackwells with encrypted NVLink."""

    def __init__(self, simulation: Simulation, *, tee: Tee, gpus: int, fault: str | None = None) -> None:
        if not 0 <= gpus <= MAX_SIMULATED_GPUS:
            raise InputError(f"the simulator has 0 to {MAX_SIMULATED_GPUS} GPUs, not {gpus}")
        if fault is not None and fault.startswith("gpu-") and gpus == 0:
            raise InputError(f"the fault `{fault}` needs at least one GPU")
        self._simulation = simulation
        self._tee = tee
        self._fault = known_fault(fault)
        self._linked = gpus > 1
        self._arch: GpuArch = "blackwell" if self._linked else "hopper"
        present = gpus - (fault == "gpu-missing")
        self._devices = [gpu.mint_device(simulation, self._arch, index) for index in range(present)]
        self.gpus_ready = False

    def gpu_evidence(self, nonce: bytes) -> GpuEvidence | None:
        if not self._devices:
            return None
        cc_on = self._fault != "gpu-cc-off"
        state = GpuState(
            environment=2,
            cc_feature=int(cc_on),
            devtools_mode=int(self._fault == "gpu-devtools"),
            multi_gpu_mode=2 if cc_on and self._linked else 0,
        )
        mode = gpu.ENCRYPTED_NVLINK if self._linked else gpu.SINGLE
        devices = tuple(
            gpu.mint_evidence(device, self._signed_value(nonce, 32), arch=self._arch, mode=mode)
            for device in (self._devices if cc_on else ())
        )
        return GpuEvidence(arch=self._arch, state=state, devices=devices)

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
