"""Intel's collateral, and a stand-in for the service (PCS, or a PCCS) that publishes it."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from urllib.parse import quote

from sealgate.evidence.types import TdxCollateral
from sealgate.simulate import tdx
from sealgate.simulate.pki import Signer, current_time, mint_crl, raw_signature
from sealgate.simulate.simulation import Simulation
from sealgate.simulate.web import Request, Response, compact_json

EVALUATION_NUMBER = 20
_VALIDITY = timedelta(days=30)
_TCB_DATE = "2024-11-13T00:00:00Z"
_OUTDATED_TCB_DATE = "2024-03-13T00:00:00Z"


def _level(tcb: Mapping[str, object], *, current: bool) -> dict[str, object]:
    if current:
        return {"tcb": tcb, "tcbDate": _TCB_DATE, "tcbStatus": "UpToDate"}
    advisories = ["SIMULATED-SA-00001"]
    return {"tcb": tcb, "tcbDate": _OUTDATED_TCB_DATE, "tcbStatus": "OutOfDate", "advisoryIDs": advisories}


def _svn_levels(svn: int) -> list[dict[str, object]]:
    return [_level({"isvsvn": svn}, current=True), _level({"isvsvn": svn - 2}, current=False)]


def _platform_tcb(cpu_svn: bytes) -> dict[str, object]:
    # The module's own version and generation are judged under `tdxModuleIdentities`.
    tdx_svn = bytes(2) + tdx.TEE_TCB_SVN[2:]
    return {
        "sgxtcbcomponents": [{"svn": svn} for svn in cpu_svn],
        "pcesvn": tdx.PCE_SVN,
        "tdxtcbcomponents": [{"svn": svn} for svn in tdx_svn],
    }


def _dates(issued: datetime) -> dict[str, object]:
    return {
        "issueDate": f"{issued:%Y-%m-%dT%H:%M:%SZ}",
        "nextUpdate": f"{issued + _VALIDITY:%Y-%m-%dT%H:%M:%SZ}",
        "tcbEvaluationDataNumber": EVALUATION_NUMBER,
    }


def tcb_info(issued: datetime) -> dict[str, object]:
    module = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}
    return {
        "id": "TDX",
        "version": 3,
        **_dates(issued),
        "fmspc": tdx.FMSPC.hex(),
        "pceId": "0000",
        "tcbType": 0,
        "tdxModule": module,
        "tdxModuleIdentities": [{"id": "TDX_01", **module, "tcbLevels": _svn_levels(tdx.TEE_TCB_SVN[0])}],
        "tcbLevels": [
            _level(_platform_tcb(tdx.CPU_SVN), current=True),
            _level(_platform_tcb(tdx.OUTDATED_CPU_SVN), current=False),
        ],
    }


def qe_identity(issued: datetime) -> dict[str, object]:
    return {
        "id": "TD_QE",
        "version": 2,
        **_dates(issued),
        "miscselect": "00000000",
        "miscselectMask": "FFFFFFFF",
        "attributes": tdx.QE_ATTRIBUTES.hex(),
        "attributesMask": "FBFFFFFFFFFFFFFF0000000000000000",
        "mrsigner": tdx.QE_SIGNER.hex().upper(),
        "isvprodid": tdx.QE_PRODUCT,
        "tcbLevels": _svn_levels(tdx.QE_SVN),
    }


def mint_collateral(
    simulation: Simulation,
    *,
    issued: datetime | None = None,
    tcb_info_changes: Mapping[str, object] | None = None,
    qe_identity_changes: Mapping[str, object] | None = None,
    tcb_info_signer: Signer | None = None,
    qe_identity_signer: Signer | None = None,
    revoked: Iterable[int] = (),
) -> TdxCollateral:
    """Collateral for 30 days from `issued` (UTC; an hour ago by default). Both CRLs list `revoked`."""
    issued = issued or current_time() - timedelta(hours=1)
    tcb_info_signer = tcb_info_signer or simulation.tcb_signer
    qe_identity_signer = qe_identity_signer or simulation.tcb_signer
    tcb_text = compact_json({**tcb_info(issued), **(tcb_info_changes or {})})
    qe_text = compact_json({**qe_identity(issued), **(qe_identity_changes or {})})
    serials = list(revoked)
    return TdxCollateral(
        pck_crl_issuer_chain=simulation.pck_ca.chain_pem,
        root_ca_crl=mint_crl(simulation.intel_root, (issued, issued + timedelta(days=365)), serials),
        pck_crl=mint_crl(simulation.pck_ca, (issued, issued + _VALIDITY), serials),
        tcb_info_issuer_chain=tcb_info_signer.chain_pem,
        tcb_info=tcb_text,
        tcb_info_signature=raw_signature(tcb_info_signer.key, tcb_text.encode()),
        qe_identity_issuer_chain=qe_identity_signer.chain_pem,
        qe_identity=qe_text,
        qe_identity_signature=raw_signature(qe_identity_signer.key, qe_text.encode()),
    )


def answer(request: Request, collateral: TdxCollateral, fmspc: bytes = tdx.FMSPC) -> Response:
    """Publish the collateral of one platform."""
    query = request.query
    if request.method != "GET":
        return Response(404)
    if query.get("update", "standard") not in ("standard", "early"):
        return Response(400)
    match request.path:
        case "/tdx/certification/v4/tcb":
            if not re.fullmatch(r"[0-9a-fA-F]{12}", query.get("fmspc", "")):
                return Response(400)
            if bytes.fromhex(query["fmspc"]) != fmspc:
                return Response(404)
            body = _signed("tcbInfo", collateral.tcb_info, collateral.tcb_info_signature)
            return _with_chain(body, "TCB-Info", collateral.tcb_info_issuer_chain)
        case "/tdx/certification/v4/qe/identity":
            body = _signed("enclaveIdentity", collateral.qe_identity, collateral.qe_identity_signature)
            return _with_chain(body, "SGX-Enclave-Identity", collateral.qe_identity_issuer_chain)
        case "/sgx/certification/v4/pckcrl":
            if query.get("ca") not in ("platform", "processor") or query.get("encoding", "der") != "der":
                return Response(400)
            if query["ca"] != "platform":
                return Response(404)
            body = collateral.pck_crl if "encoding" in query else collateral.pck_crl.hex().encode()
            return _with_chain(body, "SGX-PCK-CRL", collateral.pck_crl_issuer_chain)
        case "/sgx/certification/v4/rootcacrl":
            return Response(200, collateral.root_ca_crl.hex().encode())
    return Response(404)


def _signed(name: str, text: str, signature: bytes) -> bytes:
    return f'{{"{name}":{text},"signature":"{signature.hex()}"}}'.encode()


def _with_chain(body: bytes, subject: str, chain: str) -> Response:
    return Response(200, body, {f"{subject}-Issuer-Chain": quote(chain, safe="")})
