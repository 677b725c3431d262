"""Judges a loose quote or report."""

from functools import partial

from sealgate.evidence.claims import CpuClaims
from sealgate.evidence.types import CpuEvidence
from sealgate.inspection.files import LooseEvidence
from sealgate.inspection.findings import Inspection
from sealgate.verify import checks, snp, tdx


def judge_cpu(evidence: CpuEvidence, given: LooseEvidence, inspection: Inspection) -> CpuClaims | None:
    roots, at, nonce = inspection.roots, inspection.findings.at, inspection.nonce

    def verify() -> CpuClaims:
        claims: CpuClaims
        if evidence.tee == "tdx":
            claims = tdx.verify_tdx(evidence, given.tdx, roots=roots, at=at)
        else:
            claims = snp.verify_snp(evidence, given.snp, roots=roots, at=at, allow_missing_crl=True)
        if nonce and claims.report_data != (expected := nonce.ljust(64, b"\0")):
            raise checks.REPORT_DATA.error(expected, claims.report_data)
        return claims

    if evidence.tee == "tdx":
        return inspection.attempt("cpu", verify, partial(tdx.unverified_claims, evidence, given.tdx))
    if given.snp and given.snp.crl is None:
        inspection.skip("revocation of AMD's certificates: no CRL")
    return inspection.attempt("cpu", verify, partial(snp.unverified_claims, evidence, given.snp))
