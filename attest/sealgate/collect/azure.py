"""Evidence on Azure, where the guest asks the paravisor's vTPM and the metadata service, not the CPU."""

import base64
import json
import ssl
import threading
import time
from hashlib import sha256
from pathlib import Path

import httpx2

from sealgate.collect import checks
from sealgate.collect.tpm import Tpm, open_tpm
from sealgate.errors import CouldNotCheck, NotGenuine, Refusal
from sealgate.evidence import azure, snp, tdx
from sealgate.evidence.types import AzureEvidence, CpuEvidence, VtpmQuote

_HCL_REPORT_INDEX, _USER_DATA_INDEX, _ATTESTATION_KEY = 0x01400001, 0x01400002, 0x81000003
# Linux extends PCR 10 as it runs, and those from 16 on can be reset or are unused.
_PCRS = tuple(index for index in range(16) if index != 10)
# The paravisor renews its report at most once in a few seconds.
_REFRESH_SECONDS, _POLL_SECONDS = 10.0, 0.5
_METADATA_SECONDS = 30.0
_MAX_ANSWER_BYTES = 128 << 10

# There is one index for user data.
_lock = threading.Lock()


def cpu_evidence(device: Path, metadata_url: str, report_data: bytes) -> CpuEvidence:
    try:
        with _lock, open_tpm(device) as tpm:
            hcl = _fresh_report(tpm, report_data)
            quote = _quote(tpm, azure.tpm_nonce(report_data))
    except NotGenuine as unreadable:
        raise checks.VTPM_FAILED.error(unreadable.failures[0].expected, "something else") from None
    vtpm = AzureEvidence(runtime_claims=hcl.runtime_claims, quote=quote)
    if hcl.tee == "tdx":
        return CpuEvidence(tee="tdx", report=_td_quote(metadata_url, hcl), azure=vtpm)
    table = _certificate_table(metadata_url)
    return CpuEvidence(tee="snp", report=hcl.hardware_report, certificate_table=table, azure=vtpm)


def has_paravisor(device: Path) -> bool:
    """Whether this is a confidential VM of Azure's. It changes nothing in the TPM."""
    try:
        with _lock, open_tpm(device) as tpm:
            return tpm.nv_size(_HCL_REPORT_INDEX) is not None
    except Refusal:
        return False


def _fresh_report(tpm: Tpm, report_data: bytes) -> azure.HclReport:
    if (size := tpm.nv_size(_HCL_REPORT_INDEX)) is None:
        raise checks.VTPM_UNAVAILABLE.error(
            "an HCL report in the TPM", "none: this is no confidential VM of Azure's"
        )
    if tpm.nv_size(_USER_DATA_INDEX) is None:
        tpm.nv_define(_USER_DATA_INDEX, len(report_data))
    tpm.nv_write(_USER_DATA_INDEX, report_data)
    deadline = time.monotonic() + _REFRESH_SECONDS
    while True:
        hcl = azure.parse_hcl_report(tpm.nv_read(_HCL_REPORT_INDEX, size))
        if azure.parse_runtime_claims(hcl.runtime_claims).user_data == report_data:
            return hcl
        if time.monotonic() >= deadline:
            raise checks.VTPM_STALE.error("an HCL report with our user data", "other user data")
        time.sleep(_POLL_SECONDS)


def _quote(tpm: Tpm, nonce: bytes) -> VtpmQuote:
    message, signature = tpm.quote(_ATTESTATION_KEY, nonce, _PCRS)
    pcrs = tpm.read_pcrs(_PCRS)
    if azure.parse_tpm_quote(message).pcr_digest != sha256(b"".join(pcrs)).digest():
        raise checks.VTPM_STALE.error("the PCRs that were quoted", "one that has changed since")
    return VtpmQuote(message=message, signature=signature, pcrs=pcrs)


def _td_quote(metadata_url: str, hcl: azure.HclReport) -> bytes:
    report = base64.urlsafe_b64encode(hcl.hardware_report).rstrip(b"=").decode()
    encoded = _ask(metadata_url, "/acc/tdquote", "quote", {"report": report})
    try:
        quote = base64.urlsafe_b64decode(encoded + "==")
        if tdx.parse_quote(quote).report_data == azure.hardware_report_data(hcl.runtime_claims):
            return quote
    except (ValueError, NotGenuine):
        pass
    raise checks.AZURE_METADATA.error("a quote of our TD report", "something else")


def _certificate_table(metadata_url: str) -> bytes | None:
    """Azure's copy of the VCEK spares a call to AMD. Without it, the broker makes that call."""
    try:
        pem = _ask(metadata_url, "/metadata/THIM/amd/certification", "vcekCert")
        return snp.certificate_table({snp.VCEK_GUID: ssl.PEM_cert_to_DER_cert(pem.strip())})
    except (CouldNotCheck, ValueError):
        return None


def _ask(base_url: str, path: str, field: str, document: dict[str, str] | None = None) -> str:
    """One field of the answer. Errors never quote it, as the address is the operator's choice."""
    expected, body = f"`{field}` from {path}", b""
    deadline = time.monotonic() + _METADATA_SECONDS
    try:
        with httpx2.stream(
            "POST" if document else "GET",
            base_url.rstrip("/") + path,
            json=document,
            headers={"Metadata": "true", "Accept-Encoding": "identity"},
            timeout=_METADATA_SECONDS,
            trust_env=False,  # no proxy reaches a link-local address
        ) as response:
            if response.status_code != 200:
                raise checks.AZURE_METADATA.error(expected, f"HTTP {response.status_code}")
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > _MAX_ANSWER_BYTES or time.monotonic() > deadline:
                    raise checks.AZURE_METADATA.error(expected, "an answer that is too long or too slow")
        match json.loads(body):
            case dict(answer) if isinstance(value := answer.get(field), str):
                return value
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, RecursionError) as error:
        raise checks.AZURE_METADATA.error(expected, type(error).__name__) from None
    raise checks.AZURE_METADATA.error(expected, "an answer without it")
