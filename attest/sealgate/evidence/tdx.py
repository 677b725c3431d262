"""Intel TDX quotes. dcap-qvl does the parsing, so these are the very fields that it verifies."""

from dataclasses import dataclass
from typing import Literal

import dcap_qvl

from sealgate.evidence import checks

PckCa = Literal["platform", "processor"]

_TEE_TYPE = (0x81).to_bytes(4, "little")
_VERSIONS = ((4).to_bytes(2, "little"), (5).to_bytes(2, "little"))
_BODY_SIZES = {2: 584, 3: 648, 4: 885}
_QE_SVN_AFTER_BODY = 4 + 64 + 64 + 6 + 258  # length, signature, key, header; then into the QE report


@dataclass(frozen=True)
class TdxQuote:
    version: int
    tee_tcb_svn: bytes
    mr_seam: bytes
    td_attributes: int
    xfam: int
    mr_td: bytes
    mr_config_id: bytes
    rtmrs: tuple[bytes, ...]
    report_data: bytes
    mr_service_td: bytes  # zero in a 1.0 body, which has no such field
    pck_chain: bytes  # PEM, leaf first; the rest comes from that leaf
    pck_ca: PckCa
    fmspc: bytes
    ppid: bytes
    cpu_svn: bytes
    pce_svn: int
    qe_svn: int
    current_tee_tcb_svn: bytes  # differs from the other after a module update; a 1.0 body has only that


def is_quote(data: bytes) -> bool:
    """Whether the header is that of a TDX quote. dcap-qvl would also take an SGX one."""
    return data[:2] in _VERSIONS and data[4:8] == _TEE_TYPE


def parse_quote(data: bytes) -> TdxQuote:
    """Whatever follows the quote is ignored: real ones come with padding, not always of zeros."""
    if not is_quote(data):
        observed = f"a header of {data[:8].hex()}" if data else "no bytes"
        raise checks.TDX_MALFORMED.error("a TDX quote of version 4 or 5", observed)
    try:
        quote = dcap_qvl.parse_quote(data)
        body, pck = quote.report, quote.pck_extension()
        if not hasattr(body, "mr_td"):
            raise ValueError("the body is an SGX enclave's report")
        if pck is None:
            raise ValueError("no readable PCK certificate")
        pck_ca: PckCa = "platform" if quote.ca() == "platform" else "processor"
    except ValueError as error:
        raise checks.TDX_MALFORMED.error(
            "a whole quote with its PCK certificate chain", " ".join(str(error).split())
        ) from None
    return TdxQuote(
        version=quote.header.version,
        tee_tcb_svn=body.tee_tcb_svn,
        mr_seam=body.mr_seam,
        td_attributes=int.from_bytes(body.td_attributes, "little"),
        xfam=int.from_bytes(body.xfam, "little"),
        mr_td=body.mr_td,
        mr_config_id=body.mr_config_id,
        rtmrs=(body.rt_mr0, body.rt_mr1, body.rt_mr2, body.rt_mr3),
        report_data=body.report_data,
        mr_service_td=getattr(body, "mr_service_td", bytes(48)),
        pck_chain=quote.cert_chain_pem_bytes(),
        pck_ca=pck_ca,
        fmspc=pck.fmspc,
        ppid=pck.ppid,
        cpu_svn=pck.cpu_svn,
        pce_svn=pck.pce_svn,
        qe_svn=_qe_svn(data, quote.header.version),
        current_tee_tcb_svn=getattr(body, "tee_tcb_svn2", body.tee_tcb_svn),
    )


def _qe_svn(data: bytes, version: int) -> int:
    """dcap-qvl does not show it. The body's length follows from its type, as the size field is not read."""
    body = 584 if version == 4 else 6 + _BODY_SIZES.get(int.from_bytes(data[48:50], "little"), 0)
    at = 48 + body + _QE_SVN_AFTER_BODY
    return int.from_bytes(data[at : at + 2], "little")
