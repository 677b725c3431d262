"""Ways in which a genuine CPU can be unwelcome."""

from sealgate.errors import Check, Kind

APPROVE = "If this is the machine that you meant, approve it or correct the rule."
_UPDATE = "Ask the host's operator to update its firmware, then stop and start the VM."


def not_allowed(id: str, message: str, next_step: str) -> Check:
    return Check(id, Kind.NOT_ALLOWED, message, next_step)


CPU_TEE = not_allowed("cpu.tee", "The rule is for another kind of CPU", APPROVE)
CPU_DEBUG = not_allowed(
    "cpu.debug",
    "The VM is in debug mode, which lets the host read its memory",
    "Start the VM without debugging. No rule can allow it.",
)
CPU_TCB_OUTDATED = not_allowed("cpu.tcb-outdated", "The CPU's firmware is out of date", _UPDATE)
CPU_MEASUREMENT = not_allowed("cpu.measurement", "The VM did not start the expected image", APPROVE)
CPU_HARDWARE_ID = not_allowed("cpu.hardware-id", "This CPU is not among the rule's hardware ids", APPROVE)

TDX_TCB_LEVEL = not_allowed(
    "tdx.tcb-level", "The firmware is older than every level that Intel lists", _UPDATE
)
TDX_EVALUATION_NUMBER = not_allowed(
    "tdx.evaluation-data-number",
    "Intel's collateral is from an older evaluation than the rule requires",
    "Fetch current collateral. If it comes from a caching service, refresh that.",
)
TDX_ATTRIBUTES = not_allowed(
    "tdx.attributes",
    "The TD has attributes that weaken its isolation from the host",
    "Start it with SEPT_VE_DISABLE, and without migration or profiling. No rule can allow these.",
)
TDX_SERVICE_TD = not_allowed(
    "tdx.service-td",
    "A service TD is bound to the VM, and can move it to another machine",
    "Start the VM without a migration TD. No rule can allow one.",
)
SNP_MIGRATION_AGENT = not_allowed(
    "snp.migration-agent",
    "The VM admits a migration agent, which can export its memory",
    "Start the VM with bit 18 of its guest policy clear. No rule can allow it.",
)
SNP_VMPL = not_allowed(
    "snp.vmpl",
    "The report was asked for at another privilege level",
    "If the guest is meant to run at that level, as under an SVSM, set `snp.vmpl` in the rule.",
)
