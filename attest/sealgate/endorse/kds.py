"""The client of AMD's Key Distribution Service."""

import warnings
from typing import get_args
from urllib.parse import urlencode

from cryptography import x509
from cryptography.hazmat import asn1

from sealgate.endorse import checks
from sealgate.endorse.cache import Cache
from sealgate.endorse.crl import read_crl
from sealgate.endorse.service import Service
from sealgate.evidence.snp import SnpProduct, SnpReport, tcb_levels
from sealgate.evidence.types import SnpCertificates

_MAX_ANSWER_BYTES = 64 << 10
_DAY = 86400
_PRODUCTS: tuple[SnpProduct, ...] = get_args(SnpProduct)
_PRODUCTS_OF_VERSION_2: tuple[SnpProduct, ...] = ("Milan", "Genoa")

# For each component: KDS's query parameter, and the extension that states it in a certificate.
_LEVELS = {
    "fmc": ("fmcSPL", "1.3.6.1.4.1.3704.1.3.9"),
    "bootloader": ("blSPL", "1.3.6.1.4.1.3704.1.3.1"),
    "tee": ("teeSPL", "1.3.6.1.4.1.3704.1.3.2"),
    "snp": ("snpSPL", "1.3.6.1.4.1.3704.1.3.3"),
    "microcode": ("ucodeSPL", "1.3.6.1.4.1.3704.1.3.8"),
}


class KdsClient:
    def __init__(self, url: str) -> None:
        # Every VCEK and VLEK has serial number 0. The filter stays, as `catch_warnings` is not thread-safe.
        warnings.filterwarnings("ignore", message="Parsed a serial number", module=__name__)
        self._service = Service(
            url,
            unreachable=checks.KDS_UNREACHABLE,
            bad_answer=checks.KDS_BAD_ANSWER,
            max_bytes=_MAX_ANSWER_BYTES,
        )
        # KDS allows about one request in 10 seconds. Only the revocation lists change.
        self._vceks: Cache[tuple[bytes, SnpProduct]] = Cache(max_age=30 * _DAY, max_entries=1024)
        self._chains: Cache[str] = Cache(max_age=_DAY, max_entries=8)
        self._crls: Cache[bytes] = Cache(max_age=3600, max_entries=8)

    def close(self) -> None:
        self._service.close()

    def certificates(self, report: SnpReport, from_host: bytes | None) -> SnpCertificates:
        """The host may supply the leaf, but never the chain or the list that could revoke it."""
        leaf, product = _usable_leaf(from_host, report) or self._vcek(report)
        folder = f"/{report.signer}/v1/{product}"
        return SnpCertificates(leaf=leaf, chain=self._chain(folder), crl=self._crl(folder))

    def _vcek(self, report: SnpReport) -> tuple[bytes, SnpProduct]:
        if report.signer != "vcek" or not any(report.chip_id):
            cause = "a report signed by a VLEK" if report.signer == "vlek" else "a masked chip id"
            raise checks.KDS_NO_CERTIFICATE.error(
                f"a {report.signer.upper()} for the reported firmware levels", f"none, and {cause}"
            )
        key = (report.product, report.chip_id, report.reported_tcb)
        if cached := self._vceks.get(key):
            return cached
        for product in (report.product,) if report.product else _PRODUCTS_OF_VERSION_2:
            hardware_id = report.chip_id[:8] if product == "Turin" else report.chip_id
            levels = tcb_levels(report.reported_tcb, product)
            query = urlencode({_LEVELS[component][0]: level for component, level in levels.items()})
            answer = self._service.ask(f"/vcek/v1/{product}/{hardware_id.hex()}?{query}")
            if answer.status not in (400, 404):
                break
        with self._service.reading(answer, "a VCEK"):
            certificate = x509.load_der_x509_certificate(answer.body)
            found = answer.body, _product_of(certificate)
        self._vceks.put(key, found, certificate.not_valid_after_utc)
        return found

    def _chain(self, folder: str) -> str:
        if cached := self._chains.get(folder):
            return cached
        answer = self._service.ask(f"{folder}/cert_chain")
        with self._service.reading(answer, "a certificate chain"):
            chain = answer.body.decode()
            until = min(entry.not_valid_after_utc for entry in x509.load_pem_x509_certificates(answer.body))
        self._chains.put(folder, chain, until)
        return chain

    def _crl(self, folder: str) -> bytes:
        if cached := self._crls.get(folder):
            return cached
        answer = self._service.ask(f"{folder}/crl")
        with self._service.reading(answer, "a revocation list"):
            crl, until = read_crl(answer.body)
        self._crls.put(folder, crl, until)
        return crl


def _product_of(certificate: x509.Certificate) -> SnpProduct:
    """From the issuer, `SEV-<product>` or `SEV-VLEK-<product>`. Only known names ever go into a URL."""
    names = certificate.issuer.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    for product in _PRODUCTS:
        if any(name.value in (f"SEV-{product}", f"SEV-VLEK-{product}") for name in names):
            return product
    raise ValueError("its issuer is not that of a known product")


def _usable_leaf(leaf: bytes | None, report: SnpReport) -> tuple[bytes, SnpProduct] | None:
    """The host's certificate, unless it is damaged or left over from before a firmware update."""
    if not leaf:
        return None
    try:
        certificate = x509.load_der_x509_certificate(leaf)
        product = _product_of(certificate)
        stated = {
            extension.oid.dotted_string: extension.value.value
            for extension in certificate.extensions
            if isinstance(extension.value, x509.UnrecognizedExtension)
        }
    except (
        ValueError,
        TypeError,
        x509.InvalidVersion,
        x509.DuplicateExtension,
        x509.UnsupportedGeneralNameType,
    ):
        return None
    levels = tcb_levels(report.reported_tcb, product)
    current = all(stated.get(_LEVELS[name][1]) == asn1.encode_der(level) for name, level in levels.items())
    return (leaf, product) if current else None
