"""The CPU and the GPUs. Their reports are read but not verified: that takes the vendors."""

from collections.abc import Iterator
from hashlib import sha512

from sealgate.errors import SealgateError
from sealgate.evidence.claims import GpuClaims
from sealgate.evidence.types import Endorsements
from sealgate.policy import checks, platform_checks
from sealgate.policy.platform import appraise_baseline
from sealgate.protocol import binding
from sealgate.verify.cpu import unverified_claims
from sealgate_server.doctor.findings import Finding, Subject, failed, ok, warning

# Under a label of their own, so that these reports are of no use to anyone.
REPORT_DATA = sha512(binding.labelled("doctor")).digest()
GPU_NONCE = binding.digest_of("doctor")

_NVML_PROTECTED_PCIE = 1


def cpu(subject: Subject) -> Iterator[Finding]:
    evidence = subject.hardware.cpu_evidence(REPORT_DATA)
    claims = unverified_claims(evidence, Endorsements())
    # Only Intel's collateral can say how current TDX firmware is.
    failures = [
        each for each in appraise_baseline(claims, None) if each.id != platform_checks.TDX_TCB_LEVEL.id
    ]
    for failure in failures:
        if failure.id == platform_checks.SNP_VMPL.id:
            yield warning(f"reports are made at {failure.observed}", failure.next_step)
        else:
            yield failed(failure)
    if not failures:
        route = " through Azure's vTPM" if evidence.azure else ""
        yield ok(f"{evidence.tee.upper()} makes reports{route}, and debugging is off")


def gpus(subject: Subject) -> Iterator[Finding]:
    evidence = subject.hardware.gpu_evidence(GPU_NONCE)
    engine = subject.config.engine if subject.config else None
    if evidence is None:
        if engine is None:
            yield warning("no NVIDIA driver or GPU was found", checks.UNATTESTED_GPU.next_step)
        elif engine.device == "cpu":
            yield ok("none, and the engine needs none")
        else:
            yield failed(checks.UNATTESTED_GPU.failure("at least one GPU", "no NVIDIA driver or GPU"))
        return

    state, count = evidence.state, len(evidence.devices)
    if failures := appraise_baseline(None, GpuClaims(simulated=False, state=state, devices=())):
        yield from map(failed, failures)
        return
    if (
        engine
        and engine.device != "cpu"
        and (needed := engine.tensor_parallel * engine.data_parallel) > count
    ):
        raise SealgateError(
            f"the engine needs {needed} GPUs, and there are {count}",
            next_step="Give the server all of its GPUs, or lower engine.tensor_parallel or data_parallel.",
        )
    yield ok(f"{count} {evidence.arch}, with CC on and devtools off")
    if state.multi_gpu_mode == _NVML_PROTECTED_PCIE:
        yield warning(
            "in Protected PCIe mode, NVLink is not encrypted", "The policy has to allow this mode by name."
        )
