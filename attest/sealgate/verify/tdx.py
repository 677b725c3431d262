"""Intel TDX. dcap-qvl checks the signatures and the TCB level; this adds what it leaves open."""

import json
from dataclasses import dataclass, replace

import dcap_qvl
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import ValidationError

from sealgate.documents.parsing import describe
from sealgate.errors import Refusal, raise_if_any
from sealgate.evidence import event_log
from sealgate.evidence.checks import TDX_MALFORMED
from sealgate.evidence.claims import TdxClaims
from sealgate.evidence.roots import VENDOR_ROOTS, Roots
from sealgate.evidence.tdx import TdxQuote, parse_quote
from sealgate.evidence.types import CpuEvidence, TdxCollateral
from sealgate.verify import certificates, checks
from sealgate.verify.tdx_levels import (
    IntelDocument,
    Standing,
    TcbInfo,
    look_up,
    other_statuses,
    outdated_since,
)

_TCB_SIGNER = "Intel SGX TCB Signing"

_DEBUG = 1
_SEPT_VE_DISABLE = 1 << 28
_FORBIDDEN_ATTRIBUTES = {"profiling": 0b111 << 4, "SERVTD_EXT": 1 << 17, "migratable": 1 << 29}
_DEFINED_ATTRIBUTES = sum(1 << bit for bit in (0, 4, 5, 6, *range(16, 23), *range(27, 32), 62, 63))

# dcap-qvl's errors are text. It raises the next three groups only after every signature has held, so they
# mean "genuine, but unfit". They are matched whole, since other errors can quote the input.
_UNFIT_ATTRIBUTES = {
    "Debug mode is enabled",
    "TD profiling is enabled",
    "Reserved bits in TD attributes are set",
    "TD migration is enabled",
    "SERVTD_EXT is enabled",
    "SEPT_VE_DISABLE is not enabled",
    "Invalid MR service TD",
}
_BELOW_EVERY_LEVEL = {
    "No matching TCB level found",
    "TDX module TCB level check",
    "Failed to evaluate the current TDX TCB (TEE_TCB_SVN2)",
}
_REVOKED_LEVEL = "TCB status is invalid: Revoked"


@dataclass(frozen=True)
class _Collateral:
    root: x509.Certificate
    crls: tuple[x509.CertificateRevocationList, x509.CertificateRevocationList]  # the root's, the PCK CA's
    tcb_info: TcbInfo
    qe_identity: IntelDocument
    for_dcap: TdxCollateral


def verify_tdx(
    evidence: CpuEvidence, collateral: TdxCollateral | None, *, roots: Roots, at: int
) -> TdxClaims:
    """A genuine quote in debug mode, or outdated, gives claims that say so, for the policy to refuse."""
    quote = parse_quote(evidence.report)
    if collateral is None:
        raise checks.CPU_ENDORSEMENT_MISSING.error(f"collateral for FMSPC {quote.fmspc.hex()}", "none")
    checked = _check_collateral(collateral, roots, at)
    try:
        verified = dcap_qvl.QuoteVerifier(checked.root.public_bytes(Encoding.DER)).verify_with_policy(
            evidence.report,
            dcap_qvl.QuoteCollateralV3(**dict(checked.for_dcap)),
            at,
            dcap_qvl.QuotePolicy.claims_only(at),  # accepts any status: the policy judges that
        )
    except ValueError as error:
        standing = _standing_if_genuine(str(error).removeprefix("Verification failed: "), quote, checked, at)
    else:
        tcb = json.loads(verified.to_json())["tcb"]
        standing = Standing(tcb["status"], tuple(tcb["advisory_ids"]))
    return _claims(
        quote,
        standing,
        (checked.tcb_info, checked.qe_identity),
        simulated=certificates.fingerprint(checked.root) not in VENDOR_ROOTS.intel,
    )


def unverified_claims(evidence: CpuEvidence, collateral: TdxCollateral | None) -> TdxClaims:
    """What a quote says of itself, to show beside a refusal."""
    quote = parse_quote(evidence.report)
    documents = _documents(collateral) if collateral else None
    standing = look_up(quote, documents[0]) if documents else Standing()
    return _claims(quote, standing, documents, simulated=False)


def _check_collateral(collateral: TdxCollateral, roots: Roots, at: int) -> _Collateral:
    with certificates.unreadable_as(checks.TDX_COLLATERAL):
        tcb_chain = _signing_chain(collateral.tcb_info_issuer_chain, roots)
        qe_chain = _signing_chain(collateral.qe_identity_issuer_chain, roots)
        crls = x509.load_der_x509_crl(collateral.root_ca_crl), x509.load_der_x509_crl(collateral.pck_crl)
        tcb_info, qe_identity = _documents(collateral)

        check = checks.CPU_VALIDITY
        stale = list(certificates.stale_certificates([*tcb_chain, *qe_chain], at, check))
        for name, document in (("the TCB info", tcb_info), ("the QE identity", qe_identity)):
            period = document.issued.timestamp(), document.next_update.timestamp()
            stale += certificates.outside_period(name, *period, at, check)
        for crl in crls:
            stale += certificates.stale_crl(crl, at, check)
        raise_if_any(dict.fromkeys(stale))

    # dcap-qvl gets the certificates that were checked here, and not text that it might read differently.
    chains = {"tcb_info_issuer_chain": _pem(tcb_chain), "qe_identity_issuer_chain": _pem(qe_chain)}
    return _Collateral(tcb_chain[-1], crls, tcb_info, qe_identity, collateral.model_copy(update=chains))


def _signing_chain(pem: str, roots: Roots) -> list[x509.Certificate]:
    """dcap-qvl takes any signer under the root, so a platform could rate itself with its own PCK key."""
    chain = certificates.load_chain(pem.encode())
    certificates.require_root(chain[-1], roots.intel, checks.CPU_ROOT)
    names = [certificates.common_name(certificate.subject) for certificate in chain]
    if names[:-1] != [_TCB_SIGNER]:
        raise checks.TDX_COLLATERAL_SIGNER.error(f"{_TCB_SIGNER}, directly under the root", " < ".join(names))
    raise_if_any(certificates.broken_links(chain, checks.TDX_COLLATERAL_SIGNER))
    return chain


def _pem(chain: list[x509.Certificate]) -> str:
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in chain)


def _documents(collateral: TdxCollateral) -> tuple[TcbInfo, IntelDocument]:
    try:
        return (
            TcbInfo.model_validate_json(collateral.tcb_info),
            IntelDocument.model_validate_json(collateral.qe_identity),
        )
    except ValidationError as error:
        raise checks.TDX_COLLATERAL.error(
            "Intel's TCB info and QE identity", describe(TcbInfo, error)
        ) from None


def _standing_if_genuine(reason: str, quote: TdxQuote, collateral: _Collateral, at: int) -> Standing:
    """Each return leaves the claims with something that no rule can allow."""
    standing = look_up(quote, collateral.tcb_info)
    unfit = quote.td_attributes & _DEBUG or _unsafe_attributes(quote) or any(quote.mr_service_td)
    if reason in _UNFIT_ATTRIBUTES and unfit:
        return standing
    if reason in _BELOW_EVERY_LEVEL:
        return replace(standing, status=None, shortfall=standing.shortfall or (reason,))
    if reason == _REVOKED_LEVEL:
        return replace(standing, status="Revoked")
    raise _explain(reason, quote, collateral, at)


def _explain(reason: str, quote: TdxQuote, collateral: _Collateral, at: int) -> Refusal:
    if reason == "Fmspc mismatch":
        return checks.TDX_FMSPC.error(quote.fmspc, collateral.tcb_info.fmspc)
    if reason.startswith("QE ISVSVN "):
        return checks.TDX_QUOTING_ENCLAVE.error("a version in the QE identity", reason)
    if reason.endswith(" issue date is in the future"):
        return checks.CPU_VALIDITY.error(f"collateral valid at {certificates.iso_time(at)}", reason)
    if reason.endswith(" in quote_collateral"):
        return checks.TDX_COLLATERAL.error("Intel's signature", reason)
    if reason == "Failed to verify certificate chain":
        with certificates.unreadable_as(TDX_MALFORMED):
            _diagnose_pck_chain(certificates.load_chain(quote.pck_chain), collateral, at)
    return checks.TDX_QUOTE.error("a quote signed under Intel's root", reason)


def _diagnose_pck_chain(chain: list[x509.Certificate], collateral: _Collateral, at: int) -> None:
    certificates.require_root(chain[-1], [certificates.fingerprint(collateral.root)], checks.CPU_ROOT)
    raise_if_any(certificates.broken_links(chain, checks.TDX_QUOTE))
    for certificate in chain:
        if any(certificates.is_revoked(certificate, crl) for crl in collateral.crls):
            raise checks.TDX_REVOKED.error("no revocation", certificates.common_name(certificate.subject))
    raise_if_any(certificates.stale_certificates(chain, at, checks.CPU_VALIDITY))
    issuers = chain[0].issuer, collateral.crls[1].issuer
    if issuers[0] != issuers[1]:
        raise checks.TDX_PCK_CRL.error(*map(certificates.common_name, issuers))


def with_event_log(claims: TdxClaims, log: bytes) -> TdxClaims:
    replayed, rtmrs = event_log.replay(log), (claims.rtmr0, claims.rtmr1, claims.rtmr2, claims.rtmr3)
    raise_if_any(
        checks.TDX_EVENT_LOG.failure(f"RTMR{index} {rtmrs[index].hex()}", value)
        for index, value in replayed.items()
        if value != rtmrs[index]
    )
    return claims.model_copy(update={"replayed_rtmrs": tuple(sorted(replayed))})


def _unsafe_attributes(quote: TdxQuote) -> tuple[str, ...]:
    found = [name for name, mask in _FORBIDDEN_ATTRIBUTES.items() if quote.td_attributes & mask]
    if not quote.td_attributes & _SEPT_VE_DISABLE:
        found.append("SEPT_VE_DISABLE clear")
    if reserved := quote.td_attributes & ~_DEFINED_ATTRIBUTES:
        found.append(f"reserved bits {reserved:#x}")
    return tuple(found)


def _claims(
    quote: TdxQuote,
    standing: Standing,
    documents: tuple[TcbInfo, IntelDocument] | None,
    *,
    simulated: bool,
) -> TdxClaims:
    since = outdated_since(quote, *documents) if documents and standing.status else None
    return TdxClaims(
        simulated=simulated,
        hardware_id=quote.ppid,
        quote_version=quote.version,
        fmspc=quote.fmspc,
        report_data=quote.report_data,
        mr_td=quote.mr_td,
        rtmr0=quote.rtmrs[0],
        rtmr1=quote.rtmrs[1],
        rtmr2=quote.rtmrs[2],
        rtmr3=quote.rtmrs[3],
        mr_config_id=quote.mr_config_id,
        mr_seam=quote.mr_seam,
        tee_tcb_svn=quote.tee_tcb_svn,
        td_attributes=quote.td_attributes,
        xfam=quote.xfam,
        debug=bool(quote.td_attributes & _DEBUG),
        unsafe_attributes=_unsafe_attributes(quote),
        service_td=any(quote.mr_service_td),
        tcb_status=standing.status,
        tcb_shortfall=standing.shortfall,
        advisory_ids=standing.advisory_ids,
        outdated_since=since,
        other_tcb_statuses=other_statuses(quote, *documents) if documents and since else (),
        tcb_evaluation_data_number=documents[0].evaluation_data_number if documents else None,
        qe_evaluation_data_number=documents[1].evaluation_data_number if documents else None,
    )
