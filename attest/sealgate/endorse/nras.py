"""The client of NVIDIA's Remote Attestation Service."""

import base64
import json
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jwt
from cryptography import x509

from sealgate.documents.files import read_text
from sealgate.endorse import checks
from sealgate.endorse.config import VendorConfig
from sealgate.endorse.recent import Recent
from sealgate.endorse.service import Service
from sealgate.errors import InputError
from sealgate.evidence.types import DeviceEvidence, GpuArch, NrasAnswer

_CLAIMS_VERSION = "3.0"
_MAX_ANSWER_BYTES = 8 << 20  # the key set is the largest, at about 0.5 MiB
_MAX_TOKENS_BYTES = 1 << 20  # eight GPUs need about 25 KiB

_Jwk = dict[str, Any]


class NrasClient:
    def __init__(self, config: VendorConfig) -> None:
        service_key_file = config.nras_service_key_file
        self._headers = {"Authorization": f"Bearer {_read_key(service_key_file)}"} if service_key_file else {}
        self._service = Service(
            config,
            config.nras_url,
            unreachable=checks.NRAS_UNREACHABLE,
            bad_answer=checks.NRAS_BAD_ANSWER,
            max_bytes=_MAX_ANSWER_BYTES,
        )
        self._keys: Recent[_Jwk] = Recent(max_age=3600, max_entries=64)

    def close(self) -> None:
        self._service.close()

    def attest(self, arch: GpuArch, devices: tuple[DeviceEvidence, ...], nonce: bytes) -> NrasAnswer:
        """NRAS's signed verdict, good or bad, with the keys that signed it."""
        request = {
            "nonce": nonce.hex(),
            "arch": arch.upper(),
            "evidence_list": [
                {
                    "evidence": base64.b64encode(device.report).decode(),
                    "certificate": base64.b64encode(device.certificates).decode(),
                }
                for device in devices
            ],
            "claims_version": _CLAIMS_VERSION,
        }
        answer = self._service.ask("/v4/attest/gpu", json=request, headers=self._headers)
        with self._service.reading(answer, "signed tokens"):
            if len(answer.body) > _MAX_TOKENS_BYTES:
                raise ValueError(f"more than {_MAX_TOKENS_BYTES:,} bytes")
            response = answer.body.decode()
            key_ids = _key_ids(response)
        return NrasAnswer(response=response, jwks=json.dumps({"keys": self._signing_keys(key_ids)}))

    def _signing_keys(self, key_ids: set[str]) -> list[_Jwk]:
        """A key that NRAS does not publish is left out, and the verifier then refuses its tokens."""
        keys = {key_id: key for key_id in key_ids if (key := self._keys.get(key_id))}
        if keys.keys() != key_ids:
            answer = self._service.ask("/.well-known/jwks.json")
            with self._service.reading(answer, "a key set"):
                for key in json.loads(answer.body)["keys"]:
                    if key["kid"] in key_ids:
                        keys[key["kid"]] = key
                        self._keys.put(key["kid"], key, _valid_until(key))
        return [keys[key_id] for key_id in sorted(keys)]


def _read_key(path: Path) -> str:
    key = read_text(path, limit=8192).strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"{path} must hold the NRAS service key and nothing else, on one line")
    return key


def _key_ids(response: str) -> set[str]:
    match json.loads(response):
        case [["JWT", str(overall)], dict(devices)]:
            try:
                return {jwt.get_unverified_header(token)["kid"] for token in (overall, *devices.values())}
            except jwt.PyJWTError as error:
                raise ValueError(str(error)) from None
    raise ValueError("not a token bundle")


def _valid_until(key: _Jwk) -> datetime:
    chain = [x509.load_der_x509_certificate(base64.b64decode(entry)) for entry in key.get("x5c", ())]
    return min((certificate.not_valid_after_utc for certificate in chain), default=datetime.now(UTC))
