"""Judges as much as was given, with the broker's own verifiers, and keeps track of what was not."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from sealgate.documents.model import Document
from sealgate.errors import CouldNotCheck, Failure, InputError, Refusal, refusal
from sealgate.evidence.claims import CpuClaims, GpuClaims, TdxClaims
from sealgate.evidence.roots import VENDOR_ROOTS, Roots
from sealgate.evidence.types import CpuEvidence, NrasAnswer
from sealgate.policy import Policy, decide, verify_bundle
from sealgate.policy.checks import NO_RULE
from sealgate.policy.platform import PlatformRule, appraise_baseline, appraise_cpu, appraise_gpus
from sealgate.protocol.bundle import Bundle
from sealgate.verify import checks, gpu, nras, nras_tokens, snp, tdx
from sealgate_server.cli.evidence_files import LooseEvidence

_Claims = TypeVar("_Claims", bound=Document)
_NO_KEYS = '{"keys": []}'


@dataclass
class Findings:
    at: int
    at_issue_time: bool = False
    simulated: bool = False
    workload: str | None = None
    refusal: Refusal | None = None
    claims: dict[str, Document] = field(default_factory=dict)
    unverified: dict[str, Document] = field(default_factory=dict)
    not_checked: list[str] = field(default_factory=list)


class _SigningKeys(Document):
    kids: tuple[str, ...]


def judge(
    given: Bundle | LooseEvidence, *, at: int | None, nonce: bytes | None, policy: Policy | None
) -> Findings:
    roots = policy.roots if policy else VENDOR_ROOTS
    if isinstance(given, Bundle):
        if nonce is not None:
            raise InputError("--nonce is for loose files: a bundle's nonces derive from its own challenge")
        findings = Findings(given.issued_at if at is None else at, at_issue_time=at is None)
        _judge_bundle(given, policy, roots, findings)
    else:
        findings = Findings(int(time.time()) if at is None else at)
        _LooseJudge(given, roots, nonce, findings).judge(policy)
    if policy is None:
        findings.not_checked.append("the measurements: no policy says which are right")
    if not findings.claims:
        findings.simulated = roots != VENDOR_ROOTS
    return findings


def _judge_bundle(bundle: Bundle, policy: Policy | None, roots: Roots, findings: Findings) -> None:
    findings.not_checked.append("freshness: a saved bundle shows what ran then, and no grant was checked")
    try:
        claims = verify_bundle(bundle, roots, at=findings.at)
        findings.claims = {"cpu": claims.cpu} | ({"gpu": claims.gpu} if claims.gpu else {})
        findings.simulated = claims.simulated
        _note_gaps(claims.cpu, claims.gpu, findings)
        if policy:
            findings.workload = decide(bundle, policy, at=findings.at).rule.workload
        elif failures := appraise_baseline(claims.cpu, claims.gpu):
            findings.refusal = refusal(failures)
    except Refusal as refused:
        findings.refusal = refused


def _note_gaps(cpu: CpuClaims | None, gpus: GpuClaims | None, findings: Findings) -> None:
    if isinstance(cpu, TdxClaims) and cpu.replayed_rtmrs and 3 not in cpu.replayed_rtmrs and any(cpu.rtmr3):
        findings.not_checked.append("what went into RTMR3: the event log ends at boot")
    if gpus and (gpus.mode == "protected-pcie" or (gpus.mode is None and len(gpus.devices) > 1)):
        findings.not_checked.append("the NVSwitches, which Protected PCIe relies on")


class _LooseJudge:
    def __init__(self, given: LooseEvidence, roots: Roots, nonce: bytes | None, findings: Findings) -> None:
        self._given = given
        self._roots = roots
        self._nonce = nonce
        self._findings = findings
        self._failures: list[Failure] = []
        self._skip = findings.not_checked.append

    def judge(self, policy: Policy | None) -> None:
        given, findings = self._given, self._findings
        has_gpus = bool(given.request or given.response)
        if not (given.cpu or has_gpus) and (policy or self._nonce):
            raise InputError("--policy and --nonce need evidence, and only a JWKS was given")
        if has_gpus and self._nonce and len(self._nonce) != 32:
            raise InputError(f"--nonce must be 32 bytes for GPUs, not {len(self._nonce)}")
        cpu = self._cpu(given.cpu) if given.cpu else None
        gpus = self._gpus() if has_gpus else None
        if given.jwks and not given.response:
            self._keys(given.jwks)
        findings.simulated |= any(claims.simulated for claims in (cpu, gpus) if claims)

        if not given.cpu:
            self._skip("the CPU: no quote or report")
        if not has_gpus:
            self._skip("the GPUs: no NRAS request or response")
        if given.cpu and has_gpus:
            self._skip("that the GPUs belong to this CPU: only a bundle binds them")
        if self._nonce is None:
            self._skip("freshness: no --nonce")
        if policy:
            self._skip("the rule's customer, model, settings and expiry: they apply to bundles")
        _note_gaps(cpu, gpus, findings)

        if self._failures:
            findings.refusal = self._verification_refusal(policy)
        elif mismatches := self._appraise(cpu, gpus, policy):
            findings.refusal = refusal(mismatches)

    def _verification_refusal(self, policy: Policy | None) -> Refusal:
        stated = self._findings.unverified.get("cpu")
        if isinstance(stated, CpuClaims) and {failure.id for failure in self._failures} == {
            checks.CPU_VALIDITY.id
        }:
            # List what a fresh endorsement would not mend. It is unproven, so the verdict stays.
            return CouldNotCheck([*self._failures, *self._appraise(stated, None, policy)])
        return refusal(self._failures)

    def _appraise(
        self, cpu: CpuClaims | None, gpus: GpuClaims | None, policy: Policy | None
    ) -> list[Failure]:
        def mismatches(rule: PlatformRule) -> list[Failure]:
            return (appraise_cpu(rule, cpu) if cpu else []) + (appraise_gpus(rule.gpu, gpus) if gpus else [])

        if policy is None:
            return appraise_baseline(cpu, gpus)
        return min(map(mismatches, policy.allow), key=len, default=[NO_RULE.failure("a rule", "none")])

    def _attempt(
        self, name: str, verify: Callable[[], _Claims], read: Callable[[], Document]
    ) -> _Claims | None:
        try:
            self._findings.claims[name] = claims = verify()
        except Refusal as refused:
            self._failures += refused.failures
            with suppress(Refusal):
                self._findings.unverified[name] = read()
            return None
        return claims

    def _cpu(self, evidence: CpuEvidence) -> CpuClaims | None:
        given, roots, at = self._given, self._roots, self._findings.at

        def verify() -> CpuClaims:
            claims: CpuClaims
            if evidence.tee == "tdx":
                claims = tdx.verify_tdx(evidence, given.tdx, roots=roots, at=at)
            else:
                claims = snp.verify_snp(evidence, given.snp, roots=roots, at=at, allow_missing_crl=True)
            if self._nonce and claims.report_data != (expected := self._nonce.ljust(64, b"\0")):
                raise checks.REPORT_DATA.error(expected, claims.report_data)
            return claims

        if evidence.tee == "tdx":
            return self._attempt("cpu", verify, partial(tdx.unverified_claims, evidence, given.tdx))
        if given.snp and given.snp.crl is None:
            self._skip("revocation of AMD's certificates: no CRL")
        return self._attempt("cpu", verify, partial(snp.unverified_claims, evidence, given.snp))

    def _gpus(self) -> GpuClaims | None:
        request, response = self._given.request, self._given.response
        roots, at = self._roots, self._findings.at
        answer = NrasAnswer(response=response, jwks=self._given.jwks or _NO_KEYS) if response else None
        self._skip("the driver's CC and devtools state: only a bundle records it")
        claims = None
        if request:
            nonce = self._nonce or request.nonce
            claims = self._attempt(
                "gpu",
                partial(
                    gpu.verify_devices, request.devices, request.arch, answer, roots=roots, at=at, nonce=nonce
                ),
                partial(gpu.unverified_claims, request.devices),
            )
        elif answer:
            self._skip("the GPUs' own reports and their mode: no NRAS request")
            claims = self._attempt(
                "gpu",
                lambda: nras.verify_nras(
                    answer, roots=roots, at=at, nonce=self._nonce or nras.stated_nonce(answer.response)
                ),
                partial(nras.unverified_claims, answer.response),
            )
        if response:
            with suppress(Refusal):
                (self._findings.claims if claims else self._findings.unverified)["nras"] = nras.summary(
                    response
                )
        return claims

    def _keys(self, jwks: str) -> None:
        def listed() -> _SigningKeys:
            return _SigningKeys(kids=tuple(nras_tokens.parse_keys(jwks)))

        def verify() -> _SigningKeys:
            if not (keys := nras_tokens.parse_keys(jwks)):
                raise InputError("the JWKS has no keys")
            for key in keys.values():
                self._findings.simulated |= nras_tokens.verify_key(key, self._roots, self._findings.at)
            return listed()

        self._attempt("jwks", verify, listed)
