"""The hardware half of a rule: which CPU, image and GPUs it allows."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from sealgate.documents.model import Document, Hex, Hex32, Hex48, of_length
from sealgate.documents.parsing import describe
from sealgate.errors import Failure, InputError
from sealgate.evidence.claims import Claims, CpuClaims, GpuClaims, SnpClaims, TcbStatus, TdxClaims
from sealgate.evidence.snp import SnpProduct
from sealgate.policy import platform_checks as checks
from sealgate.policy.gpu import GpuRule, appraise_gpu_baseline, appraise_gpus, gpu_rule_for

Workload = Literal["init-data", "measured-image", "trust-guest-root"]

# The levels that fixed AMD-SB-3019, under which a host could load its own microcode.
_BASELINE_SNP_LEVEL: dict[SnpProduct | None, int] = {"Milan": 24, "Genoa": 23, "Turin": 0, None: 24}
_CURRENT_STATUSES = (
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
)
_TDX_PINS = ("mr_td", "rtmr0", "rtmr1", "rtmr2", "rtmr3", "mr_config_id")
_SNP_PINS = ("measurement", "host_data")


def _not_revoked(status: TcbStatus) -> TcbStatus:
    if status == "Revoked":
        raise ValueError("no rule can allow Revoked")
    return status


def _not_hidden(chip_id: bytes) -> bytes:
    if not any(chip_id):
        raise ValueError("is all zeros, which every host that hides its chip id reports")
    return chip_id


_NOT_EMPTY = Field(min_length=1)
_Level = Annotated[int, Field(strict=True, ge=0, le=255)]
_Status = Annotated[TcbStatus, AfterValidator(_not_revoked)]
_Ppid = Annotated[Hex, of_length(16)]
_ChipId = Annotated[Hex, of_length(64), AfterValidator(_not_hidden)]


class TdxRule(Document):
    mr_td: Hex48
    rtmr0: Hex48 | None = None
    rtmr1: Hex48 | None = None
    rtmr2: Hex48 | None = None
    rtmr3: Hex48 | None = None
    mr_config_id: Hex48 | None = None
    tcb_statuses: Annotated[tuple[_Status, ...], _NOT_EMPTY] = ("UpToDate",)
    min_tcb_evaluation_data_number: Annotated[int, Field(strict=True, ge=0)] = 0
    hardware_ids: Annotated[tuple[_Ppid, ...], _NOT_EMPTY] | None = None


class SnpFloors(Document):
    bootloader: _Level | None = None
    tee: _Level | None = None
    snp: _Level | None = None  # by default, the baseline's
    microcode: _Level | None = None
    fmc: _Level | None = None


class SnpRule(Document):
    measurement: Hex48
    host_data: Hex32 | None = None
    vmpl: Annotated[int, Field(strict=True, ge=0, le=3)] = 0
    product: SnpProduct | None = None  # each product counts its levels apart
    min_tcb: SnpFloors = SnpFloors()
    hardware_ids: Annotated[tuple[_ChipId, ...], _NOT_EMPTY] | None = None


class PlatformRule(Document):
    workload: Workload
    tdx: TdxRule | None = None
    snp: SnpRule | None = None
    gpu: GpuRule

    @model_validator(mode="after")
    def _pins_its_workload(self) -> Self:
        if (self.tdx is None) == (self.snp is None):
            raise ValueError("needs exactly one of the tables `tdx` and `snp`")
        if self.workload == "trust-guest-root":
            return self
        if self.tdx and not (self.tdx.rtmr1 and self.tdx.rtmr2 and any(self.tdx.rtmr1 + self.tdx.rtmr2)):
            raise ValueError(
                f'workload "{self.workload}" needs `tdx.rtmr1` and `tdx.rtmr2`, not both zero: '
                "without them only the firmware is pinned, and it boots any system"
            )
        init_data = self.tdx.mr_config_id if self.tdx else self.snp and self.snp.host_data
        if self.workload == "init-data" and not any(init_data or b""):
            key = "tdx.mr_config_id" if self.tdx else "snp.host_data"
            raise ValueError(f'workload "init-data" needs the digest of the init data in `{key}`, not zeros')
        return self


def appraise_platform(rule: PlatformRule, claims: Claims, *, at: int) -> list[Failure]:
    """Every way in which a machine differs from a rule. No hardware rule depends on `at` so far."""
    return [*appraise_cpu(rule, claims.cpu), *appraise_gpus(rule.gpu, claims.gpu)]


def appraise_baseline(cpu: CpuClaims | None, gpu: GpuClaims | None) -> list[Failure]:
    """What is wrong whatever the image. For inspection only: a key always needs a rule."""
    failures: list[Failure] = []
    if isinstance(cpu, TdxClaims):
        failures += _tdx_failures(TdxRule(mr_td=cpu.mr_td), cpu)
    elif isinstance(cpu, SnpClaims):
        failures += _snp_failures(SnpRule(measurement=cpu.measurement), cpu)
    return failures + (appraise_gpu_baseline(gpu) if gpu else [])


def appraise_cpu(rule: PlatformRule, cpu: CpuClaims) -> list[Failure]:
    if isinstance(cpu, TdxClaims) and rule.tdx:
        return list(_tdx_failures(rule.tdx, cpu))
    if isinstance(cpu, SnpClaims) and rule.snp:
        return list(_snp_failures(rule.snp, cpu))
    return [checks.CPU_TEE.failure("tdx" if rule.tdx else "snp", cpu.tee), *appraise_baseline(cpu, None)]


def rule_for(claims: Claims, workload: Workload) -> PlatformRule:
    """The tightest rule for this machine, its reboots and its replicas. An unfit machine still fails it."""
    cpu, gpus = claims.cpu, gpu_rule_for(claims.gpu)
    try:
        if isinstance(cpu, TdxClaims):
            return PlatformRule(workload=workload, tdx=_tdx_rule_for(cpu, workload), gpu=gpus)
        return PlatformRule(workload=workload, snp=_snp_rule_for(cpu), gpu=gpus)
    except ValidationError as error:
        raise InputError(
            f"no rule fits this machine: {describe(PlatformRule, error)}",
            next_step='Boot an image that measures its workload, or accept "trust-guest-root".',
        ) from None


def _tdx_rule_for(cpu: TdxClaims, workload: Workload) -> TdxRule:
    pins = {name: getattr(cpu, name) for name in _TDX_PINS}
    if workload == "trust-guest-root":
        del pins["rtmr3"]  # root extends it at will, so there it proves nothing and can change
    statuses: list[TcbStatus] = ["UpToDate"]
    if cpu.tcb_status in _CURRENT_STATUSES[1:]:
        statuses.append(cpu.tcb_status)
    return TdxRule(
        **pins,
        tcb_statuses=tuple(statuses),
        min_tcb_evaluation_data_number=_oldest_evaluation(cpu),
    )


def _snp_rule_for(cpu: SnpClaims) -> SnpRule:
    floors = {name: min(levels[name] for levels in _judged_tcbs(cpu).values()) for name in cpu.reported_tcb}
    floors["snp"] = max(floors["snp"], _BASELINE_SNP_LEVEL[cpu.product])
    return SnpRule(
        measurement=cpu.measurement,
        host_data=cpu.host_data,
        vmpl=cpu.vmpl,
        product=cpu.product,
        min_tcb=SnpFloors(**floors),
    )


def _tdx_failures(rule: TdxRule, cpu: TdxClaims) -> Iterator[Failure]:
    yield from _common_failures(rule, cpu, _TDX_PINS)
    if cpu.tcb_status is None:
        yield checks.TDX_TCB_LEVEL.failure("a level in Intel's TCB info", "; ".join(cpu.tcb_shortfall))
    elif cpu.tcb_status not in rule.tcb_statuses:
        advisories = f" ({', '.join(cpu.advisory_ids)})" if cpu.advisory_ids else ""
        yield checks.CPU_TCB_OUTDATED.failure(" or ".join(rule.tcb_statuses), cpu.tcb_status + advisories)
    if (evaluation := _oldest_evaluation(cpu)) < rule.min_tcb_evaluation_data_number:
        yield checks.TDX_EVALUATION_NUMBER.failure(
            f"at least {rule.min_tcb_evaluation_data_number}", evaluation
        )
    if cpu.unsafe_attributes:
        yield checks.TDX_ATTRIBUTES.failure("none of these", ", ".join(cpu.unsafe_attributes))
    if cpu.service_td:
        yield checks.TDX_SERVICE_TD.failure("MRSERVICETD zero", "not zero")


def _oldest_evaluation(cpu: TdxClaims) -> int:
    return min(cpu.tcb_evaluation_data_number or 0, cpu.qe_evaluation_data_number or 0)


def _snp_failures(rule: SnpRule, cpu: SnpClaims) -> Iterator[Failure]:
    yield from _common_failures(rule, cpu, _SNP_PINS)
    if rule.product not in (None, cpu.product):
        yield checks.CPU_TEE.failure(rule.product, cpu.product)
    floors = {"snp": _BASELINE_SNP_LEVEL[cpu.product], **rule.min_tcb.model_dump(exclude_none=True)}
    too_low = [
        f"{which} {name} {levels.get(name, 'absent')}"
        for which, levels in _judged_tcbs(cpu).items()
        for name, floor in floors.items()
        if levels.get(name, 0) < floor
    ]
    if too_low:
        wanted = ", ".join(f"{name} {floor}" for name, floor in floors.items())
        yield checks.CPU_TCB_OUTDATED.failure(f"at least {wanted}", ", ".join(too_low))
    if cpu.migration_agent:
        yield checks.SNP_MIGRATION_AGENT.failure("no migration agent", f"guest policy {cpu.guest_policy:#x}")
    if cpu.vmpl != rule.vmpl:
        yield checks.SNP_VMPL.failure(f"VMPL {rule.vmpl}", f"VMPL {cpu.vmpl}")


def _judged_tcbs(cpu: SnpClaims) -> dict[str, dict[str, int]]:
    """A host can roll firmware back to the committed level, and the guest has run since the launch level."""
    return {"reported": cpu.reported_tcb, "committed": cpu.committed_tcb, "launch": cpu.launch_tcb}


def _common_failures(rule: TdxRule | SnpRule, cpu: CpuClaims, pins: tuple[str, ...]) -> Iterator[Failure]:
    if cpu.debug:
        yield checks.CPU_DEBUG.failure("debug off", "debug on")
    for name in pins:
        wanted, found = getattr(rule, name), getattr(cpu, name)
        if wanted not in (None, found):
            yield checks.CPU_MEASUREMENT.failure(f"{name} {wanted.hex()}", f"{name} {found.hex()}")
    if rule.hardware_ids and cpu.hardware_id not in rule.hardware_ids:
        yield checks.CPU_HARDWARE_ID.failure(f"one of `{cpu.tee}.hardware_ids`", cpu.hardware_id)
