"""One machine: its CPU, the data that the CPU signed, then its GPUs."""

from functools import partial

from sealgate.evidence.claims import Claims
from sealgate.evidence.roots import Roots
from sealgate.evidence.types import Endorsements, Evidence
from sealgate.verify.cpu import require_report_data, verify_cpu
from sealgate.verify.gpu import verify_gpus


def verify_evidence(
    evidence: Evidence,
    endorsements: Endorsements,
    *,
    roots: Roots,
    at: int,
    report_data: bytes,
    gpu_nonce: bytes,
) -> Claims:
    """The claims of genuine evidence, or a Refusal. Genuine is not allowed: a policy must judge the claims.

    `report_data` must be derived from `evidence.gpu`, or nothing ties the GPUs and their state to this CPU.
    """
    require_fresh = partial(require_report_data, report_data)
    cpu = verify_cpu(evidence.cpu, endorsements, roots=roots, at=at, require_fresh=require_fresh)
    if evidence.gpu is None:
        return Claims(cpu=cpu, simulated=cpu.simulated)
    gpu = verify_gpus(evidence.gpu, endorsements, roots=roots, at=at, nonce=gpu_nonce)
    return Claims(cpu=cpu, gpu=gpu, simulated=cpu.simulated or gpu.simulated)
