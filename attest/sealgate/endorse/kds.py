"""The client of AMD's Key Distribution Service."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import get_args
from urllib.parse import urlencode

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from sealgate.endorse import checks
from sealgate.endorse.allowance import Allowance
from sealgate.endorse.cache import Cache
from sealgate.endorse.config import VendorConfig
from sealgate.endorse.crl import read_chain, read_crl
from sealgate.endorse.service import Service
from sealgate.evidence import amd
from sealgate.evidence.snp import SnpProduct, SnpReport, tcb_levels
from sealgate.evidence.types import SnpCertificates

_MAX_ANSWER_BYTES = 64 << 10
_DAY = 86400
_WASTED_BURST, _WASTED_EVERY_SECONDS = 10, 300
_PRODUCTS: tuple[SnpProduct, ...] = get_args(SnpProduct)
_PRODUCTS_OF_VERSION_2: tuple[SnpProduct, ...] = ("Milan", "Genoa")

_LEVEL_PARAMETERS = {
    "fmc": "fmcSPL",
    "bootloader": "blSPL",
    "tee": "teeSPL",
    "snp": "snpSPL",
    "microcode": "ucodeSPL",
}
_DAMAGED = (
    InvalidSignature,
    KeyError,
    TypeError,
    UnsupportedAlgorithm,
    ValueError,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)


class KdsClient:
    def __init__(self, config: VendorConfig, cache: Cache) -> None:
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
        # All customers share AMD's rate limit, and a made-up report costs one request of it.
        self._wasted = Allowance(burst=_WASTED_BURST, per_second=1 / _WASTED_EVERY_SECONDS)

    def close(self) -> None:
        self._service.close()

    def certificates(self, report: SnpReport, from_host: bytes | None, customer: str = "") -> SnpCertificates:
        """The host may supply the leaf, but never the chain or the list that could revoke it."""
        if from_host and (product := _product_if_it_fits(from_host, report)):
            offered = self._with_authorities(report, from_host, product)
            # Where KDS has no other to offer, the verifier says best what is wrong with this one.
            if not _kds_can_certify(report) or _is_sound(offered, report):
                return offered
        return self._with_authorities(report, *self._vcek(report, customer))

    def _with_authorities(self, report: SnpReport, leaf: bytes, product: SnpProduct) -> SnpCertificates:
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

    def _vcek(self, report: SnpReport, customer: str) -> tuple[bytes, SnpProduct]:
        if not _kds_can_certify(report):
            cause = "a report signed by a VLEK" if report.signer == "vlek" else "a masked chip id"
            raise checks.KDS_NO_CERTIFICATE.error(
                f"a {report.signer.upper()} for the reported firmware levels", f"none, and {cause}"
            )
        # KDS certifies any levels that it is asked for, so made-up reports could fill the shelf.
        return self._vceks.get(
            f"{report.product or 'v2'}-{report.reported_tcb.hex()}-{report.chip_id.hex()}",
            lambda: self._fetch_vcek(report, customer),
            earned=lambda vcek: _has_signed(vcek[0], report),
        )

    def _fetch_vcek(self, report: SnpReport, customer: str) -> bytes:
        if customer and not self._wasted.has_left(customer):
            raise checks.KDS_OVER_QUOTA.error(
                f"at most {_WASTED_BURST} such reports, then one in {_WASTED_EVERY_SECONDS} s", "more"
            )
        for product in (report.product,) if report.product else _PRODUCTS_OF_VERSION_2:
            hardware_id = report.chip_id[:8] if product == "Turin" else report.chip_id
            levels = tcb_levels(report.reported_tcb, product)
            query = urlencode({_LEVEL_PARAMETERS[component]: level for component, level in levels.items()})
            answer = self._service.ask(f"/vcek/v1/{product}/{hardware_id.hex()}?{query}")
            if answer.status not in (400, 404):
                break
        if answer.status != 200 or not _has_signed(answer.body, report):
            self._wasted.spend(customer)
        with self._service.reading(answer, "a VCEK"):
            _read_vcek(answer.body)
        return answer.body


def _read_vcek(der: bytes) -> tuple[tuple[bytes, SnpProduct], datetime]:
    certificate = amd.load_der(der)
    return (der, _product_of(certificate)), certificate.not_valid_after_utc


def _has_signed(vcek: bytes, report: SnpReport) -> bool:
    """Decides only which certificate is worth using or keeping. The verdict is the verifier's."""
    try:
        key = amd.load_der(vcek).public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey):
            return False
        key.verify(encode_dss_signature(*report.signature), report.signed, ec.ECDSA(hashes.SHA384()))
    except _DAMAGED:
        return False
    return True


def _product_of(certificate: x509.Certificate) -> SnpProduct:
    """From the issuer, `SEV-<product>` or `SEV-VLEK-<product>`. Only known names ever go into a URL."""
    names = certificate.issuer.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    for product in _PRODUCTS:
        if any(name.value in (f"SEV-{product}", f"SEV-VLEK-{product}") for name in names):
            return product
    raise ValueError("its issuer is not that of a known product")


def _kds_can_certify(report: SnpReport) -> bool:
    return report.signer == "vcek" and any(report.chip_id)


def _product_if_it_fits(leaf: bytes, report: SnpReport) -> SnpProduct | None:
    """None if the host's certificate is unreadable, or left over from before a firmware update."""
    try:
        certificate = amd.load_der(leaf)
        product = _product_of(certificate)
        levels = tcb_levels(report.reported_tcb, product)
        fits = report.product in (None, product) and amd.certified_levels(certificate, levels) == levels
    except _DAMAGED:
        return None
    return product if fits else None


def _is_sound(offered: SnpCertificates, report: SnpReport) -> bool:
    """Whether the host's VCEK is this chip's, valid now, and under the ASK that KDS publishes today."""
    try:
        leaf = amd.load_der(offered.leaf)
        leaf.verify_directly_issued_by(x509.load_pem_x509_certificates(offered.chain.encode())[0])
        current = leaf.not_valid_before_utc <= datetime.now(UTC) <= leaf.not_valid_after_utc
    except _DAMAGED:
        return False
    return current and _has_signed(offered.leaf, report)
