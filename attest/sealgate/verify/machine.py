"""One machine: its CPU, the data that the CPU signed, then its GPUs."""

from sealgate.evidence.claims import Claims, CpuClaims
from sealgate.evidence.roots import Roots
from sealgate.evidence.types import Endorsements, Evidence
from sealgate.verify import checks
from sealgate.verify.gpu import verify_gpus
from sealgate.verify.snp import verify_snp
from sealgate.verify.tdx import verify_tdx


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
    cpu: CpuClaims
    if evidence.cpu.tee == "tdx":
        cpu = verify_tdx(evidence.cpu, endorsements.tdx, roots=roots, at=at)
    else:
        cpu = verify_snp(evidence.cpu, endorsements.snp, roots=roots, at=at)
    if cpu.report_data != report_data:
        raise checks.REPORT_DATA.error(report_data, cpu.report_data)
    if evidence.gpu is None:
        return Claims(cpu=cpu, simulated=cpu.simulated)
    gpu = verify_gpus(evidence.gpu, endorsements, roots=roots, at=at, nonce=gpu_nonce)
    return Claims(cpu=cpu, gpu=gpu, simulated=cpu.simulated or gpu.simulated)
