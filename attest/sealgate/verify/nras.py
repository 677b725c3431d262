"""NRAS's answer: NVIDIA's word that each device runs its firmware and has no revoked certificate."""

import json
from collections.abc import Iterator
from hashlib import sha256

from sealgate.documents.model import Document
from sealgate.errors import Failure, Kind, Refusal, raise_if_any
from sealgate.evidence.claims import GpuClaims, GpuDevice, SwitchDevice
from sealgate.evidence.roots import Roots
from sealgate.evidence.types import DeviceKind, NrasAnswer
from sealgate.verify import certificates
from sealgate.verify import gpu_checks as checks
from sealgate.verify.devices import architecture_of
from sealgate.verify.nras_claims import (
    BIOS_VERSION,
    DRIVER_VERSION,
    ERROR,
    VBIOS_VERSION,
    VERSIONS,
    claim_failures,
    error_failure,
)
from sealgate.verify.nras_tokens import Token, parse_keys, parse_response, signature_failures, verify_key

ISSUER = "https://nras.attestation.nvidia.com"

# A key is judged as of a token's issue time, so a token must not be able to claim a long life.
_MAX_TOKEN_SECONDS = 3600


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


def verify_nras(answer: NrasAnswer, kind: DeviceKind, *, roots: Roots, at: int, nonce: bytes) -> GpuClaims:
    """The devices that NRAS vouches for, in the order in which they were sent. No claim tells their mode."""
    overall, devices = parse_response(answer.response)
    tokens = [overall, *devices.values()]
    simulated, failures = _authenticate(tokens, answer.jwks, roots)
    failures += _envelope_failures(tokens, at)
    failures += _membership_failures(overall, devices, kind)
    failures += _verdict_failures(overall, list(devices.values()), kind, nonce)
    raise_if_any(dict.fromkeys(failures))
    ordered = [devices[name] for name in _names(kind, len(devices))]
    return _claims(ordered, kind, simulated=simulated).model_copy(update={"verifier": "nras"})


def unverified_claims(response: str, kind: DeviceKind) -> GpuClaims:
    """What an answer says, to show beside a refusal."""
    return _claims(list(parse_response(response)[1].values()), kind, simulated=False)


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


def _names(kind: DeviceKind, count: int) -> list[str]:
    return [f"{kind}-{index}" for index in range(count)]


def _membership_failures(overall: Token, devices: dict[str, Token], kind: DeviceKind) -> Iterator[Failure]:
    digests = overall.claims.get("submods")
    if not isinstance(digests, dict) or not digests or digests.keys() != set(_names(kind, len(digests))):
        named = sorted(digests) if isinstance(digests, dict) else digests
        yield checks.NRAS_DEVICES.failure(f"an overall token for {kind}-0 and up", named)
    elif devices.keys() != digests.keys():
        yield checks.NRAS_DEVICES.failure(f"tokens for {sorted(digests)}", sorted(devices))
    else:
        for name, token in devices.items():
            digest = ["DIGEST", ["SHA-256", sha256(token.compact.encode()).hexdigest()]]
            if digests[name] != digest:
                yield checks.NRAS_DIGEST.failure(f"{name}: {digests[name]}", digest)
    ueids = [ueid for token in devices.values() if isinstance(ueid := token.claims.get("ueid"), str)]
    if len(set(ueids)) != len(ueids):
        yield checks.GPU_DUPLICATE.failure(f"{len(ueids)} different devices", len(set(ueids)))


def _verdict_failures(
    overall: Token, devices: list[Token], kind: DeviceKind, nonce: bytes
) -> Iterator[Failure]:
    # A device that NRAS rejects outright gets a token with nothing but the error.
    judged = [token for token in devices if token.claims.get(ERROR) is None]
    for token in (overall, *judged):
        if _nonce_of(token) != nonce:
            yield checks.NRAS_NONCE.failure(nonce, token.claims.get("eat_nonce"))

    version = overall.claims.get("x-nvidia-ver")
    causes = [error_failure(token) for token in devices if token not in judged]
    if version in VERSIONS:
        causes += [failure for token in judged for failure in claim_failures(token, kind, str(version))]
    else:
        yield checks.NRAS_CLAIMS_VERSION.failure(", ".join(VERSIONS), version)
    yield from causes
    result = overall.claims.get("x-nvidia-overall-att-result")
    if result is not True and not causes:
        yield checks.NRAS_RESULT.failure("an overall result of true", json.dumps(result))


def _nonce_of(token: Token) -> bytes | None:
    try:
        return bytes.fromhex(token.claims["eat_nonce"])
    except (KeyError, TypeError, ValueError):
        return None


def _claims(tokens: list[Token], kind: DeviceKind, *, simulated: bool) -> GpuClaims:
    named = [token.claims for token in tokens if "ueid" in token.claims]
    if kind == "SWITCH":
        switches = (
            SwitchDevice(ueid=str(each["ueid"]), bios_version=str(each.get(BIOS_VERSION, "")).upper())
            for each in named
        )
        return GpuClaims(simulated=simulated, devices=(), switches=tuple(switches))
    architectures = {architecture_of(str(token.claims.get("hwmodel"))) for token in tokens}
    return GpuClaims(
        simulated=simulated,
        arch=architectures.pop() if len(architectures) == 1 else None,
        devices=tuple(
            GpuDevice(
                ueid=str(each["ueid"]),
                driver_version=str(each.get(DRIVER_VERSION, "")),
                vbios_version=str(each.get(VBIOS_VERSION, "")),
            )
            for each in named
        ),
    )
