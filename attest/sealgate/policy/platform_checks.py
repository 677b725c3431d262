"""Ways in which genuine hardware can be unwelcome. `gpu.devtools` is in `verify`, as NRAS can report it."""

from sealgate.errors import Check, Kind

_APPROVE = "If this is the machine that you meant, approve it or correct the rule."
_UPDATE = "Ask the host's operator to update its firmware, then stop and start the VM."


def _check(id: str, message: str, next_step: str) -> Check:
    return Check(id, Kind.NOT_ALLOWED, message, next_step)


CPU_TEE = _check("cpu.tee", "The rule is for another kind of CPU", _APPROVE)
CPU_DEBUG = _check(
    "cpu.debug",
    "The VM is in debug mode, which lets the host read its memory",
    "Start the VM without debugging. No rule can allow it.",
)
CPU_TCB_OUTDATED = _check("cpu.tcb-outdated", "The CPU's firmware is out of date", _UPDATE)
CPU_MEASUREMENT = _check("cpu.measurement", "The VM did not start the expected image", _APPROVE)
CPU_HARDWARE_ID = _check("cpu.hardware-id", "This CPU is not among the rule's hardware ids", _APPROVE)

TDX_TCB_LEVEL = _check("tdx.tcb-level", "The firmware is older than every level that Intel lists", _UPDATE)
TDX_EVALUATION_NUMBER = _check(
    "tdx.evaluation-data-number",
    "Intel's collateral is from an older evaluation than the rule requires",
    "Fetch current collateral. If it comes from a caching service, refresh that.",
)
TDX_ATTRIBUTES = _check(
    "tdx.attributes",
    "The TD has attributes that weaken its isolation from the host",
    "Start it with SEPT_VE_DISABLE, and without migration or profiling. No rule can allow these.",
)
TDX_SERVICE_TD = _check(
    "tdx.service-td",
    "A service TD is bound to the VM, and can move it to another machine",
    "Start the VM without a migration TD. No rule can allow one.",
)
SNP_MIGRATION_AGENT = _check(
    "snp.migration-agent",
    "The VM admits a migration agent, which can export its memory",
    "Start the VM with bit 18 of its guest policy clear. No rule can allow it.",
)
SNP_VMPL = _check(
    "snp.vmpl",
    "The report was asked for at another privilege level",
    "If the guest is meant to run at that level, as under an SVSM, set `snp.vmpl` in the rule.",
)

GPU_CC_OFF = _check(
    "gpu.cc-off",
    "Confidential computing is off on the GPUs",
    "Ask the host's operator to set the CC mode to `on`, then stop and start the VM.",
)
GPU_COUNT = _check(
    "gpu.count",
    "The number of attested GPUs is not the rule's",
    "Give the server all of its GPUs, or correct `gpu.count` in the rule.",
)
GPU_ARCH = _check("gpu.arch", "The GPUs have another architecture than the rule's", _APPROVE)
GPU_MODE = _check("gpu.mode", "The GPUs are in another multi-GPU mode than the rule's", _APPROVE)
GPU_HARDWARE_ID = _check("gpu.hardware-id", "A GPU is not among the rule's hardware ids", _APPROVE)
GPU_PROTECTED_PCIE = _check(
    "gpu.protected-pcie",
    "Protected PCIe needs evidence from the NVSwitches, which this version of Sealgate does not collect",
    "Use one Hopper GPU in CC mode, or Blackwell GPUs with encrypted NVLink.",
)
