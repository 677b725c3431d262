"""The client of NVIDIA's Remote Attestation Service."""

import base64
import json
import math
import threading
import time
from datetime import UTC, datetime
from typing import Any

from cryptography import x509
from jwt.utils import base64url_decode

from sealgate.endorse import checks, gpu_checks
from sealgate.endorse.config import VendorConfig
from sealgate.endorse.recent import Recent
from sealgate.endorse.service import Service
from sealgate.endorse.service_key import authorization
from sealgate.errors import Failure, Refusal, refusal
from sealgate.evidence.spdm import parse_signed_report
from sealgate.evidence.types import DeviceEvidence, GpuArch, NrasAnswer

_CLAIMS_VERSIONS = {"v3": "2.0", "v4": "3.0"}
_ERROR = "x-nvidia-error-details"
# Signed errors that come with HTTP 200: NRAS itself, its OCSP service, its signer or its RIM service failed.
_TRANSIENT_CODES = (5000, 5001, 5005, 5008)
_RETRY_PAUSES = (0.25, 0.75)
_RETRY_WINDOW_SECONDS = 10
_MAX_ANSWER_BYTES = 8 << 20  # the key set is the largest, at about 0.5 MiB
_MAX_TOKENS_BYTES = 1 << 20  # eight GPUs need about 25 KiB

_Jwk = dict[str, Any]


class NrasClient:
    def __init__(self, config: VendorConfig) -> None:
        self._api = config.nras_api
        self._headers = authorization(config, config.nras_url)
        self._service = Service(
            config,
            config.nras_url,
            unreachable=checks.NRAS_UNREACHABLE,
            bad_answer=checks.NRAS_BAD_ANSWER,
            max_bytes=_MAX_ANSWER_BYTES,
        )
        self._keys: Recent[_Jwk] = Recent(max_age=3600, max_entries=64)
        self._turn_to_fetch = threading.Lock()
        self._failed_fetch: tuple[float, tuple[Failure, ...]] = -math.inf, ()  # when it ended, and how

    def close(self) -> None:
        self._service.close()

    def attest_gpus(self, arch: GpuArch, devices: tuple[DeviceEvidence, ...], nonce: bytes) -> NrasAnswer:
        """NRAS's signed verdict, good or bad, with the keys that signed it."""
        # Claims 4.0 only where they are needed: the older versions are the ones that are known from life.
        versioned = any(map(_has_versioned_opaque_data, devices))
        if versioned and self._api == "v3":
            raise gpu_checks.NRAS_API.error("v4", self._api)
        version = "4.0" if versioned else _CLAIMS_VERSIONS[self._api]
        return self._attest("gpu", arch.upper(), version, devices, nonce)

    def attest_switches(self, devices: tuple[DeviceEvidence, ...], nonce: bytes) -> NrasAnswer:
        return self._attest("switch", "LS10", _CLAIMS_VERSIONS[self._api], devices, nonce)

    def _attest(
        self, route: str, arch: str, version: str, devices: tuple[DeviceEvidence, ...], nonce: bytes
    ) -> NrasAnswer:
        request = {
            "nonce": nonce.hex(),
            "arch": arch,
            "evidence_list": [
                {
                    "evidence": base64.b64encode(device.report).decode(),
                    "certificate": base64.b64encode(device.certificates).decode(),
                }
                for device in devices
            ],
            "claims_version": version,
        }
        last_start = time.monotonic() + _RETRY_WINDOW_SECONDS
        for pause in (*_RETRY_PAUSES, None):
            answer = self._service.ask(f"/{self._api}/attest/{route}", json=request, headers=self._headers)
            with self._service.reading(answer, "signed tokens"):
                if len(answer.body) > _MAX_TOKENS_BYTES:
                    raise ValueError(f"more than {_MAX_TOKENS_BYTES:,} bytes")
                response = answer.body.decode()
                key_ids, transient = _skim(response)
            if not transient or pause is None or time.monotonic() + pause > last_start:
                break
            time.sleep(pause)
        return NrasAnswer(response=response, jwks=json.dumps({"keys": self._signing_keys(key_ids)}))

    def _signing_keys(self, key_ids: set[str]) -> list[_Jwk]:
        """A key that NRAS does not publish is left out, and the verifier then refuses its tokens."""
        keys, asked_at = self._known(key_ids), time.monotonic()
        if keys.keys() != key_ids:
            # Those who waited for a fetch share its keys, or its failure.
            with self._turn_to_fetch:
                keys = self._known(key_ids)
                if keys.keys() != key_ids:
                    failed_at, failures = self._failed_fetch
                    if failed_at > asked_at:
                        raise refusal(failures)
                    keys |= self._fetch_keys(key_ids)
        return [keys[key_id] for key_id in sorted(keys)]

    def _known(self, key_ids: set[str]) -> dict[str, _Jwk]:
        return {key_id: key for key_id in key_ids if (key := self._keys.get(key_id))}

    def _fetch_keys(self, key_ids: set[str]) -> dict[str, _Jwk]:
        try:
            answer = self._service.ask("/.well-known/jwks.json")
            with self._service.reading(answer, "a key set"):
                keys = {key["kid"]: key for key in json.loads(answer.body)["keys"] if key["kid"] in key_ids}
                for key_id, key in keys.items():
                    self._keys.put(key_id, key, _valid_until(key))
        except Refusal as error:
            self._failed_fetch = time.monotonic(), error.failures
            raise
        return keys


def _has_versioned_opaque_data(device: DeviceEvidence) -> bool:
    try:
        return parse_signed_report(device.report).opaque.versioned
    except Refusal:
        return False  # the verifier says what is wrong, once the CPU's report has been checked


def _skim(response: str) -> tuple[set[str], bool]:
    """The ids of its keys, and whether it has errors that are all worth another try."""
    match json.loads(response):
        case [["JWT", str(overall)], dict(devices)]:
            tokens = [_unverified(token) for token in (overall, *devices.values())]
            errors = [details for _, claims in tokens if (details := claims.get(_ERROR))]
            transient = all(
                isinstance(each, dict) and each.get("code") in _TRANSIENT_CODES for each in errors
            )
            return {key_id for key_id, _ in tokens}, bool(errors) and transient
    raise ValueError("not a token bundle")


def _unverified(token: object) -> tuple[str, dict[str, Any]]:
    """Its key id and claims. PyJWT's own reader looks at each character in Python; the verifier uses that."""
    match [json.loads(base64url_decode(part)) for part in str(token).split(".")[:2]]:
        case [{"kid": str(key_id)}, dict(claims)]:
            return key_id, claims
    raise ValueError("not a token with a key id")


def _valid_until(key: _Jwk) -> datetime:
    chain = [x509.load_der_x509_certificate(base64.b64decode(entry)) for entry in key.get("x5c", ())]
    return min((certificate.not_valid_after_utc for certificate in chain), default=datetime.now(UTC))
