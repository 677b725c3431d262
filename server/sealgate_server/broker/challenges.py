"""Stateless challenges: any replica that has the signing key can check another's."""

import hmac
import secrets

from sealgate.log.notes import Signer
from sealgate.protocol.binding import labelled
from sealgate_server.broker import checks

# A TDX quote may take 30 s, and eight GPUs answer one after another.
LIFETIME_SECONDS = 300
SKEW_SECONDS = 30
_TIME_BYTES, _RANDOM_BYTES = 8, 16


class Challenges:
    def __init__(self, signer: Signer) -> None:
        self._key = hmac.digest(signer.private_key.private_bytes_raw(), labelled("challenge-key"), "sha256")

    def _tagged(self, body: bytes, customer: str) -> bytes:
        return body + hmac.digest(self._key, labelled("challenge", body, customer.encode()), "sha256")

    def issue(self, customer: str, now: int) -> bytes:
        return self._tagged(now.to_bytes(_TIME_BYTES, "big") + secrets.token_bytes(_RANDOM_BYTES), customer)

    def issued_at(self, challenge: bytes, customer: str) -> int:
        """Raises unless a replica issued it to this customer."""
        body = challenge[: _TIME_BYTES + _RANDOM_BYTES]
        if not hmac.compare_digest(challenge, self._tagged(body, customer)):
            raise checks.CHALLENGE.error("a challenge from this broker", "another")
        return int.from_bytes(body[:_TIME_BYTES], "big")

    def check(self, challenge: bytes, customer: str, now: int) -> None:
        age = now - self.issued_at(challenge, customer)
        if not -SKEW_SECONDS <= age <= LIFETIME_SECONDS:
            raise checks.CHALLENGE.error(f"an age of at most {LIFETIME_SECONDS} s", f"{age} s")
