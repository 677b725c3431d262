"""The client of Intel's Provisioning Certification Service, or of a PCCS that caches it."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import unquote

from cryptography import x509

from sealgate.endorse import checks
from sealgate.endorse.cache import Cache
from sealgate.endorse.config import INTEL_PCS_URL
from sealgate.endorse.crl import read_crl
from sealgate.endorse.service import Answer, Service
from sealgate.evidence.types import TdxCollateral

# Intel's root certificate names this address too, but that copy is unverified when we need it.
ROOT_CRL_HOST = "https://certificates.trustedservices.intel.com"
_ROOT_CRL_PATH = "/IntelSGXRootCA.der"

_MAX_ANSWER_BYTES = 1 << 20
_SEPARATOR = re.compile(r"\s*[{:,]\s*")


@dataclass(frozen=True)
class _Signed:
    text: str
    signature: bytes
    chain: str
    valid_until: datetime


def _service(url: str) -> Service:
    return Service(
        url, unreachable=checks.PCS_UNREACHABLE, bad_answer=checks.PCS_BAD_ANSWER, max_bytes=_MAX_ANSWER_BYTES
    )


class PcsClient:
    def __init__(self, url: str) -> None:
        self._service = _service(url)
        self._root_crl_service = _service(ROOT_CRL_HOST)
        self._is_intel = url == INTEL_PCS_URL
        self._cache: Cache[TdxCollateral] = Cache(max_age=3600, max_entries=64)

    def close(self) -> None:
        self._service.close()
        self._root_crl_service.close()

    def collateral(self, fmspc: bytes, pck_ca: str) -> TdxCollateral:
        if cached := self._cache.get((fmspc, pck_ca)):
            return cached
        tcb = self._signed(f"tcb?fmspc={fmspc.hex()}&update=standard", "tcbInfo", "TCB-Info")
        enclave = self._signed("qe/identity?update=standard", "enclaveIdentity", "Enclave-Identity")

        answer = self._service.ask(f"/sgx/certification/v4/pckcrl?ca={pck_ca}&encoding=der")
        with self._service.reading(answer, "a revocation list"):
            pck_crl, pck_crl_until = read_crl(answer.body)
            pck_chain, pck_chain_until = _issuer_chain(answer, "PCK-CRL")
        root_crl, root_crl_until = self._root_crl()

        collateral = TdxCollateral(
            pck_crl_issuer_chain=pck_chain,
            root_ca_crl=root_crl,
            pck_crl=pck_crl,
            tcb_info_issuer_chain=tcb.chain,
            tcb_info=tcb.text,
            tcb_info_signature=tcb.signature,
            qe_identity_issuer_chain=enclave.chain,
            qe_identity=enclave.text,
            qe_identity_signature=enclave.signature,
        )
        until = min(tcb.valid_until, enclave.valid_until, pck_crl_until, pck_chain_until, root_crl_until)
        self._cache.put((fmspc, pck_ca), collateral, until)
        return collateral

    def _signed(self, path: str, member: str, subject: str) -> _Signed:
        answer = self._service.ask(f"/tdx/certification/v4/{path}")
        with self._service.reading(answer, f"a signed `{member}`"):
            body = answer.body.decode()
            document = json.loads(body)
            chain, chain_until = _issuer_chain(answer, subject)
            until = min(chain_until, datetime.fromisoformat(document[member]["nextUpdate"]))
            return _Signed(_member_text(body, member), bytes.fromhex(document["signature"]), chain, until)

    def _root_crl(self) -> tuple[bytes, datetime]:
        answer = None if self._is_intel else self._service.ask("/sgx/certification/v4/rootcacrl")
        if answer is None or answer.status == 404:
            answer = self._root_crl_service.ask(_ROOT_CRL_PATH)
        with self._service.reading(answer, "a revocation list"):
            return read_crl(answer.body)


def _issuer_chain(answer: Answer, subject: str) -> tuple[str, datetime]:
    """The PEM chain and when it expires. The header's `SGX-` prefix comes and goes between versions."""
    name = f"{subject}-Issuer-Chain"
    header = answer.headers.get(name) or answer.headers.get(f"SGX-{name}")
    if not header:
        raise ValueError(f"no {name} header")
    chain = unquote(header)
    certificates = x509.load_pem_x509_certificates(chain.encode())
    return chain, min(certificate.not_valid_after_utc for certificate in certificates)


def _member_text(body: str, wanted: str) -> str:
    """A member's value in a valid JSON object, as it was written: the signature covers those bytes."""
    decoder = json.JSONDecoder()

    def next_token(position: int) -> tuple[object, int, int]:
        start = _SEPARATOR.match(body, position)
        if start is None:
            raise ValueError(f"no `{wanted}`")
        value, end = decoder.raw_decode(body, start.end())
        return value, start.end(), end

    end = 0
    while True:
        name, _, end = next_token(end)
        _, start, end = next_token(end)
        if name == wanted:
            return body[start:end]
