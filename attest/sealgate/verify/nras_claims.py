"""What NRAS must say of one device, in each version of its claims, and what its error codes mean."""

import json
from collections.abc import Iterator
from typing import Any

from sealgate.errors import Check, Failure
from sealgate.evidence.types import DeviceKind
from sealgate.verify import gpu_checks as checks
from sealgate.verify.nras_tokens import Token

DRIVER_VERSION, VBIOS_VERSION = "x-nvidia-gpu-driver-version", "x-nvidia-gpu-vbios-version"
BIOS_VERSION = "x-nvidia-switch-bios-version"
ERROR = "x-nvidia-error-details"
VERSIONS = ("2.0", "3.0", "4.0")

_FIRMWARE: dict[DeviceKind, tuple[str, ...]] = {
    "GPU": (DRIVER_VERSION, VBIOS_VERSION),
    "SWITCH": (BIOS_VERSION,),
}
_RIMS: dict[DeviceKind, tuple[str, ...]] = {"GPU": ("driver-rim", "vbios-rim"), "SWITCH": ("bios-rim",)}
_RIM_STEPS = ("fetched", "schema-validated", "signature-verified", "measurements-available")
_WARNING = "x-nvidia-attestation-warning"
_CERT_STATUS, _OCSP_STATUS = "x-nvidia-cert-status", "x-nvidia-cert-ocsp-status"
_GOOD_CHAIN = {_CERT_STATUS: "valid", _OCSP_STATUS: "good"}
_TRUE_IF_STATED = ("x-nvidia-cert-ocsp-response-valid", "x-nvidia-cert-ocsp-nonce-matches")
_MISMATCHES = ("x-nvidia-mismatch-measurement-records", "x-nvidia-mismatch-opaque-data-records")

_CODES: dict[Check, tuple[int, ...]] = {
    checks.NRAS_RESULT: (4005, 4006, 4007, 4010, 4013, 4014, 4016, 5006, 5007),
    checks.NRAS_REVOKED: (5002,),
    checks.NRAS_ARCHITECTURE: (4012, 4017, 4018),
    checks.NRAS_REQUEST: (4001, 4002, 4003, 4004, 4019),
    checks.NRAS_RIM_MISSING: (5009,),
    checks.NRAS_RECORDS: (4008, 4009, 4011, 4015, 4020, 4021, 5003, 5010, 5011, 5012, 5013, 5014),
    checks.NRAS_NO_VERDICT: (5000, 5001, 5005, 5008),
}


def error_failure(token: Token) -> Failure:
    """A code that is not known counts against the device."""
    details = token.claims[ERROR]
    if not isinstance(details, dict):
        return checks.NRAS_RESULT.failure("no error", details)
    check = next(
        (check for check, codes in _CODES.items() if details.get("code") in codes), checks.NRAS_RESULT
    )
    return check.failure("no error", " ".join(str(details.get(key)) for key in ("code", "message")))


def _required(kind: DeviceKind, version: str) -> dict[str, object]:
    rims = _RIMS[kind]
    true = ["arch-check", *(f"{rim}-{step}" for rim in rims for step in _RIM_STEPS)]
    true += (f"attestation-report-{step}" for step in ("parsed", "nonce-match", "signature-verified"))
    chains = []
    if version == "2.0":
        true += ("attestation-report-cert-chain-validated", *(f"{rim}-cert-validated" for rim in rims))
    else:
        true += ("attestation-report-cert-chain-fwid-match", *(f"{rim}-version-match" for rim in rims))
        chains = [f"{signed}-cert-chain" for signed in ("attestation-report", *rims)]
    required: dict[str, object] = {"secboot": True, "dbgstat": "disabled"}
    if kind == "GPU":
        required |= {"oemid": "5703", _named(kind, "vbios-index-no-conflict"): True}
    required |= {_named(kind, name): True for name in true}
    return required | {_named(kind, name): _GOOD_CHAIN for name in chains}


def _named(kind: DeviceKind, claim: str) -> str:
    return f"x-nvidia-{kind.lower()}-{claim}"


def claim_failures(token: Token, kind: DeviceKind, version: str) -> Iterator[Failure]:
    claims = token.claims
    firmware = ", ".join(str(claims.get(name)) for name in _FIRMWARE[kind])
    required = _required(kind, version)
    wrong = [name for name, wanted in required.items() if not _holds(claims.get(name), wanted)]
    wrong += [name for name in ("ueid", "hwmodel", *_FIRMWARE[kind]) if not isinstance(claims.get(name), str)]
    if claims.get(_WARNING) is not None:
        wrong.append(_WARNING)

    causes = {
        name: check.failure("a valid chain", f"{token.name} ({firmware}): {_shown(claims, [name])}")
        for name in wrong
        if required.get(name) is _GOOD_CHAIN and (check := _chain_fault(claims.get(name)))
    }
    yield from causes.values()
    unfetched = [rim for rim in _RIMS[kind] if claims.get(_named(kind, f"{rim}-fetched")) is False]
    if unfetched:
        yield checks.NRAS_RIM_MISSING.failure("a manifest", f"no {' or '.join(unfetched)} for {firmware}")
        # With nothing to compare with, a false claim about the firmware means no tampering.
        own = (_named(kind, "attestation-report-"), _named(kind, "arch-check"))
        wrong = [name for name in wrong if name.startswith(own)]
    # NRAS stopped at a cause that refuses the device already. What it did not reach is null.
    stopped = bool(causes or unfetched)
    if stopped:
        wrong = [name for name in wrong if name not in causes and not _is_null(claims.get(name))]

    records = [claims[name] for name in _MISMATCHES if claims.get(name) not in (None, [])]
    matched = claims.get("measres") == "success" or (stopped and claims.get("measres") is None)
    if not unfetched and (records or not matched):
        details = "".join(f"; {json.dumps(each)}" for each in records)
        observed = f"{token.name}: {claims.get('measres')} ({firmware}){details}"
        yield checks.NRAS_MEASUREMENTS.failure("success", observed)
    if "dbgstat" in wrong and claims.get("dbgstat") == "enabled":
        wrong.remove("dbgstat")
        yield checks.GPU_DEVTOOLS.failure("dbgstat disabled", f"{token.name}: enabled")
    if wrong:
        observed = f"{token.name}: {_shown(claims, wrong)}"
        yield checks.NRAS_CLAIM.failure("the values of a sound device", observed)


def _shown(claims: dict[str, Any], names: list[str]) -> str:
    return ", ".join(f"{name} = {json.dumps(claims.get(name))}" for name in names)


def _chain_fault(chain: object) -> Check | None:
    """The checks that the error codes for the same faults lead to."""
    if not isinstance(chain, dict):
        return None
    states = chain.get(_CERT_STATUS), chain.get(_OCSP_STATUS)
    if "revoked" in states:
        return checks.NRAS_REVOKED
    return checks.NRAS_RECORDS if "unknown" in states or "expired" in states else None


def _is_null(found: object) -> bool:
    return found is None or (isinstance(found, dict) and all(value is None for value in found.values()))


def _holds(found: Any, wanted: object) -> bool:
    """Types count, since 1 == True. Claims that are not asked for may be added."""
    if not isinstance(wanted, dict):
        return type(found) is type(wanted) and found == wanted
    return (
        isinstance(found, dict)
        and all(_holds(found.get(name), value) for name, value in wanted.items())
        and found.get("x-nvidia-cert-revocation-reason") is None
        and all(found.get(name) is None or found[name] is True for name in _TRUE_IF_STATED)
    )
