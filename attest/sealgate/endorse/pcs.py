"""The client of Intel's Provisioning Certification Service, or of a PCCS that caches it."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import unquote

from sealgate.endorse import checks
from sealgate.endorse.cache import Cache
from sealgate.endorse.config import INTEL_PCS_URL, VendorConfig
from sealgate.endorse.crl import read_chain, read_crl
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


def _service(config: VendorConfig, url: str) -> Service:
    return Service(
        config,
        url,
        unreachable=checks.PCS_UNREACHABLE,
        bad_answer=checks.PCS_BAD_ANSWER,
        max_bytes=_MAX_ANSWER_BYTES,
    )


class PcsClient:
    def __init__(self, config: VendorConfig, cache: Cache) -> None:
        self._service = _service(config, config.pcs_url)
        self._root_crl_service = _service(config, ROOT_CRL_HOST)
        self._is_intel = config.pcs_url == INTEL_PCS_URL
        # Intel answers only for its own few dozen FMSPCs, so forged quotes cannot fill this shelf.
        self._collateral = cache.shelf("tdx-collateral", _read_collateral, refresh_after=3600, limit=256)

    def close(self) -> None:
        self._service.close()
        self._root_crl_service.close()

    def collateral(self, fmspc: bytes, pck_ca: str) -> TdxCollateral:
        return self._collateral.get(f"{fmspc.hex()}-{pck_ca}", lambda: self._fetch(fmspc, pck_ca))

    def _fetch(self, fmspc: bytes, pck_ca: str) -> bytes:
        tcb = self._signed(f"tcb?fmspc={fmspc.hex()}&update=standard", "tcbInfo", "TCB-Info")
        enclave = self._signed("qe/identity?update=standard", "enclaveIdentity", "Enclave-Identity")

        answer = self._service.ask(f"/sgx/certification/v4/pckcrl?ca={pck_ca}&encoding=der")
        with self._service.reading(answer, "a revocation list"):
            pck_crl, _ = read_crl(answer.body)
            pck_chain = _issuer_chain(answer, "PCK-CRL")

        return TdxCollateral(
            pck_crl_issuer_chain=pck_chain,
            root_ca_crl=self._root_crl(),
            pck_crl=pck_crl,
            tcb_info_issuer_chain=tcb.chain,
            tcb_info=tcb.text,
            tcb_info_signature=tcb.signature,
            qe_identity_issuer_chain=enclave.chain,
            qe_identity=enclave.text,
            qe_identity_signature=enclave.signature,
        ).to_json()

    def _signed(self, path: str, member: str, subject: str) -> _Signed:
        answer = self._service.ask(f"/tdx/certification/v4/{path}")
        with self._service.reading(answer, f"a signed `{member}`"):
            body = answer.body.decode()
            signature = bytes.fromhex(json.loads(body)["signature"])
            text = _member_text(body, member)
            _next_update(text)
            return _Signed(text, signature, _issuer_chain(answer, subject))

    def _root_crl(self) -> bytes:
        answer = None if self._is_intel else self._service.ask("/sgx/certification/v4/rootcacrl")
        if answer is None or answer.status == 404:
            answer = self._root_crl_service.ask(_ROOT_CRL_PATH)
        with self._service.reading(answer, "a revocation list"):
            return read_crl(answer.body)[0]


def _read_collateral(data: bytes) -> tuple[TdxCollateral, datetime]:
    found = TdxCollateral.model_validate_json(data)
    chains = (found.pck_crl_issuer_chain, found.tcb_info_issuer_chain, found.qe_identity_issuer_chain)
    return found, min(
        *(read_chain(chain.encode())[1] for chain in chains),
        *(read_crl(crl)[1] for crl in (found.root_ca_crl, found.pck_crl)),
        *(_next_update(text) for text in (found.tcb_info, found.qe_identity)),
    )


def _next_update(text: str) -> datetime:
    return datetime.fromisoformat(json.loads(text)["nextUpdate"]).astimezone(UTC)


def _issuer_chain(answer: Answer, subject: str) -> str:
    """The PEM chain. The header's `SGX-` prefix comes and goes between versions."""
    name = f"{subject}-Issuer-Chain"
    header = answer.headers.get(name) or answer.headers.get(f"SGX-{name}")
    if not header:
        raise ValueError(f"no {name} header")
    return read_chain(unquote(header).encode())[0]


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
