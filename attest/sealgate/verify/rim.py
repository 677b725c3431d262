"""Who signed a reference manifest, and whether a report agrees with it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from lxml import etree
from signxml.algorithms import DigestAlgorithm, SignatureMethod
from signxml.exceptions import SignXMLException
from signxml.verifier import SignatureConfiguration, XMLVerifier

from sealgate.errors import raise_if_any
from sealgate.evidence.gpu import GpuReport
from sealgate.evidence.rim import Rim, parse_rim
from sealgate.evidence.roots import Roots
from sealgate.evidence.switch import SwitchReport
from sealgate.verify import certificates
from sealgate.verify import gpu_checks as checks
from sealgate.verify.ocsp import is_responder

_NVIDIA_PROFILE = SignatureConfiguration(
    location="./",
    signature_methods=frozenset({SignatureMethod.ECDSA_SHA384}),
    digest_algorithms=frozenset({DigestAlgorithm.SHA384}),
)


@dataclass(frozen=True)
class SignedRim:
    rim: Rim
    chain: list[x509.Certificate]


def read_rim(data: bytes) -> SignedRim:
    """As it reads, and not verified."""
    rim = parse_rim(data)
    with certificates.unreadable_as(checks.RIM_CHAIN):
        if not 2 <= len(rim.certificates) <= certificates.MAX_CHAIN_LENGTH:
            raise ValueError(f"{len(rim.certificates)} certificates in the manifest")
        return SignedRim(rim, [certificates.load_der(der) for der in rim.certificates])


def verify_rim(data: bytes, roots: Roots) -> SignedRim:
    """The caller judges the chain's dates and revocation."""
    chain = read_rim(data).chain
    with certificates.unreadable_as(checks.RIM_CHAIN):
        certificates.require_root(chain[-1], roots.nvidia_rim, checks.RIM_ROOT)
        raise_if_any(certificates.broken_links(chain, checks.RIM_CHAIN))
        if is_responder(chain[0]):
            raise checks.RIM_CHAIN.error("a signer of manifests", "an OCSP responder")
    config = replace(_NVIDIA_PROFILE, verification_time=chain[0].not_valid_before_utc)
    try:
        # The schema check keeps its errors in shared state, so it is not for threads.
        result = XMLVerifier().verify(data, x509_cert=chain[0], expect_config=config, validate_schema=False)
    except (
        SignXMLException,
        InvalidSignature,
        etree.LxmlError,
        ValueError,
        TypeError,
        AttributeError,
    ) as error:
        raise checks.RIM_SIGNATURE.error("a signature over this manifest", error) from None
    assert not isinstance(result, list)
    # Only what the signature covers counts, however the rest of the file was arranged.
    return SignedRim(parse_rim(result.signed_data), chain)


def mismatches(rim: Rim, report: GpuReport | SwitchReport) -> Iterator[str]:
    measured = report.measurements()
    unmeasured = report.unmeasured if isinstance(report, GpuReport) else frozenset()
    for index, allowed in sorted(rim.measurements.items()):
        if index not in unmeasured and measured.get(index) not in allowed:
            yield f"index {index}"
    for kind, minimum in rim.minimum_versions.items():
        if (found := report.opaque.security_versions.get(kind)) is None or found < minimum:
            yield f"security version {kind} ({'absent' if found is None else found}, below {minimum})"
