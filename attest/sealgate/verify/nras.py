"""NRAS's answer: NVIDIA's word that each GPU runs its firmware and has no revoked certificate."""

import json
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from sealgate.documents.model import Document
from sealgate.errors import Failure, Kind, Refusal, raise_if_any
from sealgate.evidence.claims import GpuClaims, GpuDevice
from sealgate.evidence.roots import Roots
from sealgate.evidence.types import GpuArch, NrasAnswer
from sealgate.verify import certificates, checks
from sealgate.verify.nras_tokens import Token, parse_keys, parse_response, signature_failures, verify_key

ISSUER = "https://nras.attestation.nvidia.com"

# A key is judged as of a token's issue time, so a token must not be able to claim a long life.
_MAX_TOKEN_SECONDS = 3600

_GPU = "x-nvidia-gpu-"
_DRIVER_VERSION, _VBIOS_VERSION = f"{_GPU}driver-version", f"{_GPU}vbios-version"
_TEXT_CLAIMS = ("ueid", "hwmodel", _DRIVER_VERSION, _VBIOS_VERSION)
_ARCHITECTURES: dict[str, GpuArch] = {"GH": "hopper", "GB": "blackwell"}

# Error codes that fault NVIDIA's own services or records, or the request, and not the evidence.
_NO_VERDICT_CODES = (4019, 5000, 5001, 5003, 5005, 5008, 5009)


def _true(*names: str) -> dict[str, object]:
    return {_GPU + name: True for name in names}


_RIMS = ("driver-rim", "vbios-rim")
_RIM_STEPS = ("fetched", "schema-validated", "signature-verified", "measurements-available")
_GOOD_CHAIN = {"x-nvidia-cert-status": "valid", "x-nvidia-cert-ocsp-status": "good"}
_IN_EVERY_VERSION = {
    "secboot": True,
    "dbgstat": "disabled",
    "oemid": "5703",
    **_true("arch-check", "vbios-index-no-conflict"),
    **_true(*(f"attestation-report-{step}" for step in ("parsed", "nonce-match", "signature-verified"))),
    **_true(*(f"{rim}-{step}" for rim in _RIMS for step in _RIM_STEPS)),
}
_REQUIRED_CLAIMS: dict[str, dict[str, object]] = {
    "2.0": {
        **_IN_EVERY_VERSION,
        **_true("attestation-report-cert-chain-validated", *(f"{rim}-cert-validated" for rim in _RIMS)),
    },
    "3.0": {
        **_IN_EVERY_VERSION,
        **_true("attestation-report-cert-chain-fwid-match", *(f"{rim}-version-match" for rim in _RIMS)),
        **{f"{_GPU}{signed}-cert-chain": _GOOD_CHAIN for signed in ("attestation-report", *_RIMS)},
    },
}


class Summary(Document):
    """An answer's overall token, for people to read."""

    issuer: str
    claims_version: str
    overall_result: bool
    nonce: str
    kid: str
    not_before: int
    expires_at: int
    hardware_models: tuple[str, ...]


def verify_nras(answer: NrasAnswer, *, roots: Roots, at: int, nonce: bytes) -> GpuClaims:
    """The GPUs that NRAS vouches for, in the order in which they were sent. No claim tells their mode."""
    overall, devices = parse_response(answer.response)
    tokens = [overall, *devices.values()]
    simulated, failures = _authenticate(tokens, answer.jwks, roots)
    failures += _envelope_failures(tokens, at)
    failures += _membership_failures(overall, devices)
    failures += _verdict_failures(overall, list(devices.values()), nonce)
    raise_if_any(dict.fromkeys(failures))
    return _claims([devices[name] for name in _names(len(devices))], simulated=simulated)


def unverified_claims(response: str) -> GpuClaims:
    """What an answer says, to show beside a refusal."""
    return _claims(list(parse_response(response)[1].values()), simulated=False)


def summary(response: str) -> Summary:
    overall, devices = parse_response(response)
    models = {str(token.claims["hwmodel"]) for token in devices.values() if "hwmodel" in token.claims}
    return Summary(
        issuer=str(overall.claims.get("iss", "")),
        claims_version=str(overall.claims.get("x-nvidia-ver", "")),
        overall_result=overall.claims.get("x-nvidia-overall-att-result") is True,
        nonce=str(overall.claims.get("eat_nonce", "")),
        kid=overall.kid,
        not_before=overall.not_before,
        expires_at=overall.expires_at,
        hardware_models=tuple(sorted(models)),
    )


def stated_nonce(response: str) -> bytes:
    """The nonce that an answer names, for a caller that expects none in particular."""
    if (nonce := _nonce_of(parse_response(response)[0])) is None:
        raise checks.NRAS_NONCE.error("a nonce in the overall token", "none")
    return nonce


def _authenticate(tokens: list[Token], jwks: str, roots: Roots) -> tuple[bool, list[Failure]]:
    keys = parse_keys(jwks)
    simulated, failures = False, list[Failure]()
    for kid in dict.fromkeys(token.kid for token in tokens):
        if kid not in keys:
            raise checks.NRAS_UNKNOWN_KEY.error(kid, f"{len(keys)} other keys")
        signed = [token for token in tokens if token.kid == kid]
        failures += signature_failures(signed, keys[kid])
        try:
            simulated |= verify_key(keys[kid], roots, max(token.issued_at for token in signed))
        except Refusal as refused:
            if refused.kind is Kind.COULD_NOT_CHECK and not failures:
                raise  # what a key says out of its time must not count as genuine but not allowed
            failures += refused.failures
    return simulated, failures


def _envelope_failures(tokens: list[Token], at: int) -> Iterator[Failure]:
    for token in tokens:
        if token.claims.get("iss") != ISSUER:
            yield checks.NRAS_ISSUER.failure(ISSUER, token.claims.get("iss"))
        start = max(token.not_before, token.issued_at)
        end = min(token.expires_at, token.issued_at + _MAX_TOKEN_SECONDS) - 1
        yield from certificates.outside_period("an answer", start, end, at, checks.NRAS_VALIDITY)


def _names(count: int) -> list[str]:
    return [f"GPU-{index}" for index in range(count)]


def _membership_failures(overall: Token, devices: dict[str, Token]) -> Iterator[Failure]:
    digests = overall.claims.get("submods")
    if not isinstance(digests, dict) or not digests or digests.keys() != set(_names(len(digests))):
        named = sorted(digests) if isinstance(digests, dict) else digests
        yield checks.NRAS_DEVICES.failure("an overall token for GPU-0 and up", named)
    elif devices.keys() != digests.keys():
        yield checks.NRAS_DEVICES.failure(f"tokens for {sorted(digests)}", sorted(devices))
    else:
        for name, token in devices.items():
            digest = ["DIGEST", ["SHA-256", sha256(token.compact.encode()).hexdigest()]]
            if digests[name] != digest:
                yield checks.NRAS_DIGEST.failure(f"{name}: {digests[name]}", digest)
    ueids = [ueid for token in devices.values() if isinstance(ueid := token.claims.get("ueid"), str)]
    if len(set(ueids)) != len(ueids):
        yield checks.GPU_DUPLICATE.failure(f"{len(ueids)} different GPUs", len(set(ueids)))


def _verdict_failures(overall: Token, devices: list[Token], nonce: bytes) -> Iterator[Failure]:
    # A device that NRAS rejects outright gets a token with nothing but the error.
    judged = [token for token in devices if token.claims.get("x-nvidia-error-details") is None]
    for token in (overall, *judged):
        if _nonce_of(token) != nonce:
            yield checks.NRAS_NONCE.failure(nonce, token.claims.get("eat_nonce"))

    version = overall.claims.get("x-nvidia-ver")
    required = _REQUIRED_CLAIMS.get(version) if isinstance(version, str) else None
    if required is None:
        yield checks.NRAS_CLAIMS_VERSION.failure(" or ".join(_REQUIRED_CLAIMS), version)
    causes = [_error_failure(token) for token in devices if token not in judged]
    causes += [failure for token in judged if required for failure in _claim_failures(token, required)]
    yield from causes
    result = overall.claims.get("x-nvidia-overall-att-result")
    if result is not True and not causes:
        yield checks.NRAS_RESULT.failure("an overall result of true", json.dumps(result))


def _nonce_of(token: Token) -> bytes | None:
    try:
        return bytes.fromhex(token.claims["eat_nonce"])
    except (KeyError, TypeError, ValueError):
        return None


def _error_failure(token: Token) -> Failure:
    details = token.claims["x-nvidia-error-details"]
    if not isinstance(details, dict):
        return checks.NRAS_RESULT.failure("no error", details)
    check = checks.NRAS_NO_VERDICT if details.get("code") in _NO_VERDICT_CODES else checks.NRAS_RESULT
    return check.failure("no error", " ".join(str(details.get(key)) for key in ("code", "message")))


def _claim_failures(token: Token, required: dict[str, object]) -> Iterator[Failure]:
    claims = token.claims
    if claims.get("measres") != "success":
        versions = f"driver {claims.get(_DRIVER_VERSION)}, VBIOS {claims.get(_VBIOS_VERSION)}"
        yield checks.NRAS_MEASUREMENTS.failure(
            "success", f"{token.name}: {claims.get('measres')} ({versions})"
        )
    wrong = [name for name, wanted in required.items() if not _holds(claims.get(name), wanted)]
    wrong += [name for name in _TEXT_CLAIMS if not isinstance(claims.get(name), str)]
    if claims.get("x-nvidia-attestation-warning") is not None:
        wrong.append("x-nvidia-attestation-warning")
    if claims.get("dbgstat") == "enabled":
        wrong.remove("dbgstat")
        yield checks.GPU_DEVTOOLS.failure("dbgstat disabled", f"{token.name}: enabled")
    if wrong:
        found = ", ".join(f"{name} = {json.dumps(claims.get(name))}" for name in wrong)
        yield checks.NRAS_CLAIM.failure("the values of a sound GPU", f"{token.name}: {found}")


def _holds(found: Any, wanted: object) -> bool:
    """Types count, since 1 == True. Claims that are not asked for may be added."""
    if not isinstance(wanted, dict):
        return type(found) is type(wanted) and found == wanted
    return (
        isinstance(found, dict)
        and all(_holds(found.get(name), value) for name, value in wanted.items())
        and found.get("x-nvidia-cert-revocation-reason") is None
    )


def _claims(tokens: list[Token], *, simulated: bool) -> GpuClaims:
    # `hwmodel` has been "GH100", "GH100 A01 GSP BROM" and "GB20X": only its start is stable.
    architectures = {_ARCHITECTURES.get(str(token.claims.get("hwmodel"))[:2]) for token in tokens}
    return GpuClaims(
        simulated=simulated,
        arch=architectures.pop() if len(architectures) == 1 else None,
        devices=tuple(
            GpuDevice(
                ueid=str(token.claims["ueid"]),
                driver_version=str(token.claims.get(_DRIVER_VERSION, "")),
                vbios_version=str(token.claims.get(_VBIOS_VERSION, "")),
            )
            for token in tokens
            if "ueid" in token.claims
        ),
    )
