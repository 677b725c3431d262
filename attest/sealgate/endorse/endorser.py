"""Gathers everything that the verifier needs from the vendors."""

from sealgate.endorse.cache import Cache
from sealgate.endorse.config import VendorConfig
from sealgate.endorse.kds import KdsClient
from sealgate.endorse.nras import NrasClient
from sealgate.endorse.pcs import PcsClient
from sealgate.evidence import snp, tdx
from sealgate.evidence.types import Endorsements, Evidence


class Endorser:
    """Calls block and are thread-safe. Keep one for as long as the process lives: it holds the caches."""

    def __init__(self, config: VendorConfig, cache: Cache | None = None) -> None:
        cache = cache or Cache(config)
        self._nras = NrasClient(config)
        self._pcs = PcsClient(config, cache)
        self._kds = KdsClient(config, cache)

    def endorse(self, evidence: Evidence, gpu_nonce: bytes) -> Endorsements:
        """Raises CouldNotCheck when a vendor fails, and the parser's refusal for unreadable CPU evidence.

        `gpu_nonce` is the one that the caller expects, so that NRAS refuses reports made for any other.
        """
        cpu, gpu = evidence.cpu, evidence.gpu
        collateral = certificates = verdict = None
        if cpu.tee == "tdx":
            quote = tdx.parse_quote(cpu.report)
            collateral = self._pcs.collateral(quote.fmspc, quote.pck_ca)
        else:
            report = snp.parse_report(cpu.report)
            from_host = snp.parse_certificate_table(cpu.certificate_table or b"").get(report.signer)
            certificates = self._kds.certificates(report, from_host)
        if gpu and gpu.arch and gpu.devices:
            verdict = self._nras.attest(gpu.arch, gpu.devices, gpu_nonce)
        return Endorsements(tdx=collateral, snp=certificates, nras=verdict)

    def close(self) -> None:
        self._nras.close()
        self._pcs.close()
        self._kds.close()
