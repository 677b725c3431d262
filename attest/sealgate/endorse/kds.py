"""The client of AMD's Key Distribution Service."""

import warnings
from collections.abc import Callable
from datetime import datetime
from typing import get_args
from urllib.parse import urlencode

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from sealgate.endorse import checks
from sealgate.endorse.cache import Cache
from sealgate.endorse.config import VendorConfig
from sealgate.endorse.crl import read_chain, read_crl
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
    def __init__(self, config: VendorConfig, cache: Cache) -> None:
        # Every VCEK and VLEK has serial number 0. The filter stays, as `catch_warnings` is not thread-safe.
        warnings.filterwarnings("ignore", message="Parsed a serial number", module=__name__)
        self._service = Service(
            config,
            config.kds_url,
            unreachable=checks.KDS_UNREACHABLE,
            bad_answer=checks.KDS_BAD_ANSWER,
            max_bytes=_MAX_ANSWER_BYTES,
        )
        # KDS allows about one request in 10 seconds. Only the revocation lists change.
        self._vceks = cache.shelf("snp-vcek", _read_vcek, refresh_after=30 * _DAY, limit=4096)
        self._chains = cache.shelf("snp-chain", read_chain, refresh_after=_DAY, limit=16)
        self._crls = cache.shelf("snp-crl", read_crl, refresh_after=3600, limit=16)

    def close(self) -> None:
        self._service.close()

    def certificates(self, report: SnpReport, from_host: bytes | None) -> SnpCertificates:
        """The host may supply the leaf, but never the chain or the list that could revoke it."""
        leaf, product = _usable_leaf(from_host, report) or self._vcek(report)
        name, folder = f"{product}-{report.signer}", f"/{report.signer}/v1/{product}"
        return SnpCertificates(
            leaf=leaf,
            chain=self._chains.get(
                name, lambda: self._fetch(f"{folder}/cert_chain", "a certificate chain", read_chain)
            ),
            crl=self._crls.get(name, lambda: self._fetch(f"{folder}/crl", "a revocation list", read_crl)),
        )

    def _fetch(self, path: str, what: str, read: Callable[[bytes], object]) -> bytes:
        answer = self._service.ask(path)
        with self._service.reading(answer, what):
            read(answer.body)
        return answer.body

    def _vcek(self, report: SnpReport) -> tuple[bytes, SnpProduct]:
        if report.signer != "vcek" or not any(report.chip_id):
            cause = "a report signed by a VLEK" if report.signer == "vlek" else "a masked chip id"
            raise checks.KDS_NO_CERTIFICATE.error(
                f"a {report.signer.upper()} for the reported firmware levels", f"none, and {cause}"
            )
        # KDS certifies any levels that it is asked for, so made-up reports could fill the shelf.
        return self._vceks.get(
            f"{report.product or 'v2'}-{report.reported_tcb.hex()}-{report.chip_id.hex()}",
            lambda: self._fetch_vcek(report),
            earned=lambda vcek: _has_signed(vcek[0], report),
        )

    def _fetch_vcek(self, report: SnpReport) -> bytes:
        for product in (report.product,) if report.product else _PRODUCTS_OF_VERSION_2:
            hardware_id = report.chip_id[:8] if product == "Turin" else report.chip_id
            levels = tcb_levels(report.reported_tcb, product)
            query = urlencode({_LEVELS[component][0]: level for component, level in levels.items()})
            answer = self._service.ask(f"/vcek/v1/{product}/{hardware_id.hex()}?{query}")
            if answer.status not in (400, 404):
                break
        with self._service.reading(answer, "a VCEK"):
            _read_vcek(answer.body)
        return answer.body


def _read_vcek(der: bytes) -> tuple[tuple[bytes, SnpProduct], datetime]:
    certificate = x509.load_der_x509_certificate(der)
    return (der, _product_of(certificate)), certificate.not_valid_after_utc


def _has_signed(vcek: bytes, report: SnpReport) -> bool:
    """Decides only what is worth keeping. The verdict is the verifier's."""
    try:
        key = x509.load_der_x509_certificate(vcek).public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey):
            return False
        key.verify(encode_dss_signature(*report.signature), report.signed, ec.ECDSA(hashes.SHA384()))
    except (InvalidSignature, UnsupportedAlgorithm, ValueError):
        return False
    return True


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
