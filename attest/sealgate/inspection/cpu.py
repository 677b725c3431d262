"""Judges a loose quote or report."""

from functools import partial

from sealgate.evidence.claims import CpuClaims
from sealgate.evidence.types import CpuEvidence, Endorsements
from sealgate.inspection.files import LooseEvidence
from sealgate.inspection.findings import Inspection
from sealgate.verify import checks
from sealgate.verify.cpu import unverified_claims, verify_cpu


def judge_cpu(evidence: CpuEvidence, given: LooseEvidence, inspection: Inspection) -> CpuClaims | None:
    if given.snp and given.snp.crl is None:
        inspection.skip("revocation of AMD's certificates: no CRL")
    if evidence.azure and evidence.azure.quote is None:
        inspection.skip("what the guest booted: no vTPM quote")
    endorsements = Endorsements(tdx=given.tdx, snp=given.snp)
    verify = partial(
        verify_cpu,
        evidence,
        endorsements,
        roots=inspection.roots,
        at=inspection.findings.at,
        require_fresh=partial(_require_nonce, inspection),
        allow_missing_crl=True,
    )
    return inspection.attempt("cpu", verify, partial(unverified_claims, evidence, endorsements))


def _require_nonce(inspection: Inspection, claims: CpuClaims) -> None:
    if (nonce := inspection.nonce) is None:
        return
    padded = nonce.ljust(64, b"\0")
    signed = claims.azure.user_data if claims.azure else claims.report_data
    if claims.azure and claims.azure.tpm_nonce is not None:
        if claims.azure.tpm_nonce != nonce:
            raise checks.REPORT_DATA.error(f"a vTPM quote over {nonce.hex()}", claims.azure.tpm_nonce)
        if signed != padded:
            inspection.skip("freshness of the CPU's report: only the vTPM quote holds the nonce")
    elif signed != padded:
        raise checks.REPORT_DATA.error(padded, signed)
