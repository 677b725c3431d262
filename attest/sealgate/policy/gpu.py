"""The `gpu` table of a rule."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from sealgate.documents.model import Document, Seconds
from sealgate.errors import Failure
from sealgate.evidence.claims import GpuClaims
from sealgate.evidence.gpu import GpuMode
from sealgate.evidence.types import BOARD_GPUS, BOARD_SWITCHES, MAX_GPUS, GpuArch
from sealgate.policy import gpu_checks as checks
from sealgate.verify.gpu_checks import GPU_DEVTOOLS

_NVML_PRODUCTION, _NVML_CC_ON = 2, 1
_Ueid = Annotated[str, Field(pattern=r"^[0-9]{1,64}$")]


class GpuRule(Document):
    count: Annotated[int, Field(strict=True, ge=0, le=MAX_GPUS)]
    arch: GpuArch | None = None
    mode: GpuMode | None = None
    hardware_ids: Annotated[tuple[_Ueid, ...], Field(min_length=1)] | None = None
    allow_unencrypted_nvlink: StrictBool = False
    allow_local_verification: StrictBool = False
    allow_stale_ocsp_for: Seconds | None = None

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        if self.allow_stale_ocsp_for and not self.allow_local_verification:
            raise ValueError("`allow_stale_ocsp_for` has no effect without `allow_local_verification = true`")
        return self


def gpu_rule_for(gpu: GpuClaims | None) -> GpuRule:
    """It consents to what the machine needs, for the owner to see. It never allows stale OCSP answers."""
    if gpu is None:
        return GpuRule(count=0)
    return GpuRule(
        count=len(gpu.devices),
        arch=gpu.arch,
        mode=gpu.mode,
        allow_unencrypted_nvlink=_is_protected_pcie(gpu),
        allow_local_verification=gpu.verifier == "local",
    )


def appraise_gpus(rule: GpuRule, gpu: GpuClaims | None) -> list[Failure]:
    failures = list(_state_failures(gpu)) if gpu else []
    devices = gpu.devices if gpu else ()
    if len(devices) != rule.count:
        failures.append(checks.GPU_COUNT.failure(rule.count, len(devices)))
    if gpu is None:
        return failures
    if _is_protected_pcie(gpu) and not rule.allow_unencrypted_nvlink:
        failures.append(checks.GPU_PROTECTED_PCIE.failure("single-gpu or encrypted-nvlink", "protected-pcie"))
    failures += _board_failures(gpu)
    failures += _verifier_failures(rule, gpu)
    if devices and rule.arch not in (None, gpu.arch):
        failures.append(checks.GPU_ARCH.failure(rule.arch, gpu.arch or "unknown"))
    if devices and rule.mode not in (None, gpu.mode):
        failures.append(checks.GPU_MODE.failure(rule.mode, gpu.mode or "unknown"))
    for device in devices:
        if rule.hardware_ids and device.ueid not in rule.hardware_ids:
            failures.append(checks.GPU_HARDWARE_ID.failure("one of `gpu.hardware_ids`", device.ueid))
    return failures


def appraise_gpu_baseline(gpu: GpuClaims) -> list[Failure]:
    """Loose files, which have no state, are judged for what they hold. A bundle must be complete."""
    loose = gpu.state is None
    rule = GpuRule(count=len(gpu.devices), allow_local_verification=loose)
    return [*_state_failures(gpu), *(() if loose else _board_failures(gpu)), *_verifier_failures(rule, gpu)]


def _is_protected_pcie(gpu: GpuClaims) -> bool:
    return gpu.mode == "protected-pcie" or bool(gpu.state and gpu.state.protected_pcie)


def _board_failures(gpu: GpuClaims) -> Iterator[Failure]:
    """NVLink is in the clear, so everything on it must be attested."""
    whole = (len(gpu.devices), len(gpu.switches)) == (BOARD_GPUS, BOARD_SWITCHES)
    if gpu.devices and _is_protected_pcie(gpu) and not whole:
        yield checks.SWITCH_COUNT.failure(
            f"{BOARD_GPUS} GPUs and {BOARD_SWITCHES} switches", f"{len(gpu.devices)} and {len(gpu.switches)}"
        )


def _verifier_failures(rule: GpuRule, gpu: GpuClaims) -> Iterator[Failure]:
    if gpu.verifier == "local" and not rule.allow_local_verification:
        yield checks.GPU_LOCAL_VERIFICATION.failure("an answer from NRAS", "manifests and OCSP answers")
    yield from stale_ocsp(gpu.ocsp_stale_seconds or 0, allowed=rule.allow_stale_ocsp_for or 0)


def stale_ocsp(seconds: int, *, allowed: int) -> Iterator[Failure]:
    if seconds > allowed:
        wanted = f"answers that expired at most {allowed:,} s ago" if allowed else "current answers"
        yield checks.OCSP_STALE.failure(wanted, f"one that expired {seconds:,} s ago")


def _state_failures(gpu: GpuClaims) -> Iterator[Failure]:
    if (state := gpu.state) is None:
        return
    # In Protected PCIe mode, NVML reports the CC feature itself as off.
    if not (state.cc_feature == _NVML_CC_ON or state.protected_pcie) or state.environment != _NVML_PRODUCTION:
        yield checks.GPU_CC_OFF.failure(
            "CC feature 1 (on), environment 2 (production)",
            f"CC feature {state.cc_feature}, environment {state.environment}",
        )
    if state.devtools_mode:
        yield GPU_DEVTOOLS.failure("devtools mode off", "on")
